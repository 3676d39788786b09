"""Taking a run from its last checkpoint to its best adapter: what every mode does alike."""

import abc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.modes.federated import Federation
from espflock.modes.session import Session
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.tasks.task import Task
from espflock.units import command_text

Line = dict[str, Any]  # of steps.jsonl or rounds.jsonl
Callback = Callable[[Line], object]
Validation = Mapping[str, Any]  # the held-out `loss` after a `step`, with its `epoch` and `tokens`


class Hooks(NamedTuple):
    """What may differ between a run and its resumption, and never changes the adapter."""

    observer: Observer = Observer()
    checkpoint_seconds: float | None = None
    on_step: Callback | None = None  # gets each line of steps.jsonl
    on_epoch: Callback | None = None  # and this, the last of each whole pass over the text
    on_round: Callback | None = None  # gets each line of rounds.jsonl; without it, `on_step` does


def best_of(validations: Sequence[Validation]) -> Validation:
    """The first is that of the adapter before training."""
    return min(validations, key=lambda validation: validation["loss"])


def is_exhausted(validations: Sequence[Validation], patience: int) -> bool:
    """In the first pass nothing is memorised yet, so there a check counts only if training has done harm."""
    top, before = best_of(validations), validations[0]["loss"]
    later = [each for each in validations if each["step"] > top["step"]]
    return 0 < patience <= sum(each["epoch"] > 1 or each["loss"] >= before for each in later)


class Trainer(abc.ABC):
    """It reads and checks the data before any board is asked."""

    _boards: Session | Federation  # once it is connected
    _run: Run  # once it carries on

    def __init__(self, task: Task[Any], hooks: Hooks) -> None:
        self.task, self._hooks, self._observer = task, hooks, hooks.observer
        self.dataset = task.read()

    def fingerprints(self) -> dict[str, Any]:
        """The hashes of the run's inputs, as far as they are known."""
        return {"model_sha256": self.task.model.sha256, "start_sha256": self.task.start.sha256}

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
        return Adapter.load(run.checkpoint(step), self.task.model) if step else self.task.start

    def _keep(self, best: Validation, **figures: Any) -> Adapter:
        """Leaves the best adapter in the run's folder."""
        adapter = self._adapter_at(self._run, best["step"])
        adapter.save(self._run.adapter_path)
        self._run.update(adapter_sha256=adapter.sha256, best_step=best["step"], **figures)
        return adapter
