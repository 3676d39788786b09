"""What a board gets of a classifier, and what becomes of the rows and the adapter that it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espflock.devices.deployment import CLASSIFIER, Deployment
from espflock.devices.flashing.deployment import Parcel, Visit, folder_of
from espflock.devices.flashing.learned import ADAPTER, FRACTION_BITS, Changes, Learned
from espflock.devices.names import shown
from espflock.models.adapter import Adapter
from espflock.models.classifier import conversion, deployed
from espflock.models.classifier.quantised import QuantisedClassifier
from espflock.modes.deployed.visits import Stop, Visits


@dataclass(frozen=True)
class Wish:
    """Without an `adapter`, a board keeps its own."""

    model: QuantisedClassifier
    adapter: Adapter | None = None
    path: Path | None = None  # of the adapter; None if it is the bare model's


def pull(visits: Visits, stop: Stop) -> None:
    """Lets the board finish tuning, and saves its adapter."""
    rows = stop.visit.exercise()
    if isinstance(rows, str):
        name = shown(stop.visit.mac)
        visits.note(f"Board {name} could not finish tuning, so its latest rows may not count: {rows}")
    else:
        stop.summary["rows"] = rows
    about = stop.visit.about
    learned = _learned(stop.visit, about)
    state = _state(about, learned, learned.now)
    if state and state.changes_the_model:
        visits.save(stop, state.live, about["name"])
    elif ADAPTER in learned.now and not state:
        visits.note(
            f"The adapter on board {shown(stop.visit.mac)} is damaged. It tunes another from its rows."
        )


def parcel_for(visits: Visits, stop: Stop, wish: Wish) -> Parcel:
    """Saves what the board has learned. Changes nothing."""
    visit, summary = stop.visit, stop.summary
    had = visit.about if visit.about.get("kind") == CLASSIFIER else {}
    if had:
        pull(visits, stop)
    about = deployed.contents(wish.model, None)[0]
    learned = _learned(visit, about)
    state = _state(about, learned, learned.now)
    is_new = had.get("sha256") != about["sha256"]
    if is_new and state and state.changes_the_model:  # it had this model earlier
        summary["copies"].append(str(visits.copy(visit.mac, state.live)))

    changes: Changes = {}
    if wish.adapter and (back := _going_back(visit, about, learned, state, wish)):
        state, changes, summary["set_aside"] = back
        summary["not_carried"] = is_new * sum((summary["rows"] or {}).values())
    else:
        given = sum(learned.given().values())
        if had and is_new:
            changes, moved = _carried(stop, had, about, learned)
            given += moved
        if wish.adapter:
            state = deployed.State(wish.adapter, wish.adapter, given)  # it holds until the next row
        if state and changes:
            tuned = given if wish.adapter else deployed.UNTUNED
            changes = {**changes, learned.folder + ADAPTER: state.with_tuned(tuned).file()}
        elif state and wish.adapter and learned.now:
            changes = learned.change({ADAPTER: state.file()})

    start = state.start if state else None
    about, files = deployed.contents(wish.model, start)
    live = state.live.sha256 if state and state.changes_the_model else None
    record = Deployment(about["sha256"], CLASSIFIER, about["name"], live, (visit.mac,))
    return Parcel(record, about, files, deployed.heap_bytes(wish.model, start), {}, changes)


def _learned(visit: Visit, about: Mapping[str, Any]) -> Learned:
    return visit.learned_in(folder_of(about["sha256"]), about["sizes"][0])


def _state(about: Mapping[str, Any], learned: Learned, files: Mapping[str, str]) -> deployed.State | None:
    try:
        return deployed.State.read(about, learned.adapter(files) or b"")
    except ValueError:
        return None


def _going_back(
    visit: Visit, about: Mapping[str, Any], learned: Learned, state: deployed.State | None, wish: Wish
) -> tuple[deployed.State, Changes, int] | None:
    """If the board has had that adapter: the state to return to, and how many rows came after it."""
    assert wish.adapter
    sha256, now = wish.adapter.sha256, learned.counts(learned.now)
    if wish.path and state and state.live.sha256 == sha256:
        return state, {}, 0
    found = None
    for files in learned.earlier() if wish.path else ():
        if (earlier := _state(about, learned, files)) and earlier.live.sha256 == sha256:
            found = earlier, files  # an older one comes before rows that were not yet tuned on
        elif found:
            break
    if found:
        then, given = learned.given(found[1]), learned.given()
        later = sum(min(max(given[label] - then.get(label, 0), 0), count) for label, count in now.items())
        return found[0], learned.change_to(found[1]), later
    was_here = not wish.path or visit.mac.replace(":", "-") in wish.path.name
    if learned.now and (was_here or (state and state.start.sha256 == sha256)):
        # The board no longer knows which rows came after it, so none may stay.
        state = deployed.State(wish.adapter, wish.adapter, 0)
        return state, learned.change(dict.fromkeys(learned.now) | {ADAPTER: state.file()}), sum(now.values())
    return None if wish.path else (deployed.State(wish.adapter, wish.adapter, 0), {}, 0)


def _carried(
    stop: Stop, had: Mapping[str, Any], about: Mapping[str, Any], learned: Learned
) -> tuple[Changes, int]:
    """Moves the earlier model's rows that this one can use. Also gives how many the board was ever given."""
    earlier = _learned(stop.visit, had)
    counts, terms = earlier.counts(earlier.now), conversion.terms(had, about, FRACTION_BITS)
    labels = {
        old: about["labels"].index(had["labels"][old])
        for old in counts
        if terms and had["labels"][old] in about["labels"]
    }
    stop.summary["carried"] = sum(counts[old] for old in labels)
    stop.summary["not_carried"] = sum(counts.values()) - stop.summary["carried"]
    if not (terms and labels):
        return {}, 0
    given = earlier.given()
    changes = dict(learned.move_from(earlier, labels, terms, about["room"]))
    if state := _state(had, earlier, earlier.now):  # should that model return, it tunes on what it then has
        changes[earlier.folder + ADAPTER] = state.with_tuned(deployed.UNTUNED).file()
    return changes, sum(given[old] for old in labels)
