"""What more boards gain, measured on paced virtual boards, beside the planner's estimate."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.models import plan
from espflock.bench.workloads import PROMPTS, Measured, Work
from espflock.cluster.where import Where
from espflock.devices import profiles
from espflock.errors import RunError, UserError, check_range
from espflock.files import FilePath, replacing
from espflock.models.language import open_language_model
from espflock.modes.choice import AUTO, check_mode
from espflock.modes.pipeline_plan import DoesNotFitError
from espflock.modes.session import choose_context
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run

_COUNTS = (1, 2, 4, 6)
_WORKLOADS = {"train": "Training", "generate": "One stream", "streams": "Six streams"}
_STREAMS = {"generate": 1, "streams": 6}
_RATES = ("used", "tokens_per_s", "estimated_tokens_per_s")


def scaling(
    model: FilePath,
    *,
    profile: str,
    counts: Sequence[int] = (),
    mode: str = "pipeline",
    tokens: int = defaults.BENCH_TOKENS,
    batch: int = defaults.TEXT_IN_BATCHES["batch"],
    prompts: int = len(PROMPTS),
    temperature: float = 0,
    context: int | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    **linking: Any,
) -> dict[str, Any]:
    """Uses exactly that many boards, also where a plan would leave some out. `linking` goes to `Where`.

    The baseline is one board that does not guess, whose rate is estimated if it cannot hold the model.
    """
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    check_range("--batch", batch, 1, defaults.MAX_BATCH)
    check_range("--prompts", prompts, 1, len(PROMPTS))
    check_mode(mode)
    opened = open_language_model(model, tokenizer, trust_tokenizer, None, observer, bits)
    name = opened.name
    context = choose_context(name, opened.source.shape, context)
    most = min(len(opened.stages) - 1, profiles.MAX_BOARDS)  # the lead takes two stages
    counts = counts or [count for count in _COUNTS if count <= most]
    for count in counts:
        check_range("A count in --counts", count, 1, most)
    kind = profiles.profile(profile).name
    wheres = {count: Where(f"{count}x{kind}", paced=True, **linking) for count in sorted({1, *counts})}
    if wheres[1].wired:  # also by default, for a chip without a radio
        linking["link"] = "uart"
    # This refuses at once.
    plan(model, f"{max(wheres)}x{kind}", training=False, context=context, bits=bits, **linking)
    settings: dict[str, Any] = {
        "command": "bench scaling",
        "model": str(model),
        "bits": opened.bits,
        "profile": kind,
        "mode": mode,
    }
    settings |= {"counts": list(wheres), "tokens": tokens, "batch": batch, "context": context, **linking}
    work = Work(opened, context, tokens, batch, prompts, temperature)
    measures: dict[str, Callable[[Where], Measured]] = {"train": work.train}
    measures |= {name: functools.partial(work.generate, name, count) for name, count in _STREAMS.items()}
    if not defaults.mode_named(mode).splits:
        settings |= {"prompts": prompts, "temperature": temperature}
        measures = {"generate": functools.partial(_generating, work, mode)}
    rows: list[dict[str, Any]] = []
    with Run.create(Path(runs), f"scaling-{name}", settings) as run:
        for workload, measure in measures.items():
            rows += _rows(measure, workload, wheres, observer)
            run.update(source="virtual-paced", rows=rows)
        run.update(plot=_plot(rows, settings, run.folder / "scaling.png", observer))
    return {"run": str(run.folder), **run.record}


def _generating(work: Work, mode: str, where: Where) -> Measured:
    """`auto` may leave boards out, and its row has each mode's rate. So has one board that guesses."""
    is_alone, named = len(profiles.parse_boards(where.sim or "")) == 1, defaults.mode_named(mode)
    if is_alone and named.slices:
        return work.continue_prompts("pipeline", where)
    row, computed = work.continue_prompts(mode, where, every_board=mode != AUTO)
    if mode == AUTO or (is_alone and named.guesses):
        row["modes"] = {row["mode"]: {key: row[key] for key in _RATES}}
        for other in (name for name in defaults.GENERATING_MODES if name != row["mode"]):
            with contextlib.suppress(UserError):
                rival, theirs = work.continue_prompts(other, where, every_board=False)
                if theirs != computed:
                    raise RunError(f"{other} and {row['mode']} wrote different texts. Please report this.")
                row["modes"][other] = {key: rival[key] for key in _RATES}
    return row, computed


def _rows(
    measure: Callable[[Where], Measured], workload: str, wheres: dict[int, Where], observer: Observer
) -> list[dict[str, Any]]:
    rows, results = [], []
    for count, where in wheres.items():
        observer.phase(f"Measuring {workload} on {where.sim}")
        try:
            row, computed = measure(where)
        except DoesNotFitError:
            observer.note(f"The model does not fit {where.sim} for {workload}.")
            continue
        rows.append(row)
        results.append(computed)
        if computed != results[0]:
            raise RunError(
                f"{count} boards computed another result than {rows[0]['boards']}. Please report this."
            )
    for row in rows:
        measured_alone = rows[0]["boards"] == 1
        plain = rows[0].get("modes", {}).get("pipeline", rows[0])
        alone = plain["tokens_per_s"] if measured_alone else row["estimated_tokens_per_s"] / row["estimated"]
        row["measured"] = row["tokens_per_s"] / alone
        row["baseline_source"] = row["source"] if measured_alone else "estimate"
    return rows


def _plot(
    rows: Sequence[dict[str, Any]], settings: dict[str, Any], path: Path, observer: Observer
) -> str | None:
    """Speedup against the number of boards."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        observer.note("There is no plot, since matplotlib is missing: pip install 'espflock[plots]'")
        return None
    figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, (workload, name) in enumerate(_WORKLOADS.items()):
        boards, measured, estimated = (
            [row[key] for row in rows if row["workload"] == workload]
            for key in ("boards", "measured", "estimated")
        )
        if not boards:
            continue
        axes.plot(boards, measured, "o-", color=f"C{index}", label=f"{name}, {settings['mode']}")
        axes.plot(boards, estimated, "x--", color=f"C{index}", alpha=0.6)
    axes.plot([], [], "x--", color="grey", label="Estimates")
    if settings.get("link") == "uart":
        link = f"UART at {settings['baud']:,} baud" if settings.get("baud") else "UART"
    else:
        link = f"ESP-NOW at {settings['radio_rate']}" if settings.get("radio_rate") else "ESP-NOW"
    title = f"{Path(settings['model']).stem} on paced virtual {settings['profile']} boards, {link}"
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.set(xlabel="Boards", ylabel="Speedup against one board", xticks=settings["counts"])
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:])
    return str(path)
