"""What lets a run of any mode go on later."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from espflock.files import FilePath
from espflock.progress import Observer
from espflock.runs import shapes
from espflock.runs.record import Run
from espflock.units import command_text

_ADDED_LATER = ("learned_rows",)  # which older runs lack


def changed(what: str, val_repeats: bool = False) -> UserError:
    """For an input that is not the run's. `val_repeats` says that --val has training data too."""
    older = (
        "\nIf nothing has changed, that run trained on the data of its --val, which espflock no longer does. "
        "Give a new run its latest checkpoint as --adapter."
    )
    return UserError(
        f"The {what} has changed since that run began. Put it back, or train anew.{older * val_repeats}"
    )


def located(**files: FilePath | None) -> dict[str, Any]:
    """Those given, so that a run resumes from any folder. A model may be a name."""
    return {
        key: os.path.abspath(path) if os.path.exists(path) else str(path)
        for key, path in files.items()
        if path is not None
    }


def fields_of(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}


def stored_settings(run: Run, *kinds: type, **moved: Any) -> dict[str, Any]:
    """They must suit the dataclasses `kinds`. `moved` gives the new place of a file, or of `more_data`."""
    stored = run.record["settings"]
    wrong = shapes.misfits(run.record, shapes.Progress)
    wrong += shapes.misfits(run.record, shapes.ProgressInRounds) if run.in_rounds else []
    wrong += [key for kind in kinds for key in shapes.misfits(stored, kind)]
    # A default in the place of a lost setting would give another adapter.
    wrong += sorted(
        {each.name for kind in kinds for each in dataclasses.fields(kind)} - {*stored, *_ADDED_LATER}
    )
    where = stored.get("where")
    if not (shapes.conforms(where, Where) and where.keys() <= vars(Where()).keys()):
        wrong.append("where")
    if wrong:
        raise run.damage(f"at `{wrong[0]}`")
    if rule := moved.get("aggregate"):
        if not (own := stored.get("aggregate")):
            raise UserError("That run has no rule of its own. Leave --aggregate out.")
        if str(rule).rpartition(":")[2] != (name := own.rpartition(":")[2]):
            raise UserError(f"That run's rule is `{name}`, and it keeps it. Give --aggregate FILE:{name}.")
    texts = [located(data=each)["data"] for each in moved.pop("more_data", ())]
    if texts and len(texts) != (count := len(stored.get("more_data", ()))):
        raise UserError(f"That run has {count + 1} file(s) of data. Give as many, in the same order.")
    return dict(stored) | located(**moved) | ({"more_data": texts} if texts else {})


def same_boards(settings: dict[str, Any], where: Where | None) -> Where:
    """Those of the earlier run, unless `where` names others. Its faults are not carried over."""
    where = where or Where()
    if where.sim is not None or where.ports or where.reference:
        return where
    kept = {name: getattr(where, name) for name in ("faults", "retries", "wait", "samples")}
    kept |= {"only": where.only} if where.only else {}
    return Where(**settings["where"] | kept | ({} if where.split is None else {"split": where.split}))


@contextlib.contextmanager
def resumable(run: Run, observer: Observer) -> Iterator[None]:
    advice = f"To go on from the last checkpoint: {command_text('train', '--resume', str(run.folder))}"
    try:
        yield
    except KeyboardInterrupt:
        observer.note(advice)
        raise
    except (RunError, UserError, OSError) as error:
        raise RunError(f"{error}\n{advice}") from error
