"""What more boards gain, measured on paced virtual boards, beside the planner's estimate."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.boards import Where
from espflock.api.planning import generating_workload, plan, training_workload
from espflock.api.session import FilePath, Model, Session, choose_context, open_session
from espflock.bench import scaling_plot
from espflock.cluster.upload import flash_blocks, key_of
from espflock.data.corpus import Window
from espflock.data.text import read_lines
from espflock.demo import SHIP_LOG
from espflock.devices import profiles
from espflock.errors import RunError, UserError, check_range
from espflock.models.adapter import Adapter
from espflock.modes.interface import Checkpoints, Prompt, Sampling
from espflock.modes.pipeline_plan import DoesNotFitError
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run
from espflock.training.loop import Course
from espflock.training.recipe import Recipe

WORKLOADS = ("train", "generate", "streams")
_COUNTS = (1, 2, 4, 6)
_STREAMS = 6
_STAGES = "/espflock/stages/"
_BLOCK = 4096


class _Work:
    """Each workload gives the number of its tokens, and what it computed."""

    def __init__(self, model: Model, context: int, tokens: int) -> None:
        self._model, self._context, self._tokens = model, context, tokens

    def train(self, session: Session) -> tuple[int, object]:
        """On full windows."""
        tokenizer, context = self._model.loaded.tokenizer, self._context
        ids = tokenizer.encode(" ".join(read_lines(SHIP_LOG)))
        windows = [
            Window(ids[first : first + context + 1]) for first in range(0, len(ids) - context, context)
        ]
        course = Course(windows, self._tokens, Recipe())
        never = Checkpoints(lambda *_: None, self._tokens, every_s=math.inf)
        losses = []
        for step in course.train(session.mode, self._tokens, never, Observer()):
            losses.append(step.loss)
            if step.tokens == self._tokens:
                break  # fetching the adapter is no part of the rate
        return self._tokens, losses

    def generate(self, session: Session, streams: int = 1) -> tuple[int, object]:
        """At temperature 0, to the end of the context whatever the model writes."""
        prompt = Prompt([self._model.loaded.tokenizer.start], min(self._tokens, self._context - 1))
        written = session.mode.generate(dict.fromkeys(range(streams), prompt), Sampling(0, 0, ()))
        return streams * prompt.count, sorted(written, key=lambda pair: pair[0])

    def streams(self, session: Session) -> tuple[int, object]:
        return self.generate(session, _STREAMS)

    def measure(self, name: str, where: Where) -> tuple[dict[str, Any], object]:
        model, context = self._model, self._context
        if name == "train":
            adapter = Adapter.fresh(model.quantised, defaults.RANK, 0)
            workload, window = training_workload(context, defaults.RANK), min(self._tokens, context)
        else:
            adapter, window = None, min(self._tokens, context - 1)
            workload = generating_workload(context, 0, _STREAMS if name == "streams" else 1)
        stored = self._files(adapter, profiles.parse_boards(where.sim or "")[0])
        work: Callable[[Session], tuple[int, object]] = getattr(self, name)
        with open_session(
            model, adapter, workload, where, Observer(), window=window, every_board=True, stored=stored
        ) as session:
            started = session.seconds()
            tokens, computed = work(session)
            rate = tokens / (session.seconds() - started)
            report = session.mode.report()
        estimate = report["plan"]["estimate"]
        return {
            "boards": len(report["plan"]["shards"]),
            "workload": name,
            "tokens_per_s": rate,
            "estimated_tokens_per_s": estimate["tokens_per_s"],
            "estimated": estimate["speedup"],
            "bottleneck": estimate["bottleneck"],
            "resends": sum(board["resends"] for board in report["boards"]),
            "source": session.source,
        }, computed

    def _files(self, adapter: Adapter | None, profile: profiles.Profile) -> dict[str, bytes]:
        """The flash as an earlier run leaves it, which spares the upload. Empty if they take over half."""
        stages = self._model.quantised.stages
        blobs = [stage.blob() for stage in stages]
        blobs += [blob for index in range(len(stages)) if adapter and (blob := adapter.blob(index))]
        size = _BLOCK * sum(flash_blocks(len(blob), _BLOCK) for blob in blobs)
        return {_STAGES + key_of(blob): blob for blob in blobs} if size < profile.filesystem / 2 else {}


def scaling(
    model: FilePath,
    *,
    profile: str,
    counts: Sequence[int] = (),
    mode: str = "pipeline",
    tokens: int = defaults.BENCH_TOKENS,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    **linking: Any,
) -> dict[str, Any]:
    """Uses exactly that many boards, also where a plan would leave some out. `linking` goes to `Where`.

    One board is always measured. If it cannot hold the model, its estimated rate is the baseline.
    """
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    if mode != "pipeline":
        raise UserError(f"There is no mode {mode!r}. Choose pipeline.")
    opened = Model.open(model, tokenizer, trust_tokenizer)
    name = opened.loaded.name
    context = choose_context(name, opened.quantised.shape, context)
    most = min(len(opened.quantised.stages) - 1, profiles.MAX_BOARDS)  # the lead takes two stages
    counts = counts or [count for count in _COUNTS if count <= most]
    for count in counts:
        check_range("A count in --counts", count, 1, most)
    kind = profiles.profile(profile).name
    wheres = {count: Where(f"{count}x{kind}", paced=True, **linking) for count in sorted({1, *counts})}
    plan(model, f"{max(wheres)}x{kind}", training=False, context=context, **linking)  # refuses at once
    settings: dict[str, Any] = {
        "command": "bench scaling",
        "model": str(model),
        "profile": kind,
        "mode": mode,
    }
    settings |= {"counts": list(wheres), "tokens": tokens, "context": context, **linking}
    work = _Work(opened, context, tokens)
    rows: list[dict[str, Any]] = []
    with Run.create(Path(runs), f"scaling-{name}", settings) as run:
        for workload in WORKLOADS:
            rows += _rows(work, workload, wheres, observer)
            run.update(source="virtual-paced", rows=rows)
        run.update(plot=_plot(run.folder, run.record, observer))
    return {"run": str(run.folder), **run.record}


def _rows(work: _Work, workload: str, wheres: dict[int, Where], observer: Observer) -> list[dict[str, Any]]:
    rows, results = [], []
    for count, where in wheres.items():
        observer.phase(f"Measuring {workload} on {where.sim}")
        try:
            row, computed = work.measure(workload, where)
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
        alone = (
            rows[0]["tokens_per_s"] if measured_alone else row["estimated_tokens_per_s"] / row["estimated"]
        )
        row["measured"] = row["tokens_per_s"] / alone
        row["baseline_source"] = row["source"] if measured_alone else "estimate"
    return rows


def _plot(folder: Path, record: dict[str, Any], observer: Observer) -> str | None:
    path = folder / "scaling.png"
    try:
        scaling_plot.draw(record["rows"], record["settings"], path)
    except ModuleNotFoundError:
        observer.note("There is no plot, since matplotlib is missing: pip install 'espflock[plots]'")
        return None
    return str(path)
