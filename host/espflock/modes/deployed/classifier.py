"""What a board gets of a classifier, and what becomes of the rows and the adapter that it has."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from espflock.devices.deployment import CLASSIFIER, Deployment
from espflock.devices.flashing.deployment import DeployedFiles, Visit, folder_of
from espflock.devices.flashing.learned import ADAPTER, FRACTION_BITS, Arrival, Changes, Learned, Made
from espflock.devices.names import shown
from espflock.models.adapter import Adapter, was_on_board
from espflock.models.classifier import deployed
from espflock.models.classifier.model import ClassifierModel
from espflock.models.store import store
from espflock.modes.deployed.stopped import StoppedBoard, still_open
from espflock.modes.deployed.update import Update


@dataclass(frozen=True)
class Request:
    """Without an `adapter`, a board keeps its own."""

    model: ClassifierModel
    adapter: Adapter | None = None
    path: Path | None = None  # of the adapter; None if it is the bare model's


@dataclass(frozen=True)
class _Next:
    """What a model's folder is to hold."""

    state: deployed.State | None
    rows: Mapping[str, Made | None] = field(default_factory=dict)  # the files that change
    is_new: bool = True  # its state


class _Folder:
    """What a board has learned on the classifier that `about` describes."""

    def __init__(self, visit: Visit, about: Mapping[str, Any]) -> None:
        self.about, self.learned = about, visit.learned_in(folder_of(about["sha256"]), about["sizes"][0])
        self.counts = self.learned.counts(self.learned.now)  # of rows, by class

    @functools.cached_property
    def state(self) -> deployed.State | None:
        return self.state_in(self.learned.now)

    def state_in(self, files: Mapping[str, str]) -> deployed.State | None:
        try:
            return deployed.State.read(self.about, self.learned.adapter(files) or b"")
        except ValueError:
            return None

    def given(self, files: Mapping[str, str] | None = None) -> int:
        return sum(self.learned.given(files).values())

    def arrivals_at(self, about: Mapping[str, Any]) -> list[Arrival]:
        """Its classes whose rows that model can use."""
        terms, labels = deployed.conversion(self.about, about, FRACTION_BITS), self.about["labels"]
        return [
            Arrival(self.learned, old, about["labels"].index(labels[old]), terms)
            for old in self.counts
            if terms and labels[old] in about["labels"]
        ]


def deploy(update: Update, request: Request) -> dict[str, Any]:
    """Each board gets the whole model."""
    boards, about, files = update.boards, deployed.contents(request.model, None)[0], {}
    for board in still_open(boards):
        with board.attempt():
            if update.may_take_classifier(board, about):
                own, others = _save_folders(board, about)
                board.visit.check(new := _files_for(board, own, others, request))
                files[board] = new
            else:
                board.end("skipped")
    update.carry_out(files)
    names = {"inputs": list(about["inputs"]), "labels": list(about["labels"])}
    return {"model": request.model.sha256, **names, "boards": [board.summary() for board in boards]}


def pull(board: StoppedBoard) -> None:
    """If it runs a classifier: lets it finish tuning, and saves its adapter."""
    if board.visit.runs_a_classifier:
        _finish_tuning(board)
        _save(board, _Folder(board.visit, board.visit.about))


def _finish_tuning(board: StoppedBoard) -> None:
    rows = board.visit.exercise()
    if isinstance(rows, str):
        name = shown(board.visit.mac)
        board.observer.note(f"Board {name} could not finish tuning, so its latest rows may not count: {rows}")
    else:
        board.facts["rows"] = rows


def _save(board: StoppedBoard, running: _Folder) -> None:
    if running.state and running.state.changes_the_model:
        board.save(running.state.live, board.visit.about["name"])
    elif ADAPTER in running.learned.now and not running.state:
        name = shown(board.visit.mac)
        board.observer.note(f"The adapter on board {name} is damaged. It tunes another from its rows.")


