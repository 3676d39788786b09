"""Looking at runs: a list, a comparison, and a report as a page and as CSV."""

import csv
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.files import explained, refuse_inputs, write_whole
from espflock.runs.history import History
from espflock.runs.record import RUNS, list_runs

_PAGE = "report.html"
_TABLE = "rounds.csv"
_HEAD = 4096  # bytes
COLUMNS = ("round", "client", "board", "batches", "accuracy", "loss", "held_out_loss", "seconds", "source")
_HEADER = (",".join(COLUMNS) + "\r\n").encode()
_FORMULA_SIGNS = ("=", "+", "-", "@")


def runs(*chosen: str | Path, folder: str | Path = RUNS) -> dict[str, Any]:
    """All under `folder`, or those chosen, with each one's value of the settings that differ."""
    if not chosen:
        return {"runs": list_runs(Path(folder))}
    histories = [History.find(run, Path(folder)) for run in chosen]
    settings = []
    for history in histories:
        with history.reading():
            settings.append(history.settings)
    values = {key: [each.get(key) for each in settings] for one in settings for key in one}
    return {
        "runs": [{**history.record, "run": str(history.folder)} for history in histories],
        "differing": {key: row for key, row in values.items() if any(value != row[0] for value in row)},
    }


def report(
    run: str | Path,
    output: str | Path | None = None,
    *,
    csv: str | Path | bool = False,
    folder: str | Path = RUNS,
) -> dict[str, Any]:
    """Writes one self-contained page, and with `csv` the rounds too; by default into the run's folder."""
    from espflock.runs import page

    history = History.find(run, Path(folder))
    place = _place(history, output, _PAGE)
    _check_replaceable(history, place, page.is_ours, "report", "-o")
    written = {"report": (place, page.render(history).encode())}
    if csv:
        table = _place(history, None if csv is True else csv, _TABLE)
        _check_table(history, table, place)
        written["csv"] = (table, _rounds_csv(history))
    for path, contents in written.values():
        write_whole(path, contents)
    return {"run": str(history.folder), **{key: str(path) for key, (path, _) in written.items()}}


def _place(history: History, given: str | Path | None, default: str) -> Path:
    path = history.folder / default if given is None else Path(given)
    return path / (history.name + Path(default).suffix) if path.is_dir() else path


def _check_table(history: History, table: Path, page: Path) -> None:
    if not history.mode.in_rounds:
        raise UserError(
            f"--csv writes the rounds of a federated or local run, and {history.folder} is neither.\n"
            "Leave it out. A run's steps are in its steps.jsonl."
        )
    if table.resolve() == page.resolve():
        raise UserError(f"The page and the rounds cannot both go to {table}.\nGive --csv another name.")
    _check_replaceable(history, table, _is_rounds_csv, "report --csv", "--csv")


def _check_replaceable(
    history: History, path: Path, is_ours: Callable[[bytes], bool], command: str, option: str
) -> None:
    """An empty file, as `mktemp` makes one, holds nothing to lose."""
    if path.is_file():
        with explained(path), path.open("rb") as file:
            start = file.read(_HEAD)
        if start and not is_ours(start):
            raise UserError(
                f"{path} exists and is not from `{command}`, so it is left alone.\n"
                f"Give {option} another name."
            )
    refuse_inputs(path, history.folder.glob("*.json*"), option)


def _rounds_csv(history: History) -> bytes:
    """With a row for each round, and for each client in it."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    with history.reading():
        for row in _rows(history):
            row["source"] = history.record.get("source")
            writer.writerow({key: _inert(value) for key, value in row.items()})
    body = text.getvalue().encode(errors="backslashreplace")
    # Without the mark Excel misreads UTF-8, and with it some scripts misread the first name.
    return (b"" if body.isascii() else "\ufeff".encode()) + _HEADER + body


def _is_rounds_csv(start: bytes) -> bool:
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
