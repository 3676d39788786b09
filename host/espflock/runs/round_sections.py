"""A report's sections on a federated or local run. A section that yields nothing is left out."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from espflock.runs import conclusions
from espflock.runs.blocks import Bar, Block, Chart, Figure, Figures, Line, Note, Point, Table, points
from espflock.runs.history import History
from espflock.runs.learning_sections import ending, notes

_MOST_LINES = 12  # six colours, solid and dashed


def summary(history: History) -> Iterator[Block]:
    record = history.record
    yield from ending(history)
    figures = []
    key = "loss" if record.get("accuracy_before") is None else "accuracy"
    before, after = record.get(f"{key}_before"), record.get(f"{key}_after")
    unit = "questions" if "questions" in record else history.unit
    if before is not None:
        figures.append(Figure(f"{key.title()} before", _value(key, before), f"on held-out {unit}"))
    if after is not None:
        figures.append(Figure(f"{key.title()} after", _value(key, after), _change(key, before, after)))
    if clients := record.get("clients"):
        count = len(history.rounds)
        manner = f"in {count:,} round{'s' * (count != 1)}" if history.mode.averages else "each learning alone"
        figures.append(Figure("Clients", str(len(clients)), manner))
        boards = {each.get("board") for each in clients} - {None}
        if boards and record.get("source") != "reference":
            figures.append(Figure("Boards", str(len(boards)), f"recoveries: {record.get('recoveries', 0)}"))
    if figures:
        yield Figures(figures)


def by_round(history: History) -> Iterator[Block]:
    record, rounds = history.record, history.rounds
    if not (history.mode.averages and rounds):
        return
    best = record.get("best_step")
    marks = [] if best is None else [(best, "Adapter kept")]
    marks += [(sitting.get("step", 0), "Resumed") for sitting in record.get("resumed") or ()]
    numbers = [0, *(line.get("round") for line in rounds)]

    def curve(first: float | None, later: list[float | None], scale: int = 1) -> list[Point]:
        return [(x, y * scale) for x, y in points(numbers, [first, *later])]

    def overall(figure: str, key: str, scale: int = 1) -> list[Point]:
        start = (record.get("validations") or [{}])[0]  # on deployed boards, not what they had
        first = start.get(figure, record.get(f"{figure}_before"))
        return curve(first, [line.get(key) for line in rounds], scale)

    if accuracy := overall("accuracy", "accuracy", 100):
        yield Chart("Held-out accuracy, in percent", "Rounds", [Line("All", accuracy, 0, "dotted")], marks)
    clients = []
    for client in record.get("clients") or ():
        own = [(line.get("by_client") or {}).get(client["name"]) for line in rounds]
        if drawn := curve(client.get("accuracy_before"), own, 100):
            clients.append((history.shown(client["name"]), drawn))
    if len(clients) > 1:
        shown = sorted(clients, key=lambda each: each[1][-1][1])[:_MOST_LINES]
        lines = [
            Line(name, drawn, number, "solid" if 2 * number < _MOST_LINES else "dashed")
            for number, (name, drawn) in enumerate(each for each in clients if each in shown)
        ]
        which = "each client" if len(shown) == len(clients) else f"the {len(shown)} clients that end lowest"
        yield Chart(f"Held-out accuracy of {which}, in percent", "Rounds", lines)
    losses = [
        Line("Training", curve(None, [line.get("loss") for line in rounds])),
        Line("Held out", overall("loss", "held_out_loss"), 1, "dotted"),
    ]
    if lines := [line for line in losses if line.points]:
        title = f"Loss, in nats a {history.unit.removesuffix('s')}"
        yield Chart(title, "Rounds", lines, () if accuracy else marks, small=bool(accuracy))
    if batches := curve(None, [sum((line.get("batches") or {}).values()) for line in rounds]):
        title = "Batches a round, on all boards"
        yield Chart(title, "Rounds", [Line(title, batches, 2)], includes=[0], small=True)
    yield from notes(conclusions.kept_step(record), warning=best == 0)
    if best:
        yield Note("Having been chosen on the held-out data, the adapter may do slightly worse on new data.")


def by_class(history: History) -> Iterator[Block]:
    record = history.record
    if checked := [each for each in record.get("classes") or () if each["rows"]]:
        rows = [[each["label"], f"{each['rows']:,}", *_cells(each, "accuracy")] for each in checked]
        yield Table(("Class", ">Tested on", "Accuracy before", "After", ">Change"), rows)
    yield from notes(conclusions.unchecked(record, history.shown), warning=True)


def by_board(history: History) -> Iterator[Block]:
    clients = history.record.get("clients")
    if not clients:
        return
    batches = Counter[str]()
    for line in history.rounds:
        batches.update(line.get("batches") or {})
    key = "loss" if history.record.get("accuracy_before") is None else "accuracy"
    rows = [_client_row(client, batches[client["name"]], key, history) for client in clients]
    align = ">" * (key == "loss")
    figures = (f"{align}{key.title()} before", f"{align}After", ">Change")
    yield Table(("Client", "Board", ">Examples", ">Batches", *figures), rows)
    yield from notes(conclusions.dropped_tuning(history.record, history.shown))
    yield from notes(conclusions.hand_over(history.record, history.shown))
    if any(client.get(f"{key}_before") is None and "outcome" not in client for client in clients):
        yield Note("A client has figures only if held-out data has its name.")


def _client_row(client: dict[str, Any], batches: int, key: str, history: History) -> list[str | Bar]:
    counts = ("" if count is None else f"{count:,}" for count in (client.get("rows"), batches))
    return [*map(history.shown, (client["name"], client.get("board") or "")), *counts, *_cells(client, key)]


def _cells(figures: dict[str, Any], key: str) -> list[str | Bar]:
    before, after = figures.get(f"{key}_before"), figures.get(f"{key}_after")
    cells: list[str | Bar] = [
        "" if value is None else Bar(value, _value(key, value)) if key == "accuracy" else _value(key, value)
        for value in (before, after)
    ]
    return [*cells, _change(key, before, after)]


def _value(key: str, value: float) -> str:
    return f"{value:.1%}" if key == "accuracy" else f"{value:.3f}"


def _change(key: str, before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return ""
    return f"{100 * (after - before):+.1f}\xa0points" if key == "accuracy" else f"{after - before:+.3f}"