def _save_folders(board: StoppedBoard, about: Mapping[str, Any]) -> tuple[_Folder, list[_Folder]]:
    """Saves the adapters that the update may replace. Gives that model's folder, and the other models'."""
    visit = board.visit
    if visit.runs_a_classifier:
        _finish_tuning(board)
    known = {each["sha256"]: each for each in (*visit.classifiers(), about)}
    others = {sha256: _Folder(visit, each) for sha256, each in known.items()}
    running = others[visit.about["sha256"]] if visit.runs_a_classifier else None
    own = others.pop(about["sha256"])
    if running:
        _save(board, running)
    if own is not running and own.state and own.state.changes_the_model:  # it had this model earlier
        board.facts["copies"].append(board.copy(own.state.live))
    return own, list(others.values())


def _files_for(board: StoppedBoard, own: _Folder, others: list[_Folder], request: Request) -> DeployedFiles:
    """A task's rows lie in one model's folder at a time. Other models' move here, or are set aside."""
    facts, adapter = board.facts, request.adapter
    arriving = [arrival for folder in others for arrival in folder.arrivals_at(own.about)]
    moving = sum(each.source.counts(each.source.now)[each.old] for each in arriving)
    facts["not_carried"] = sum(sum(folder.counts.values()) for folder in others) - moving
    given = own.given() + sum(each.source.given()[each.old] for each in arriving)
    if following := _going_back(board.visit.mac, own, request):
        then = following.state.tuned if following.state else 0
        facts["set_aside"] = min(max(given - then, 0), sum(own.counts.values()) + moving)
        given = then
    else:
        rows, facts["carried"] = own.learned.rows_with(arriving, own.about["room"]), moving
        if adapter:  # it holds until the next row
            following = _Next(deployed.State(adapter, adapter, given), rows)
        else:
            untuned = own.state and replace(own.state, tuned=deployed.UNTUNED)
            following = _Next(untuned if rows else own.state, rows, bool(rows))

    state = following.state
    start = state.start if state else None
    about, files = deployed.contents(request.model, start)
    live = state.live.sha256 if state and state.changes_the_model and state.tuned == given else None
    record = Deployment(about["sha256"], CLASSIFIER, about["name"], live, (board.visit.mac,))
    heap_bytes = deployed.heap_bytes(request.model, start)
    stored = store(request.model.stages, False, heap_bytes - board.visit.room)
    about, heap_bytes = about | stored.settings, heap_bytes - stored.freed
    return DeployedFiles(record, about, files, heap_bytes, {}, _changes(own.learned, following, arriving))


def _changes(own: Learned, following: _Next, arriving: Sequence[Arrival]) -> Changes:
    changes: dict[str, bytes | Made | None] = {}
    if following.is_new and (own.now or following.rows):
        adapter = {ADAPTER: following.state.file()} if following.state else {}
        changes |= own.change({**following.rows, **adapter})
    for source in dict.fromkeys(each.source for each in arriving):
        changes |= source.change({f"rows{each.old}": None for each in arriving if each.source is source})
    return changes


def _going_back(mac: str, own: _Folder, request: Request) -> _Next | None:
    """The time at which the board had the adapter that is asked for. None if it never had."""
    adapter, learned, state = request.adapter, own.learned, own.state
    if not adapter:
        return None
    sha256 = adapter.sha256
    with_no_rows = _Next(deployed.State(adapter, adapter, 0), learned.rows_of({}))
    if not request.path:
        return with_no_rows
    if state and state.live.sha256 == sha256 and state.tuned == own.given():
        return _Next(state, is_new=False)
    past = [(own.state_in(files), files) for files in learned.earlier()]
    if (at := _since(past, lambda each: each.live.sha256 == sha256)) is not None:
        then, files = past[at]
        assert then
        return _Next(replace(then, tuned=own.given(files)), learned.rows_of(files))
    # A board tunes on from the result of rounds at once, so it has had that only as its start.
    states = [(state, learned.now), *past]
    at = _since(states, lambda each: each.start.sha256 == sha256)
    if at is not None and at < len(states) - 1:
        files = states[at][1]
        return _Next(deployed.State(adapter, adapter, own.given(files)), learned.rows_of(files))
    # The board no longer knows which rows came after it, so none may stay.
    return with_no_rows if at is not None or was_on_board(request.path, mac) else None


def _since(
    states: Sequence[tuple[deployed.State | None, object]], holds: Callable[[deployed.State], bool]
) -> int | None:
    """Among states, the latest first: where the latest stretch of which that holds began."""
    places = [at for at, (state, _) in enumerate(states) if state and holds(state)]
    return next((at for at in places if at + 1 not in places), None)
