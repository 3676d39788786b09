"""What a board gets of a classifier, and what becomes of the rows and the adapter that it has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from espflock.devices.deployment import CLASSIFIER, Deployment
from espflock.devices.flashing.deployment import DeployedFiles, Visit, folder_of
from espflock.devices.flashing.learned import ADAPTER, FRACTION_BITS, Arrival, Learned, Made
from espflock.devices.names import shown
from espflock.models.adapter import Adapter, was_on_board
from espflock.models.classifier import conversion, deployed
from espflock.models.classifier.quantised import QuantisedClassifier
from espflock.modes.deployed.stopped import StoppedBoard, StoppedBoards


@dataclass(frozen=True)
class Request:
    """Without an `adapter`, a board keeps its own."""

    model: QuantisedClassifier
    adapter: Adapter | None = None
    path: Path | None = None  # of the adapter; None if it is the bare model's


def pull(boards: StoppedBoards, board: StoppedBoard) -> None:
    """Lets the board finish tuning, and saves its adapter."""
    rows = board.visit.exercise()
    if isinstance(rows, str):
        name = shown(board.visit.mac)
        boards.note(f"Board {name} could not finish tuning, so its latest rows may not count: {rows}")
    else:
        board.summary["rows"] = rows
    about = board.visit.about
    learned = _learned(board.visit, about)
    state = _state(about, learned, learned.now)
    if state and state.changes_the_model:
        boards.save(board, state.live, about["name"])
    elif ADAPTER in learned.now and not state:
        boards.note(
            f"The adapter on board {shown(board.visit.mac)} is damaged. It tunes another from its rows."
        )


@dataclass(frozen=True)
class _Next:
    """What a model's folder is to hold."""

    state: deployed.State | None
    rows: Mapping[str, Made | None] = field(default_factory=dict)  # the files that change
    is_new: bool = True  # its state


def files_for(boards: StoppedBoards, board: StoppedBoard, request: Request) -> DeployedFiles:
    """Saves what the board has learned. Changes nothing.

    A task's rows lie in one model's folder at a time. Those of other models move here, or are set aside.
    """
    visit, summary = board.visit, board.summary
    if visit.about.get("kind") == CLASSIFIER:
        pull(boards, board)
    about = deployed.contents(request.model, None)[0]
    others = [each for each in visit.classifiers() if each["sha256"] != about["sha256"]]
    learned = _learned(visit, about)
    state = _state(about, learned, learned.now)
    if visit.about.get("sha256") != about["sha256"] and state and state.changes_the_model:
        summary["copies"].append(str(boards.copy(visit.mac, state.live)))  # it had this model earlier

    folders = [(each, _learned(visit, each)) for each in others]
    arriving = [arrival for each, folder in folders for arrival in _arrivals(each, folder, about)]
    moving = sum(each.source.counts(each.source.now)[each.old] for each in arriving)
    summary["not_carried"] = sum(sum(folder.counts(folder.now).values()) for _, folder in folders) - moving
    given = sum(learned.given().values()) + sum(each.source.given()[each.old] for each in arriving)
    if request.adapter and (back := _going_back(visit.mac, about, learned, state, request)):
        following, then = back, back.state.tuned if back.state else 0
        summary["set_aside"] = min(max(given - then, 0), sum(learned.counts(learned.now).values()) + moving)
        given = then
    else:
        rows, summary["carried"] = learned.rows_with(arriving, about["room"]), moving
        if request.adapter:  # it holds until the next row
            following = _Next(deployed.State(request.adapter, request.adapter, given), rows)
        else:
            following = _Next(
                state.with_tuned(deployed.UNTUNED) if state and rows else state, rows, bool(rows)
            )

    changes: dict[str, bytes | Made | None] = {}
    state = following.state
    if following.is_new and (learned.now or following.rows):
        changes |= learned.change({**following.rows, **({ADAPTER: state.file()} if state else {})})
    for _, folder in folders:
        if gone := [f"rows{each.old}" for each in arriving if each.source is folder]:
            changes |= folder.change(dict.fromkeys(gone))

    start = state.start if state else None
    about, files = deployed.contents(request.model, start)
    live = state.live.sha256 if state and state.changes_the_model and state.tuned == given else None
    record = Deployment(about["sha256"], CLASSIFIER, about["name"], live, (visit.mac,))
    return DeployedFiles(record, about, files, deployed.heap_bytes(request.model, start), {}, changes)


def _learned(visit: Visit, about: Mapping[str, Any]) -> Learned:
    return visit.learned_in(folder_of(about["sha256"]), about["sizes"][0])


def _state(about: Mapping[str, Any], learned: Learned, files: Mapping[str, str]) -> deployed.State | None:
    try:
        return deployed.State.read(about, learned.adapter(files) or b"")
    except ValueError:
        return None


def _arrivals(other: Mapping[str, Any], folder: Learned, about: Mapping[str, Any]) -> list[Arrival]:
    """The other model's classes whose rows this one can use."""
    if not (terms := conversion.terms(other, about, FRACTION_BITS)):
        return []
    labels = {old: other["labels"][old] for old in folder.counts(folder.now)}
    return [
        Arrival(folder, old, about["labels"].index(label), terms)
        for old, label in labels.items()
        if label in about["labels"]
    ]


def _going_back(
    mac: str, about: Mapping[str, Any], learned: Learned, state: deployed.State | None, request: Request
) -> _Next | None:
    """The time at which the board had that adapter. None if it never had."""
    assert request.adapter
    sha256 = request.adapter.sha256
    with_no_rows = _Next(deployed.State(request.adapter, request.adapter, 0), learned.rows_of({}))
    if not request.path:
        return with_no_rows
    if state and state.live.sha256 == sha256 and state.tuned == sum(learned.given().values()):
        return _Next(state, is_new=False)
    past = [(_state(about, learned, files), files) for files in learned.earlier()]
    if (at := _since(past, lambda each: each.live.sha256 == sha256)) is not None:
        then, files = past[at]
        assert then
        return _Next(then.with_tuned(sum(learned.given(files).values())), learned.rows_of(files))
    # A board tunes on from the result of rounds at once, so it has had that only as its start.
    states = [(state, learned.now), *past]
    at = _since(states, lambda each: each.start.sha256 == sha256)
    if at is not None and at < len(states) - 1:
        files = states[at][1]
        given = sum(learned.given(files).values())
        return _Next(deployed.State(request.adapter, request.adapter, given), learned.rows_of(files))
    # The board no longer knows which rows came after it, so none may stay.
    return with_no_rows if at is not None or was_on_board(request.path, mac) else None


def _since(
    states: Sequence[tuple[deployed.State | None, object]], holds: Callable[[deployed.State], bool]
) -> int | None:
    """Among states, the latest first: where the latest stretch of which that holds began."""
    found = None
    for at, (state, _) in enumerate(states):
        if state and holds(state):
            found = at
        elif found is not None:
            break
    return found
