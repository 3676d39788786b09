"""Each client tunes an adapter of its own, and none is averaged."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from espflock.models.reference.fixed import LOSS_ONE, rate_to_fixed
from espflock.modes.federated import averaging
from espflock.modes.federated.interface import Federation, Masters, Score, Turn
from espflock.progress import Observer
from espflock.runs import shapes
from espflock.runs.record import ADAPTERS_FOLDER, Run
from espflock.training.federated import client_records
from espflock.training.merit import comparison, figures, harmed_classes, merit
from espflock.training.rounds import Line, RoundInputs, persist

_QUARTERS = 4


class LocalTrainer:
    """A client's result does not depend on its board, so after a failure it is simply done again."""

    def __init__(
        self,
        round_inputs: RoundInputs,
        federation: Federation,
        run: Run,
        batches: Mapping[str, int],
        observer: Observer,
    ) -> None:
        self._round_inputs, self._federation, self._run = round_inputs, federation, run
        self._batches, self._observer = batches, observer
        self._done: dict[str, Any] = {
            name: each
            for name, each in run.record.get("tuned", {}).items()
            if self._path(name).is_file() and shapes.conforms(each, shapes.Tuned)
        }

    def train(self) -> None:
        round_inputs, federation, run = self._round_inputs, self._federation, self._run
        (run.folder / ADAPTERS_FOLDER).mkdir(exist_ok=True)
        persist(federation, round_inputs.model.start, lambda: None)
        self._observer.phase("Training", len(round_inputs.clients) - len(self._done), "groups")
        while len(self._done) < len(round_inputs.clients):
            wave = persist(federation, round_inputs.model.start, self._wave)
            for name, (masters, record) in wave.items():
                adapter = round_inputs.model.adapter(masters)
                adapter.save(self._path(name))
                self._done[name] = record | {"adapter_sha256": adapter.sha256}
            run.tally(federation.tally())
            run.update(tuned=dict(self._done))
            self._observer.advance(len(wave))
        self._conclude()

    def _wave(self) -> dict[str, tuple[Masters, dict[str, Any]]]:
        """One client on each board. It keeps its first masters unless training has bettered them."""
        model, recipe, federation = self._round_inputs.model, self._round_inputs.recipe, self._federation
        boards: dict[str, str] = {}
        for name, seat in federation.seats().items():
            if name not in self._done and seat.board not in boards.values():
                boards[name] = seat.board
        before = federation.score(list(boards))
        turns = {name: Turn(recipe.seed, 0, self._batches[name]) for name in boards}
        started = federation.seconds()
        falls = recipe.schedule == "linear"
        outcomes = federation.train(turns, rate_to_fixed(recipe.rate), falls=falls, waits=True)
        seconds = (federation.seconds() - started) / len(boards)
        last = federation.score(list(boards))
        trained = {name: federation.trained(name) for name in boards}
        wave = {}
        for name, board in boards.items():
            share, masters, score = self._choose(name, trained[name], before[name], last[name])
            record: Line = {"board": board, "before": before[name], "after": score, "last": last[name]}
            record |= {"kept": bool(share), "share_kept": share, "seconds": seconds}
            record |= {"harmed_classes": harmed_classes(model, before[name], last[name])}
            wave[name] = (masters, record | outcomes[name]._asdict())
        return wave

    def _choose(
        self, name: str, trained: Masters, before: Score, last: Score
    ) -> tuple[float, Masters, Score]:
        """The largest share of the tuning that is better than the start. Less of it may spare a class."""
        model, federation = self._round_inputs.model, self._federation

        def gains(score: Score) -> bool:
            """Held-out rows that are all right speak against no lesson, even if it is less sure of them."""
            return merit(model, score) > merit(model, before) or figures(model, [score])[1] == 1

        if gains(last):
            masters, score = trained, last
            for quarters in range(_QUARTERS, 0, -1):
                if quarters < _QUARTERS:
                    weights = averaging.weights_of({"trained": quarters, "start": _QUARTERS - quarters})
                    masters = averaging.mean({"trained": trained, "start": model.start}, weights)
                    federation.prepare(masters)
                    score = federation.score([name])[name]
                if gains(score) and not harmed_classes(model, before, score):
                    return quarters / _QUARTERS, masters, score
        return 0, model.start, before

    def _path(self, name: str) -> Path:
        """Numbered, since names may differ only in what a file's name cannot hold."""
        number = list(self._round_inputs.clients).index(name)
        return (
            self._run.folder
            / ADAPTERS_FOLDER
            / f"{number}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:40]}.safetensors"
        )

    def _conclude(self) -> None:
        round_inputs, model, run = self._round_inputs, self._round_inputs.model, self._run

        @functools.cache
        def each(key: str) -> dict[str, Any]:
            return {name: self._done[name][key] for name in round_inputs.clients}

        scores = {
            when: {name: Score(*score) for name, score in each(when).items()}
            for when in ("before", "after", "last")
        }
        overall = comparison(model, **{when: own.values() for when, own in scores.items()})
        units, seconds = sum(each("units").values()), sum(each("seconds").values())
        line = {"round": 1, "seconds": seconds, "batches": each("batches"), "boards": each("board")}
        line |= {"loss": sum(each("loss").values()) / LOSS_ONE / units, "tokens": units}
        line |= {"accuracy": overall["accuracy_after"], "held_out_loss": overall["loss_after"]}
        run.add_step(
            line | {"by_client": {name: figures(model, [s])[1] for name, s in scores["after"].items()}}
        )
        clients = client_records(round_inputs, each("board"), **scores)
        for client in clients:
            client["adapter"] = str(self._path(client["name"]))
            client |= {
                key: each(key)[client["name"]]
                for key in ("adapter_sha256", "kept", "share_kept", "harmed_classes")
            }
        sha256, *others = each("adapter_sha256").values()
        if others:
            sha256 = hashlib.sha256(" ".join([sha256, *others]).encode()).hexdigest()
            run.update(adapters=ADAPTERS_FOLDER)
        else:
            model.adapter(model.read(self._path(clients[0]["name"]))).save(run.adapter_path)
        run.update(
            **overall,
            clients=clients,
            adapter_sha256=sha256,
            tokens_trained=units,
            tokens_per_s=units / seconds,
        )
