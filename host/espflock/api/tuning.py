"""Fine-tuning, and the record that it leaves."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.boards import Where
from espflock.api.planning import training_workload
from espflock.api.session import MAX_SEED, FilePath, Model, Session, check_range, choose_context, open_session
from espflock.data.text import read_windows
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.modes.interface import Checkpoints, Prompt, Window
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run
from espflock.training import loop, schedule
from espflock.units import command_text

_SAMPLE_TOKENS = 60
_SAMPLE_TEMPERATURE = 0.5  # small models loop at 0
_RATES = (0.0001, 0.25)


@dataclass(frozen=True)
class Settings:
    """All that the adapter and the samples depend on."""

    tokens: int
    seed: int
    rank: int
    rate: float
    context: int | None
    prompt: str
    model: str
    data: str
    tokenizer: str | None = None
    val: str | None = None


def train(
    model: FilePath,
    data: FilePath,
    *,
    where: Where,
    val: FilePath | None = None,
    tokens: int = defaults.TRAINING_TOKENS,
    seed: int = 0,
    rank: int = defaults.RANK,
    rate: float = defaults.RATE,
    context: int | None = None,
    prompt: str = "",
    tokenizer: FilePath | None = None,
    checkpoint_seconds: float | None = None,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Scores held-out text and writes a sample from `prompt`, before and after."""
    files = _located(model=model, tokenizer=tokenizer, data=data, val=val)
    settings = Settings(tokens, seed, rank, rate, context, prompt, **files)
    tuning = _Tuning(settings, where, checkpoint_seconds)
    observer = observer or Observer()
    with tuning.session(tuning.fresh_adapter(), observer) as session:
        run = Run.create(Path(runs), tuning.model.loaded.name, tuning.record())
        return tuning.carry_on(run, 0, session, observer)


def resume(
    run: FilePath,
    *,
    where: Where | None = None,
    checkpoint_seconds: float | None = None,
    observer: Observer | None = None,
    **moved: FilePath | None,
) -> dict[str, Any]:
    """Goes on from the run's last checkpoint; on the same boards, unless `where` names others.

    `model`, `tokenizer`, `data` and `val` give the new place of a file that has moved.
    """
    opened = Run.open(Path(run))
    stored = opened.record["settings"]
    if "windows_sha256" not in stored:
        raise UserError(f"{run} is not a run of `train`, so it cannot be resumed.")
    if opened.record["status"] == "finished":
        return opened.result()
    settings = Settings(**{field.name: stored[field.name] for field in dataclasses.fields(Settings)})
    settings = dataclasses.replace(settings, **_located(**moved))
    where = where or Where()
    if where.sim is None and not where.ports and not where.reference:
        kept = {name: getattr(where, name) for name in ("faults", "retries", "wait", "samples")}
        where = Where(**stored["where"] | kept)
    tuning = _Tuning(settings, where, checkpoint_seconds)
    for key, what in (("model_sha256", "model"), ("windows_sha256", "text or the tokenizer")):
        if tuning.record()[key] != stored[key]:
            raise UserError(f"The {what} has changed since {run} began. Put the old one back, or train anew.")

    observer = observer or Observer()
    step, adapter = 0, tuning.fresh_adapter()
    for number, path in opened.checkpoints():
        try:
            step, adapter = number, Adapter.load(path, tuning.model.quantised)
            break
        except UserError as error:
            observer.note(f"{error}\nGoing back to the checkpoint before it.")
    with tuning.session(adapter, observer) as session:
        opened.resume(step, tuning.record())
        return tuning.carry_on(opened, step, session, observer)


def _located(**files: FilePath | None) -> dict[str, Any]:
    """Those given, so that a run resumes from any folder. A model may be a name."""
    return {
        key: os.path.abspath(path) if os.path.exists(path) else str(path)
        for key, path in files.items()
        if path is not None
    }


