"""Training with one group of the data to a client, whose adapters are averaged after each round."""

import abc
import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from espflock.cluster.where import Where
from espflock.devices.names import shown
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.modes.federated.boards import DeployedBoards, Federation, persist, score_held_out
from espflock.modes.federated.interface import Masters, Score
from espflock.runs.record import START_FILE, Run
from espflock.tasks.learned_rows import LearnedRowsTask
from espflock.tasks.rows import harmed_classes
from espflock.tasks.task import Task
from espflock.training.aggregation import Aggregator, read_updates
from espflock.training.hand_over import HandOver, choose_start
from espflock.training.rounds import Rounds
from espflock.training.trainer import Hooks, Line, Trainer, Validation, is_exhausted

_TRAINED_TO_SCORED = 2  # tokens or rows


class ClientsTrainer(Trainer):
    """What the modes of rounds have in common."""

    _boards: Federation

    def __init__(self, task: Task[Any], hooks: Hooks) -> None:
        super().__init__(task, hooks)
        if hooks.checkpoint_seconds is not None:
            hooks.observer.note(
                f"--checkpoint-seconds has no effect: in --mode {task.settings.mode}, every round ends in a "
                "checkpoint."
            )
        if hooks.on_epoch:
            hooks.observer.note("`on_epoch` is never called, since rounds make no whole passes.")
        self._fingerprints["aggregate_sha256"] = ""

    @contextlib.contextmanager
    def connected(self, where: Where, adapter: Adapter | None) -> Iterator[None]:
        task = self.task
        with task.federation(functools.partial(task.divide, self.dataset), where) as self._boards:
            division = (self._boards.clients, self._boards.held_out)
            keys = [[(name, data.key) for name, data in each.items()] for each in division]
            self._fingerprints["data_sha256"] = hashlib.sha256(ascii(keys).encode()).hexdigest()
            task.change(client_count=len(self._boards.clients))
            if isinstance(self._boards, DeployedBoards) and not (adapter or task.earlier):
                task.start_from(task.adapter(choose_start(task, self._boards)))
            self._first = task.masters(adapter or task.start)  # of this sitting
            yield

    def _train(self) -> None:
        self._run.update(unit=self.task.unit)
        self._run.update(**persist(self._boards, self._train_clients(), self._boards.report))

    @abc.abstractmethod
    def _train_clients(self) -> Masters:
        """Returns the masters to leave on the boards."""

    def _figures(self, boards: Mapping[str, str], **scores: Mapping[str, Score]) -> dict[str, Any]:
        """Overall, and of each client that a held-out part is named for. `scores` are as for `comparison`."""
        compare, clients = self.task.comparison, []
        for name, data in self._boards.clients.items():
            own = compare(**{when: [each[name]] if name in each else [] for when, each in scores.items()})
            clients.append({"name": name, "board": boards.get(name), "rows": data.examples, **own})
        return compare(**{when: each.values() for when, each in scores.items()}) | {"clients": clients}

    def _held_out_figures(self, scores: Mapping[str, Score]) -> Line:
        """As a round's line has them."""
        loss, accuracy = self.task.figures(*scores.values())
        own = {name: self.task.figures(scores[name])[1] for name in self._boards.clients if name in scores}
        return {"accuracy": accuracy, "held_out_loss": loss, "by_client": own}


