"""Taking a run from its last checkpoint to its best adapter."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from espflock.data.corpus import Corpus
from espflock.models.adapter import Adapter
from espflock.modes.interface import Checkpoints, Restorable
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.training import loop, stopping
from espflock.training.recipe import Recipe
from espflock.training.stopping import Validation

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Hooks:
    """What may differ between a run and its resumption, and never changes the adapter."""

    observer: Observer
    checkpoint_seconds: float | None = None
    on_step: Callback | None = None
    on_epoch: Callback | None = None


@dataclass(frozen=True)
class StepInputs:
    start: Adapter
    training: Corpus
    held_out: Corpus
    recipe: Recipe


class Trainer:
    """`mode` holds the adapter after the run's recorded steps. `tally` notes failures in the record."""

    def __init__(
        self,
        inputs: StepInputs,
        run: Run,
        mode: Restorable,
        hooks: Hooks,
        seconds: Callable[[], float],
        tally: Callable[[], None],
    ) -> None:
        self._lesson, self._run, self._mode, self._hooks = inputs, run, mode, hooks
        self._seconds, self._tally = seconds, tally
        recipe, training = inputs.recipe, inputs.training
        tokens = recipe.budget(training.targets)
        self._course = loop.Course(training, tokens, recipe)
        self._course.skip(
            loop.StepResult(**{key: step[key] for key in vars(self._course.last)}) for step in run.steps()
        )
        self._every = recipe.val_every or stopping.interval(
            tokens, training.targets, inputs.held_out.positions
        )
        self._validations: list[Validation] = list(run.record.get("validations", []))
        self._timed_tokens, self._timed_s = 0, 0.0

    def score_start(self) -> None:
        if not self._validations:
            self._validate("Held-out loss before")

    def train(self) -> None:
        """Leaves the best adapter in the run's folder, and in the mode."""
        course, run, observer = self._course, self._run, self._hooks.observer
        observer.phase("Training", course.tokens - course.last.tokens)
        while not self._is_over():
            due = min((self._validations[-1]["tokens"] // self._every + 1) * self._every, course.tokens)
            if course.last.tokens < due:
                self._train_until(due)
            if course.last.tokens == course.tokens:
                observer.phase("Fetching the adapter")
            run.add_checkpoint(course.last.step, self._mode.adapter().save)
            with observer.interlude():
                self._validate("Validating")
            observer.validated(dict(self._validations[-1]))
        best = stopping.best(self._validations)
        adapter = self._mode.adapter()
        if best["step"] != course.last.step:
            start = self._lesson.start
            adapter = Adapter.load(run.checkpoint(best["step"]), start.model) if best["step"] else start
            self._mode.restore(adapter)
        adapter.save(run.adapter_path)
        run.update(
            adapter_sha256=adapter.sha256,
            loss_after=best["loss"],
            loss_last=self._validations[-1]["loss"],
            best_step=best["step"],
            tokens_trained=course.last.tokens,
            stopped_early=course.last.tokens < course.tokens,
        )

    def _is_over(self) -> bool:
        validations, patience = self._validations, self._lesson.recipe.patience
        return validations[-1]["tokens"] == self._course.tokens or stopping.is_exhausted(
            validations, patience
        )

    def _train_until(self, due: int) -> None:
        course, run, hooks = self._course, self._run, self._hooks
        first, started, before_s = course.last, self._seconds(), self._timed_s

        def save(count: int, adapter: Adapter) -> None:
            self._record()
            run.add_checkpoint(first.step + count, adapter.save)

        checkpoints = Checkpoints(save, course.tokens - first.tokens, hooks.checkpoint_seconds)
        done = first.tokens
        for result in course.train(self._mode, due, checkpoints, hooks.observer):
            self._timed_tokens, done = self._timed_tokens + result.tokens - done, result.tokens
            self._timed_s = before_s + self._seconds() - started
            run.add_step(step := dataclasses.asdict(result))
            if hooks.on_step:
                hooks.on_step(step)
            if hooks.on_epoch and result.ends_epoch:
                hooks.on_epoch(step)
        self._record()

    def _validate(self, phase: str) -> None:
        loss = loop.score(self._mode, self._lesson.held_out, self._hooks.observer, phase).loss
        last = self._course.last
        self._validations.append(
            {"step": last.step, "epoch": last.epoch, "tokens": last.tokens, "loss": loss}
        )
        self._run.update(validations=list(self._validations), loss_before=self._validations[0]["loss"])

    def _record(self) -> None:
        self._tally()
        if self._timed_s:
            self._run.update(tokens_per_s=self._timed_tokens / self._timed_s)
