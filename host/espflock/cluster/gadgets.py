"""Looking at a board that does not answer because it runs its owner's program on a deployed model."""

import contextlib
import dataclasses
from typing import Any

from espflock.cluster.findings import FAULT, WATCH_IT, Finding
from espflock.devices.flashing.deployment import Visit
from espflock.devices.flashing.ownership import MODEL_FOLDER
from espflock.devices.flashing.reporting import unreported
from espflock.devices.flashing.target import Target
from espflock.devices.known import known_ports
from espflock.devices.names import given_name
from espflock.devices.ports import port_named
from espflock.errors import RunError, UserError

SILENT = ("silent", "start-fails", "start-memory")  # the findings that such a board may cause


def examine(silence: Finding) -> tuple[dict[str, Any] | None, Finding | None]:
    """Stops the program on that finding's port, and starts it again.

    Gives the board's summary if it has a model, and the finding that then holds, if any.
    """
    target = Target(port_named(silence.subject), "mpremote", unreported)
    try:
        with contextlib.suppress(UserError, RunError, OSError):
            if (visit := Visit(target)).record or visit.is_damaged:
                return _examine(visit, silence)
    finally:
        target.release()
    with contextlib.suppress(UserError):
        if silence.subject in known_ports(deployed=True):
            return None, dataclasses.replace(silence, cure=f"Press RESET, and run this again. {WATCH_IT}")
    return None, silence


def _examine(visit: Visit, silence: Finding) -> tuple[dict[str, Any], Finding | None]:
    record, port, rows = visit.record, silence.subject, None
    if visit.runs_a_classifier:
        loaded = visit.exercise()
        rows = None if isinstance(loaded, str) else [loaded[label] for label in visit.about["labels"]]
        is_whole = rows is not None or "before Wi-Fi" in loaded
    else:
        is_whole = bool(record) and all(map(visit.holds, _files_of_a_lead(visit)))
    finding = None
    if not is_whole:  # what the board raised may quote its owner's code
        cure = "Run `espflock deploy MODEL` again. What the board has learned stays."
        finding = Finding(FAULT, "model-damaged", port, "Its deployed model does not load.", cure)
    elif not visit.has_own_main:
        finding = Finding(FAULT, silence.code, port, silence.problem, f"Press RESET. {WATCH_IT}")
    elif silence.code != "silent":
        problem = "Its model is sound, but its main.py fails."
        finding = Finding(FAULT, "main-py-fails", port, problem, WATCH_IT)
    deployed = record and record.summary() | {"rows": rows}
    place = {"port": port, "mac": visit.mac, "name": given_name(visit.mac)}
    return place | {"deployed": deployed}, finding


def _files_of_a_lead(visit: Visit) -> list[str]:
    if "boards" not in visit.about:
        return []
    return [MODEL_FOLDER + visit.about["tokenizer"], *visit.stages_on(visit.about["boards"][0][1])]
