"""A run's rounds as CSV, with a row for each round and for each client in it."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from espflock.runs.history import History

COLUMNS = ("round", "client", "board", "batches", "accuracy", "loss", "held_out_loss", "seconds", "source")
_HEADER = (",".join(COLUMNS) + "\r\n").encode()
_FORMULA_SIGNS = ("=", "+", "-", "@")


def render(history: History) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    with history.reading():
        for row in _rows(history):
            row["source"] = history.record.get("source")
            writer.writerow({key: _inert(value) for key, value in row.items()})
    body = text.getvalue().encode(errors="backslashreplace")
    # Without the mark Excel misreads UTF-8, and with it some scripts misread the first name.
    return (b"" if body.isascii() else "\ufeff".encode()) + _HEADER + body


def is_ours(start: bytes) -> bool:
    return start.removeprefix("\ufeff".encode()).startswith(_HEADER)


def _rows(history: History) -> Iterator[dict[str, Any]]:
    """Round 0 is the start. A row without a client is for all of them."""
    record = history.record
    clients = {client["name"]: client for client in record.get("clients") or ()}
    yield {"round": 0, "accuracy": record.get("accuracy_before"), "held_out_loss": record.get("loss_before")}
    for name, client in clients.items():
        yield {
            "round": 0,
            "client": name,
            "board": client.get("board"),
            "accuracy": client.get("accuracy_before"),
        }
    for line in history.rounds:
        batches, boards, scores = (line.get(key) or {} for key in ("batches", "boards", "by_client"))
        overall = {key: line.get(key) for key in ("round", "accuracy", "loss", "held_out_loss", "seconds")}
        yield overall | {"batches": sum(batches.values())}
        for name in clients | batches | scores:
            if name in batches or name in scores:
                own = {
                    "board": boards.get(name),
                    "batches": batches.get(name, 0),
                    "accuracy": scores.get(name),
                }
                yield {"round": line.get("round"), "client": name, **own}


def _inert(value: object) -> object:
    """A spreadsheet would run text that begins like a formula, even in quotes."""
    if not isinstance(value, str):
        return value
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in value)
    return "'" + text if text.lstrip().startswith(_FORMULA_SIGNS) else text
