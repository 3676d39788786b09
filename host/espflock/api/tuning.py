"""Fine-tuning, and the record that it leaves."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.boards import Where
from espflock.api.planning import training_workload
from espflock.api.session import MAX_SEED, FilePath, Model, check_range, choose_context, open_session
from espflock.data.text import read_windows
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.modes.interface import Prompt, Window
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run, list_runs
from espflock.training import loop, schedule

_SAMPLE_TOKENS = 60
_SAMPLE_TEMPERATURE = 0.5  # small models loop at 0
_RATES = (0.0001, 0.25)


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
    runs: FilePath = RUNS,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Scores held-out text and writes a sample from `prompt`, before and after."""
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    check_range("--seed", seed, 0, MAX_SEED)
    check_range("--rate", rate, *_RATES)
    opened = Model.open(model, tokenizer)
    context = choose_context(opened.loaded.name, opened.quantised.shape, context)
    workload = training_workload(context, rank)
    training, held_out = _windows(opened, data, val, context, seed)
    prompt_tokens = opened.encode_prompt(prompt, context)
    sample = Prompt(prompt_tokens, min(_SAMPLE_TOKENS, context - len(prompt_tokens)))
    settings = {
        "model": str(model),
        "model_sha256": opened.quantised.sha256,
        "tokenizer": tokenizer and str(tokenizer),
        "data": str(data),
        "val": val and str(val),
        **{"tokens": tokens, "seed": seed, "rank": rank, "rate": rate, "context": context},
        "where": dataclasses.asdict(where),
    }
    window = round(schedule.targets(training) / len(training))
    fresh = Adapter.fresh(opened.quantised, rank, seed)
    with (
        open_session(opened, fresh, workload, where, observer, window=window) as session,
        Run(Path(runs), opened.loaded.name, settings) as run,
    ):

        def measure(when: str) -> None:
            loss = loop.score(session.mode, held_out, observer, f"Held-out loss {when}").loss
            observer.phase(f"Writing a sample {when}")
            text = session.write([sample], _SAMPLE_TEMPERATURE, seed, Observer())[0]["text"]
            run.update(**{f"loss_{when}": loss, f"text_{when}": text})

        run.update(source=session.source, recoveries=0, **session.mode.report())
        measure("before")
        observer.phase("Training", tokens)
        started = session.seconds()
        for step in loop.train(session.mode, schedule.steps(training, tokens, rate, seed), observer):
            run.add_step(dataclasses.asdict(step))
        run.update(tokens_per_s=tokens / (session.seconds() - started))
        observer.phase("Fetching the adapter")
        adapter = session.mode.adapter()
        adapter.save(run.adapter_path)
        run.update(adapter_sha256=adapter.sha256)
        measure("after")
        run.update(**session.mode.report())
    return {"run": str(run.folder), "adapter": str(run.adapter_path), **run.record}


def _windows(
    model: Model, data: FilePath, val: FilePath | None, context: int, seed: int
) -> tuple[Sequence[Window], Sequence[Window]]:
    tokenizer = model.loaded.tokenizer
    windows = read_windows(data, tokenizer, context)
    if val is not None:
        return windows, read_windows(val, tokenizer, context)
    if len(windows) == 1:
        raise UserError(
            f"{data} is one short line, so none of it can be held out to measure the loss.\n"
            "Add more lines, or give --val FILE."
        )
    return schedule.hold_out(windows, tokenizer.start, seed)


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    return train(
        model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where or Where(defaults.DEMO_BOARDS), **options
    )


def runs(folder: FilePath = RUNS) -> dict[str, Any]:
    return {"runs": list_runs(Path(folder))}