class FederatedTrainer(ClientsTrainer):
    def __init__(self, task: Task[Any], hooks: Hooks) -> None:
        super().__init__(task, hooks)
        settings = task.settings
        self._script = _script(Path(settings.replay)) if settings.replay else ()
        self._aggregator = Aggregator(settings.aggregate, task) if settings.aggregate else None
        if self._aggregator:
            task.change(aggregate=self._aggregator.spec)
            self._fingerprints["aggregate_sha256"] = self._aggregator.sha256

    def restore(self, run: Run, chosen: int | None) -> tuple[int, Adapter]:
        """The user's rule gets its earlier rounds again, since it may keep state."""
        step, adapter = super().restore(run, chosen)
        if rule := self._aggregator:
            results = [rule.combine(*read_updates(run.updates(number))) for number in range(1, step + 1)]
            if results and not np.array_equal(results[-1], self.task.masters(adapter)):
                self._observer.note(
                    f"{rule.spec} gives other results for the same updates, so no two of its runs are alike, "
                    "resumed or not. Seed its random numbers, and keep state in variables."
                )
        return step, adapter

    def _restored(self, run: Run, step: int) -> Adapter:
        for number in range(1, step + 1) if self._aggregator else ():
            read_updates(run.updates(number))
        return super()._restored(run, step)

    def _train_clients(self) -> Masters:
        task, boards, run = self.task, self._boards, self._run
        if task.is_deployed:
            task.start.save(run.folder / START_FILE)
        rounds = Rounds(task, boards, self._first, run.steps(), self._aggregator, self._script)
        self._train_rounds(rounds)
        best, harmed = self._choose()
        adapter = self._keep(
            best,
            **self._figures_with(best),
            harmed_classes=harmed,
            rounds=rounds.number,
            tokens_trained=rounds.units,
            tokens_per_s=rounds.units / sum(line["seconds"] for line in run.steps()),
            stopped_early=rounds.progress < 1,
            roles=dict(boards.assignment.roles),
        )
        if isinstance(task, LearnedRowsTask) and isinstance(boards, DeployedBoards):
            self._observer.phase("Comparing the result with each board's own adapter")
            HandOver(task, boards, run).offer(task.masters(adapter))
        return task.masters(adapter)

    def _train_rounds(self, rounds: Rounds) -> None:
        task, run, observer = self.task, self._run, self._observer
        if not self._validations:
            self._validate(rounds)
        if rounds.count:
            observer.phase("Training", rounds.count - rounds.number, "rounds")
        else:
            observer.phase("Training", rounds.budget - rounds.units, task.unit)
        patience = 0 if self._script else task.settings.patience
        while rounds.progress < 1 and not is_exhausted(self._validations, patience):
            before = rounds.units
            line: Line = rounds.advance() | {"accuracy": None, "held_out_loss": None, "by_client": {}}
            for board in line["late"]:
                observer.note(
                    f"Board {shown(board)} was late, so round {rounds.number} took what it had done."
                )
            if rounds.progress >= 1 or self._is_due(rounds):
                line |= self._validate(rounds)
            if self._aggregator:
                self._aggregator.save_updates(run.updates(rounds.number))
            run.add_step(line)
            run.add_checkpoint(rounds.number, task.adapter(rounds.masters).save)
            observer.advance(1 if rounds.count else rounds.units - before, line["loss"])
            if callback := self._hooks.on_round or self._hooks.on_step:
                callback(line)

    def _is_due(self, rounds: Rounds) -> bool:
        if self._script:
            return self._script[rounds.number - 1]["held_out_loss"] is not None
        usual = _TRAINED_TO_SCORED * sum(data.units for data in self._boards.held_out.values())
        return bool(rounds.units - self._validations[-1]["tokens"] >= (self.task.settings.val_every or usual))

    def _validate(self, rounds: Rounds) -> Line:
        if not (scores := score_held_out(self._boards, rounds.masters)):
            return {}  # the boards that hold such rows are gone
        found = self._held_out_figures(scores)
        epoch = max(rounds.units - 1, 0) // rounds.an_epoch + 1
        validation: Line = {"step": rounds.number, "epoch": epoch, "tokens": rounds.units}
        validation |= {"loss": found["held_out_loss"], "accuracy": found["accuracy"], "scores": scores}
        if found["accuracy"] is not None and (pairs := Score.total(scores.values()).pairs):
            validation |= {"exact_match": found["accuracy"], "questions": pairs}
        self._run.record["validations"] = [*self._validations, validation]
        self._tally()
        self._run.update(**self._figures_with(None))
        self._observer.validated(validation)
        return found

    def _scores(self, validation: Validation | None) -> dict[str, Score]:
        """Of the parts that every validation had: those on a deployed board are lost with it."""
        return {
            name: Score(*score)
            for name, score in (validation["scores"].items() if validation else ())
            if all(name in other["scores"] for other in self._validations)
        }

    def _figures_with(self, best: Validation | None) -> dict[str, Any]:
        before, after, last = map(self._scores, (self._validations[0], best, self._validations[-1]))
        return self._figures(self._boards.assignment.boards, before=before, after=after, last=last)

    def _choose(self) -> tuple[Validation, list[str]]:
        """The best validation that harms no class, and the classes that a higher score would have cost."""
        task, first = self.task, self._validations[0]
        if not self._scores(first):
            return first, []
        totals = [(each, Score.total(self._scores(each).values())) for each in self._validations]
        ranked = sorted(totals, key=lambda each: task.merit(each[1]), reverse=True)
        harms = [(each, harmed_classes(task.labels, totals[0][1], score)) for each, score in ranked]
        return next(each for each, harmed in harms if not harmed), harms[0][1]


def _script(folder: Path) -> Sequence[Line]:
    run = Run.open(folder)
    lines = list(run.steps())
    if not (lines and len(lines) == run.record.get("rounds", len(lines)) == lines[-1]["round"]):
        raise UserError(
            f"The list of rounds in {folder} is empty or damaged, so that run cannot be replayed."
        )
    return lines
