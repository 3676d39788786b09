"""A report's sections on the boards. A section that yields nothing is left out."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from espflock.runs.blocks import Bar, Block, Chart, Figure, Figures, Line, Note, Table, points
from espflock.runs.history import History
from espflock.units import size_text

SOURCES = {
    "hardware": "real boards",
    "virtual-paced": "paced virtual boards",
    "virtual": "unpaced virtual boards",
    "reference": "the PC, in the reference",
    "estimate": "an estimate",
}
_CAVEATS = {
    "virtual-paced": "No chip ran this. Paced virtual boards count the time that chips are modelled to take.",
    "virtual": "Unpaced virtual boards run at the PC's speed, which says nothing about a chip. "
    "For a chip's rate, add --paced.",
    "reference": "No board took part. This is the PC's speed, which says nothing about a chip.",
}
_CHIP_SPEED = ("hardware", "virtual-paced")
_WORKLOADS = {"train": "Training", "generate": "One stream", "streams": "Several streams"}
_COUNTERS = ("frames_sent", "bytes_sent", "frames_received", "bytes_received", "resends", "damaged")


def source_text(source: str | None) -> str:
    return SOURCES.get(source or "", source or "an unknown source")


def speed(history: History) -> Iterator[Block]:
    record = history.record
    measured, source = record.get("tokens_per_s"), record.get("source")
    estimate = (record.get("plan") or {}).get("estimate") or {}
    figures = []
    if expected := estimate.get("tokens_per_s"):
        figures.append(Figure("Estimated", f"{expected:,.1f}", "tokens/s that the planner expects of chips"))
    if measured:
        figures.append(Figure("Measured", f"{measured:,.1f}", f"{history.unit}/s on {source_text(source)}"))
    if measured and expected and source in _CHIP_SPEED:
        figures.append(
            Figure("Measured against estimated", f"{measured / expected:.0%}", "with any time lost to faults")
        )
    if not figures:
        return
    yield Figures(figures)
    if measured and source in _CAVEATS:
        yield Note(_CAVEATS[source], warning=source not in _CHIP_SPEED)
    if "bottleneck" in estimate and "speedup" in estimate:
        times = f"{estimate['speedup']:.2f} times the speed of one board alone"
        yield Note(f"The planner estimates {times}, limited by {estimate['bottleneck']}.")


def scaling(history: History) -> Iterator[Block]:
    rows = history.record.get("rows")
    if not rows:
        return
    source = history.record.get("source")
    lines = []
    for colour, workload in enumerate(dict.fromkeys(row.get("workload", "") for row in rows)):
        name = _WORKLOADS.get(workload, workload)
        boards, measured, estimated = (
            [row.get(key) for row in rows if row.get("workload", "") == workload]
            for key in ("boards", "measured", "estimated")
        )
        lines.append(Line(name, points(boards, measured), colour, "dotted"))
        lines.append(Line(f"{name}, estimated", points(boards, estimated), colour, "dashed"))
    if lines := [line for line in lines if line.points]:
        yield Chart(
            f"Speedup against one board, on {source_text(source)}", "Boards", lines, includes=[0, 1], begins=1
        )
    if source in _CAVEATS:
        yield Note(_CAVEATS[source])
    figures = (">Speedup", ">Estimated speedup", ">Tokens/s", ">Estimated tokens/s")
    yield Table(("Work", ">Boards", *figures, "Limit"), [_scaling_row(row) for row in rows])
    if any(row.get("baseline_source") == "estimate" for row in rows):
        yield Note("* One board cannot hold the model, so this speedup is against its estimated rate.")


def _scaling_row(row: dict[str, Any]) -> list[str]:
    return [
        _WORKLOADS.get(row.get("workload", ""), row.get("workload", "")),
        _number(row, "boards"),
        "*" * (row.get("baseline_source") == "estimate") + _number(row, "measured", 2),
        _number(row, "estimated", 2),
        _number(row, "tokens_per_s", 1),
        _number(row, "estimated_tokens_per_s", 1),
        row.get("bottleneck", ""),
    ]


def split(history: History) -> Iterator[Block]:
    plan = history.record.get("plan") or {}
    if not (shards := plan.get("shards")):
        return
    rows: list[list[str | Bar]] = []
    for shard in shards:
        needs, capacity = shard.get("bytes", 0), shard.get("capacity")
        memory = Bar(needs / capacity, f"{size_text(needs)} of {size_text(capacity)}") if capacity else ""
        described = (shard.get(key, "") for key in ("mac", "profile", "holds"))
        rows.append([shard.get("name") or f"Board {shard.get('board', '')}", *described, memory])
    yield Table(("Board", "MAC", "Profile", "Stages", "Memory, as planned"), rows)
    if left_out := plan.get("left_out"):
        reason = "by --split" if plan.get("by_hand") else "as too small for a stage or no gain in speed"
        names = dict(enumerate(plan.get("names") or ()))
        yield Note(f"Left out, {reason}: board {', '.join(str(names.get(at) or at) for at in left_out)}.")
    if history.record.get("recoveries"):
        which = "ended" if history.record.get("status") == "finished" else "began or was last resumed"
        yield Note(f"This is the split with which the run {which}. A recovery can change it.")


def busy_time(history: History) -> Iterator[Block]:
    record = history.record
    boards, source = record.get("boards") or (), record.get("source")
    names = _board_names(history)
    most = max((board.get("busy_ms", 0) for board in boards), default=0)
    if most:
        rows: list[list[str | Bar]] = [
            [
                names.get(board.get("mac"), board.get("mac", "")),
                Bar(board.get("busy_ms", 0) / most, f"{board.get('busy_ms', 0) / 1000:,.1f} s"),
                _number(board, "tokens"),
                size_text(board["free"]) if "free" in board else "",
            ]
            for board in boards
        ]
        yield Table(("Board", "Busy", f">{history.unit.title()}", ">Free memory"), rows)
        since = (
            ", since the last recovery or resume" if record.get("recoveries") or record.get("resumed") else ""
        )
        caveat = "" if source in _CHIP_SPEED else " It is the PC's time, and says nothing about a chip."
        yield Note(f"Time spent computing, on {source_text(source)}{since}.{caveat}")
    elif boards:
        yield Note("Boards give their totals at the end, and this run did not get there.")
    samples = list(history.lines("samples.jsonl"))
    seconds = [sample["at_s"] for sample in samples]
    lines = []
    macs = dict.fromkeys([*names, *(mac for each in samples for mac in each["boards"])])
    for colour, mac in enumerate(macs):
        loads = [100 * each["boards"][mac]["load"] if mac in each["boards"] else None for each in samples]
        if len(drawn := points(seconds, loads)) > 1:
            lines.append(Line(names.get(mac, mac), drawn, colour))
    if lines:
        title = f"Load in percent, on {source_text(source)}"
        yield Chart(title, "Seconds", lines, includes=[0, 100], begins=seconds[0], small=True)


def links(history: History) -> Iterator[Block]:
    names = _board_names(history)
    totals: dict[str, Counter[str]] = {}
    for sitting in history.sittings:
        for link in sitting.get("links") or ():
            at = link.get("at", "")
            name = f"USB, {at}" if link.get("link") == "console" else names.get(at, at)
            totals.setdefault(name, Counter()).update({key: link.get(key, 0) for key in _COUNTERS})
    if not totals:
        return
    rows = [
        [
            name,
            *(size_text(total[key]) if key.startswith("bytes") else f"{total[key]:,}" for key in _COUNTERS),
        ]
        for name, total in sorted(totals.items(), key=lambda item: (len(item[0]), item[0]))
    ]
    yield Table(("Link", ">Frames out", ">Sent", ">Frames in", ">Received", ">Resent", ">Damaged"), rows)
    yield Note("A board's row is its radio or wires, as the board counts. The PC counts USB.")


def recoveries(history: History) -> Iterator[Block]:
    record = history.record
    names = _board_names(history)
    rows = []
    for sitting in history.sittings:
        for event in (sitting.get("recovery") or {}).get("events", ()):
            boards = ", ".join(names.get(mac, mac) for mac in event.get("boards", ()))
            outcome = "No" if event.get("seconds") is None else f"After {event['seconds']:.1f} s"
            at = f"At {event['at_s']:,.0f} s" if "at_s" in event else ""
            rows.append([at, event.get("kind", ""), boards, event.get("action", ""), outcome])
    if rows:
        yield Table(("When", "Failure", "Where", "Action", "Work went on"), rows)
        if record.get("recoveries", 0) > len(rows):
            yield Note(f"These are the latest of {record['recoveries']:,}.")
    elif record.get("recovery"):
        yield Note(
            f"Recoveries: {record['recoveries']:,}." if record.get("recoveries") else "None was needed."
        )
    for sitting in record.get("resumed") or ():
        status = sitting.get("status", "unfinished")
        yield Note(
            f"Resumed from step {sitting.get('step', 0):,} ({status}).\n{sitting.get('error') or ''}".strip()
        )


def _board_names(history: History) -> dict[str, str]:
    shards = (history.record.get("plan") or {}).get("shards", ())
    numbered = {shard["mac"]: f"Board {shard.get('board', '')}" for shard in shards if "mac" in shard}
    return numbered | history.board_names


def _number(row: dict[str, Any], key: str, digits: int = 0) -> str:
    return "" if row.get(key) is None else f"{row[key]:,.{digits}f}"