class _Tuning:
    def __init__(self, settings: Settings, where: Where, checkpoint_seconds: float | None) -> None:
        check_range("--tokens", settings.tokens, 1, 10**9)
        check_range("--seed", settings.seed, 0, MAX_SEED)
        check_range("--rate", settings.rate, *_RATES)
        check_range("--checkpoint-seconds", checkpoint_seconds or 0, 0, 10**6)
        self.model = model = Model.open(settings.model, settings.tokenizer)
        context = choose_context(model.loaded.name, model.quantised.shape, settings.context)
        self._settings = dataclasses.replace(settings, context=context)
        self._where, self._checkpoint_seconds = where, checkpoint_seconds
        self._workload = training_workload(context, settings.rank)
        self._training, self._held_out = self._windows(context)
        prompt = model.encode_prompt(settings.prompt, context)
        self._sample = Prompt(prompt, min(_SAMPLE_TOKENS, context - len(prompt)))

    def _windows(self, context: int) -> tuple[Sequence[Window], Sequence[Window]]:
        settings, tokenizer = self._settings, self.model.loaded.tokenizer
        windows = read_windows(settings.data, tokenizer, context)
        if settings.val is not None:
            return windows, read_windows(settings.val, tokenizer, context)
        if len(windows) == 1:
            raise UserError(
                f"{settings.data} is one short line, so none of it can be held out to measure the loss.\n"
                "Add more lines, or give --val FILE."
            )
        return schedule.hold_out(windows, tokenizer.start, settings.seed)

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self._settings) | {
            "model_sha256": self.model.quantised.sha256,
            "windows_sha256": hashlib.sha256(
                json.dumps([self._training, self._held_out]).encode()
            ).hexdigest(),
            "where": dataclasses.asdict(self._where),
        }

    def fresh_adapter(self) -> Adapter:
        return Adapter.fresh(self.model.quantised, self._settings.rank, self._settings.seed)

    def session(self, adapter: Adapter, observer: Observer) -> contextlib.AbstractContextManager[Session]:
        window = round(schedule.targets(self._training) / len(self._training))
        return open_session(self.model, adapter, self._workload, self._where, observer, window=window)

    def carry_on(self, run: Run, first_step: int, session: Session, observer: Observer) -> dict[str, Any]:
        """`session` holds the adapter after `first_step` steps."""
        with _resumable(run, observer), run:
            try:
                run.update(source=session.source, **session.mode.report())
                if "loss_before" not in run.record:
                    self._measure("before", run, session, observer)
                self._train(run, first_step, session, observer)
                self._measure("after", run, session, observer)
                run.update(**session.mode.report())
            finally:
                run.tally(session.tally())
                run.save_samples(session.samples)
        return run.result()

    def _measure(self, when: str, run: Run, session: Session, observer: Observer) -> None:
        loss = loop.score(session.mode, self._held_out, observer, f"Held-out loss {when}").loss
        observer.phase(f"Writing a sample {when}")
        (sample,) = session.write([self._sample], _SAMPLE_TEMPERATURE, self._settings.seed, Observer())
        run.update(**{f"loss_{when}": loss, f"text_{when}": sample["text"]})

    def _train(self, run: Run, first_step: int, session: Session, observer: Observer) -> None:
        settings = self._settings
        last = loop.StepResult(**run.last_step) if run.last_step else loop.START
        tokens = settings.tokens - last.tokens

        started = session.seconds()
        rate = run.record.get("tokens_per_s")

        def save(count: int, adapter: Adapter) -> None:
            run.tally(session.tally())
            run.update(tokens_per_s=rate)
            run.add_checkpoint(first_step + count, adapter.save)

        if tokens:
            observer.phase("Training", tokens)
            steps = schedule.steps(self._training, settings.tokens, settings.rate, settings.seed)
            checkpoints = Checkpoints(save, tokens, self._checkpoint_seconds)
            for step in loop.train(
                session.mode, itertools.islice(steps, first_step, None), checkpoints, observer, last
            ):
                run.add_step(dataclasses.asdict(step))
                rate = (step.tokens - last.tokens) / (session.seconds() - started)
        observer.phase("Fetching the adapter")
        adapter = session.mode.adapter()
        adapter.save(run.adapter_path)
        run.update(adapter_sha256=adapter.sha256, tokens_per_s=rate)


@contextlib.contextmanager
def _resumable(run: Run, observer: Observer) -> Iterator[None]:
    advice = f"To go on from the last checkpoint: {command_text('train', '--resume', str(run.folder))}"
    try:
        yield
    except KeyboardInterrupt:
        observer.note(advice)
        raise
    except (RunError, UserError, OSError) as error:
        raise RunError(f"{error}\n{advice}") from error


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    return train(
        model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where or Where(defaults.DEMO_BOARDS), **options
    )
