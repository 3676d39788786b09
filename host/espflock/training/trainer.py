"""Taking a run from its last checkpoint to its best adapter: what every mode does alike."""

import abc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.modes.federated.boards import Federation
from espflock.modes.session import Session
from espflock.progress import Observer
from espflock.runs.conclusions import ENOUGH_QUESTIONS
from espflock.runs.record import Run
from espflock.tasks.task import Task
from espflock.units import command_text

Line = dict[str, Any]  # of steps.jsonl or rounds.jsonl
Callback = Callable[[Line], object]
# The held-out `loss` after a `step`, with its `epoch` and `tokens`; and `exact_match` over some `questions`.
Validation = Mapping[str, Any]

_MOSTLY_RIGHT = 0.5  # below it, the share of right answers lags behind what has been learned
_CLEARLY_LOWER = 0.8  # of the lowest loss so far


class Hooks(NamedTuple):
    """What may differ between a run and its resumption, and never changes the adapter."""

    observer: Observer = Observer()
    checkpoint_seconds: float | None = None
    on_step: Callback | None = None  # gets each line of steps.jsonl
    on_epoch: Callback | None = None  # and this, the last of each whole pass over the text
    on_round: Callback | None = None  # gets each line of rounds.jsonl; without it, `on_step` does


def best_of(validations: Sequence[Validation]) -> Validation:
    """The first is that of the adapter before training."""
    return min(validations, key=lambda each: (-_share_right(each), each["loss"]))


def is_exhausted(validations: Sequence[Validation], patience: int) -> bool:
    """In the first pass nothing is memorised yet, so there a check counts only if training has done harm."""
    first, idle = validations[0], 0
    can_tell = first.get("questions", 0) >= ENOUGH_QUESTIONS
    if patience and can_tell and [*map(_share_right, validations[-2:])] == [1, 1]:
        return True
    most, lowest = _share_right(first), first["loss"]
    for each in validations[1:]:
        # Once most answers are right, a slightly lower loss only makes the model surer of them.
        margin = _CLEARLY_LOWER if can_tell and most >= _MOSTLY_RIGHT else 1
        if _share_right(each) > most or each["loss"] < margin * lowest:
            idle = 0
        else:
            idle += each["epoch"] > 1 or each["loss"] >= first["loss"]
        most, lowest = max(most, _share_right(each)), min(lowest, each["loss"])
    return 0 < patience <= idle


def _share_right(validation: Validation) -> float:
    return validation.get("exact_match") or 0


class Trainer(abc.ABC):
    """It reads and checks the data before any board is asked."""

    _boards: Session | Federation  # once it is connected
    _run: Run  # once it carries on

    def __init__(self, task: Task[Any], hooks: Hooks) -> None:
        self.task, self._hooks, self._observer = task, hooks, hooks.observer
        self.dataset = task.read()
        self._fingerprints: dict[str, Any] = {}  # those that only its mode has

    def fingerprints(self) -> dict[str, Any]:
        """The hashes of the run's inputs, as far as they are known."""
        task = self.task
        return {"model_sha256": task.model.sha256, "start_sha256": task.start.sha256} | self._fingerprints

    def restore(self, run: Run, chosen: int | None) -> tuple[int, Adapter]:
        """The step to go on from, which by default is the latest that is whole, and its adapter."""
        for step in run.checkpoints() if chosen is None else [chosen]:
            try:
                return step, self._restored(run, step)
            except UserError as error:
                if chosen is not None:
                    raise
                self._observer.note(f"{error}\nGoing back to the checkpoint before it.")
        return 0, self.task.start

    @abc.abstractmethod
    def connected(self, where: Where, adapter: Adapter | None) -> AbstractContextManager[None]:
        """`adapter` is that to go on from, or None if no earlier run says where this one starts."""

    def carry_on(self, run: Run) -> dict[str, Any]:
        self._run = run
        advice = f"To go on from the last checkpoint: {command_text('train', '--resume', str(run.folder))}"
        try:
            with run:
                try:
                    run.update(source=self._boards.source)
                    self._train()
                finally:
                    self._tally()
                    run.save_samples(self._boards.samples)
        except KeyboardInterrupt:
            self._observer.note(advice)
            raise
        except (RunError, UserError, OSError) as error:
            raise RunError(f"{error}\n{advice}") from error
        return run.result()

    def _restored(self, run: Run, step: int) -> Adapter:
        """The adapter after that step. Raises UserError unless all that the run may still need is whole."""
        run.check_lines(step, every=True)
        for validation in run.record.get("validations", []):
            if validation["step"] < step:  # it could still be the best
                self._adapter_at(run, validation["step"])
        return self._adapter_at(run, step)

    @abc.abstractmethod
    def _train(self) -> None: ...

    @property
    def _validations(self) -> list[Validation]:
        return list(self._run.record.get("validations", []))

    def _tally(self) -> None:
        self._run.tally(self._boards.tally())

    def _adapter_at(self, run: Run, step: int) -> Adapter:
        """Older checkpoints have no template, and the model may have moved."""
        if not step:
            return self.task.start
        return self.task.start.with_masters_of(Adapter.load(run.checkpoint(step), self.task.model))

    def _keep(self, best: Validation, **figures: Any) -> Adapter:
        """Leaves the best adapter in the run's folder."""
        adapter = self._adapter_at(self._run, best["step"])
        adapter.save(self._run.adapter_path)
        self._run.update(adapter_sha256=adapter.sha256, best_step=best["step"], **figures)
        return adapter
