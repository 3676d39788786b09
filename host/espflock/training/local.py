"""Each client tunes an adapter of its own, and none is averaged."""

import hashlib
import math
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.models.adapter import Adapter
from espflock.models.experts import Experts
from espflock.models.reference.fixed import LOSS_ONE, rate_to_fixed
from espflock.modes.federated import reference
from espflock.modes.federated.boards import persist
from espflock.modes.federated.interface import ClientData, Masters, Score, Turn
from espflock.runs import shapes
from espflock.runs.record import ADAPTERS_FOLDER, file_name
from espflock.tasks.rows import harmed_classes
from espflock.tasks.text import TextTask
from espflock.training.federated import ClientsTrainer
from espflock.training.trainer import Line

_QUARTERS = 4


class LocalTrainer(ClientsTrainer):
    """A client's result does not depend on its board, so after a failure it is simply done again."""

    def _train_clients(self) -> Masters:
        boards, run = self._boards, self._run
        done = {
            name: each
            for name, each in run.record.get("tuned", {}).items()
            if self._path(name).is_file() and shapes.conforms(each, shapes.Tuned)
        }
        (run.folder / ADAPTERS_FOLDER).mkdir(exist_ok=True)
        persist(boards, self._first, lambda: None)
        self._observer.phase("Training", len(boards.clients) - len(done), "groups")
        while len(done) < len(boards.clients):
            wave = persist(boards, self._first, lambda: self._wave(done))
            for name, (adapter, record) in wave.items():
                adapter.save(self._path(name))
                done[name] = record | {"adapter_sha256": adapter.sha256}
            self._tally()
            run.update(tuned=dict(done))
            self._observer.advance(len(wave))
        self._conclude(done)
        return self._first

    def _batches(self, data: ClientData) -> int:
        """--tokens and --epochs count for each client."""
        settings = self.task.settings
        if not (settings.tokens or settings.epochs):
            return defaults.LOCAL_BATCHES
        return math.ceil(settings.budget(data.units) / self.task.batch_units(data))

    def _wave(self, done: Line) -> dict[str, tuple[Adapter, Line]]:
        """One client on each board. It keeps its first masters unless training has bettered them."""
        task, settings, federation = self.task, self.task.settings, self._boards
        boards: dict[str, str] = {}
        for name, board in federation.assignment.boards.items():
            if name not in done and board not in boards.values():
                boards[name] = board
        before = federation.score(list(boards))
        turns = {name: Turn(settings.seed, 0, self._batches(federation.clients[name])) for name in boards}
        started = federation.seconds()
        falls = settings.schedule == "linear"
        outcomes = federation.train(turns, rate_to_fixed(settings.rate), falls=falls, waits=True)
        seconds = (federation.seconds() - started) / len(boards)
        last = federation.score(list(boards))
        trained = {name: federation.trained(name) for name in boards}
        wave = {}
        for name, board in boards.items():
            share, masters, score = self._choose(name, trained[name], before[name], last[name])
            record: Line = {"board": board, "before": before[name], "after": score, "last": last[name]}
            record |= {"kept": bool(share), "share_kept": share, "seconds": seconds}
            record |= {"harmed_classes": harmed_classes(task.labels, before[name], last[name])}
            wave[name] = (task.adapter(masters), record | outcomes[name]._asdict())
        return wave

    def _choose(
        self, name: str, trained: Masters, before: Score, last: Score
    ) -> tuple[float, Masters, Score]:
        """The largest share of the tuning that is better than the start. Less of it may spare a class."""
        task = self.task

        def gains(score: Score) -> bool:
            """Held-out rows that are all right speak against no lesson, even if it is less sure of them."""
            return task.merit(score) > task.merit(before) or task.figures(score)[1] == 1

        masters, score = trained, last
        for quarters in range(_QUARTERS, 0, -1) if gains(last) else ():
            if quarters < _QUARTERS:
                weights = reference.weights_of({"trained": quarters, "start": _QUARTERS - quarters})
                masters = reference.mean({"trained": trained, "start": self._first}, weights)
                self._boards.prepare(masters)
                score = self._boards.score([name])[name]
            if gains(score) and not harmed_classes(task.labels, before, score):
                return quarters / _QUARTERS, masters, score
        return 0, self._first, before

    def _path(self, name: str) -> Path:
        """Numbered, since names may differ only in what a file's name cannot hold."""
        number = list(self._boards.clients).index(name)
        return self._run.folder / ADAPTERS_FOLDER / f"{number}-{file_name(name)}.safetensors"

    def _conclude(self, done: Line) -> None:
        task, run = self.task, self._run
        files = {name: self._path(name) for name in self._boards.clients}

        def each(key: str) -> dict[str, Any]:
            return {name: done[name][key] for name in files}

        scores = {
            when: {name: Score(*score) for name, score in each(when).items()}
            for when in ("before", "after", "last")
        }
        units, seconds = sum(each("units").values()), sum(each("seconds").values())
        line = {"round": 1, "seconds": seconds, "batches": each("batches"), "boards": each("board")}
        line |= {"loss": sum(each("loss").values()) / LOSS_ONE / units, "tokens": units}
        run.add_step(line | self._held_out_figures(scores["after"]))
        found = self._figures(each("board"), **scores)
        for client, (name, file) in zip(found["clients"], files.items(), strict=True):
            client["adapter"] = str(file)
            client |= {
                key: done[name][key] for key in ("adapter_sha256", "kept", "share_kept", "harmed_classes")
            }
        sha256, *others = each("adapter_sha256").values()
        if others:
            sha256 = hashlib.sha256(" ".join([sha256, *others]).encode()).hexdigest()
            run.update(adapters=ADAPTERS_FOLDER)
        else:
            Adapter.load(next(iter(files.values())), task.model).save(run.adapter_path)
        run.update(**found, adapter_sha256=sha256, tokens_trained=units, tokens_per_s=units / seconds)
        if task.mode.routed and isinstance(task, TextTask):
            experts = {name: Adapter.load(file, task.model) for name, file in files.items()}
            Experts(experts, task.router(self.dataset)).save(run.folder, files)
