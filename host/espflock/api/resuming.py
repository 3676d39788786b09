"""What lets a run of any mode go on later."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from espflock.api.boards import Where
from espflock.api.session import FilePath
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.units import command_text


def located(**files: FilePath | None) -> dict[str, Any]:
    """Those given, so that a run resumes from any folder. A model may be a name."""
    return {
        key: os.path.abspath(path) if os.path.exists(path) else str(path)
        for key, path in files.items()
        if path is not None
    }


def same_boards(settings: dict[str, Any], where: Where | None) -> Where:
    """Those of the earlier run, unless `where` names others. Its faults are not carried over."""
    where = where or Where()
    if where.sim is not None or where.ports or where.reference:
        return where
    kept = {name: getattr(where, name) for name in ("faults", "retries", "wait", "samples")}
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
