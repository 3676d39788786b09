"""Looking at a board that does not answer because it runs its owner's program on a deployed model."""

import contextlib
from typing import Any, NamedTuple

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


class Gadget(NamedTuple):
    summary: dict[str, Any]
    finding: Finding | None


def examine(silence: Finding) -> Gadget | None:
    """Stops the program on that finding's port, and starts it again. None if the board has no model."""
    target = Target(port_named(silence.subject), "mpremote", unreported)
    try:
        visit = Visit(target)
        return _examine(visit, silence) if visit.record or visit.is_damaged else None
    except (UserError, RunError, OSError):
        return None
    finally:
        target.release()


def is_known(port: str) -> bool:
    """Whether this PC has deployed a model to it."""
    with contextlib.suppress(UserError):
        return port in known_ports(deployed=True)
    return False


def _examine(visit: Visit, silence: Finding) -> Gadget:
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
        finding = Finding(
            FAULT, "main-py-fails", port, "Its model is sound, but its main.py fails.", WATCH_IT
        )
    deployed = record and record.summary() | {"rows": rows}
    place = {"port": port, "mac": visit.mac, "name": given_name(visit.mac)}
    return Gadget(place | {"deployed": deployed}, finding)


def _files_of_a_lead(visit: Visit) -> list[str]:
    if "boards" not in visit.about:
        return []
    return [MODEL_FOLDER + visit.about["tokenizer"], *visit.stages_on(visit.about["boards"][0][1])]
