"""Why no board answers on a port: it is not set up, it cannot be opened, or its board is deployed."""

import contextlib
import dataclasses
import errno
import os
import sys
from pathlib import Path
from typing import Any

from espflock.cluster.findings import FAULT, WARNING, WATCH_IT, Finding
from espflock.devices.flashing.deployment import Visit
from espflock.devices.flashing.ownership import MODEL_FOLDER
from espflock.devices.flashing.target import Target
from espflock.devices.known import known_ports
from espflock.devices.names import given_name
from espflock.devices.ports import candidate_ports, port_named
from espflock.errors import RunError, UserError

_CLOSE_IT = "Close the other program: Thonny, a serial monitor, mpremote or another espflock."

GADGET_CODES = (
    "silent",
    "start-fails",
    "start-memory",
)  # the findings that a deployed board's own program may cause


def survey() -> tuple[list[str], list[Finding]]:
    """The ports of boards that are set up, and a finding for each of the others. It opens none."""
    found = []
    try:
        ports, deployed = known_ports(), known_ports(deployed=True)
    except UserError as error:
        ports, deployed = [], []
        problem = "The list of boards that are set up cannot be read."
        found.append(Finding(FAULT, "port-list", "PC", problem, str(error)))
    strangers = [port for port in candidate_ports() if port not in ports + deployed]
    for port in deployed:
        cure = f"`espflock doctor --port {port}` checks its model, and may restart it."
        found.append(Finding(WARNING, "deployed", port, "It runs a deployed model. It was not opened.", cure))
    for port in strangers:
        problem = "This may be an ESP32 that `flash` has not set up. It was not opened."
        cure = f"If it is one, run `espflock flash`, or check it with `espflock doctor --port {port}`."
        found.append(Finding(WARNING if ports else FAULT, "not-set-up", port, problem, cure))
        if finding := inspect(port):
            found.append(dataclasses.replace(finding, level=WARNING))
    if not ports and not strangers and not deployed:
        cure = (
            "Plug one in, with a cable that carries data. Windows and macOS may need the driver for its "
            "CP210x or CH340 chip. With no board, try `espflock doctor --sim 2xesp32-s3`."
        )
        found.append(Finding(FAULT, "no-board", "PC", "No ESP32 board is on USB.", cure))
    return ports, found


def inspect(port: str) -> Finding | None:
    """What shows without opening the port, which resets some boards."""
    if not (port.startswith("/") and os.path.exists(port)):
        return None
    if not os.access(port, os.R_OK | os.W_OK):
        return _forbidden(port)
    if holders := _holders(port):
        cure = _CLOSE_IT
        if any("ModemManager" in holder for holder in holders):
            cure = "Wait half a minute, or run `sudo systemctl disable --now ModemManager`."
        return Finding(FAULT, "port-held", port, f"The port is held by {', '.join(holders)}.", cure)
    return None


def of_refusal(port: str, error: UserError) -> Finding:
    """Why the port did not open."""
    cause = error.__cause__ or error
    code = getattr(cause, "errno", None)
    # On Windows, a port that is in use gives "access denied", and pyserial keeps only the text.
    if code in (errno.EBUSY, errno.EAGAIN) or "PermissionError" in str(cause):
        return Finding(FAULT, "port-held", port, "The port is held by another program.", _CLOSE_IT)
    if code == errno.EACCES:
        return _forbidden(port)
    cure = "Check the name. Plug the board in again, with a cable that carries data."
    problem = f"The port does not open: {getattr(cause, 'strerror', None) or cause}."
    return Finding(FAULT, "port-closed", port, problem, cure)


def _forbidden(port: str) -> Finding:
    cure = "Ask an administrator for the right to read and write it."
    if sys.platform == "linux":
        with contextlib.suppress(KeyError, OSError):
            if (group := Path(port).group()) != "root":
                cure = f"Run `sudo usermod -aG {group} $USER`, then log out and in again."
    return Finding(FAULT, "port-forbidden", port, "You may not read and write this port.", cure)


def _holders(port: str) -> list[str]:
    """Most programs take no lock, and steal bytes without an error. Only Linux lists who has a file open."""
    device = os.path.realpath(port)
    holders = []
    for process in Path("/proc").glob("[0-9]*") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # another user's, or ended
            if any(_leads_to(link, device) for link in (process / "fd").iterdir()):
                holders.append(
                    f"{(process / 'comm').read_text(errors='replace').strip()} (process {process.name})"
                )
    return holders


def _leads_to(link: Path, device: str) -> bool:
    try:
        return os.readlink(link) == device
    except OSError:
        return False


def examine_gadget(silence: Finding) -> tuple[dict[str, Any] | None, Finding | None]:
    """For a board that may run its owner's program on a deployed model. Stops that, and starts it again.

    Gives the board's summary if it has a model, and the finding that then holds, if any.
    """
    target = Target(port_named(silence.subject))
    try:
        with contextlib.suppress(UserError, RunError, OSError):
            if (visit := Visit(target)).record or visit.is_damaged:
                return _judge_model(visit, silence)
    finally:
        target.release()
    with contextlib.suppress(UserError):
        if silence.subject in known_ports(deployed=True):
            return None, dataclasses.replace(silence, cure=f"Press RESET, and run this again. {WATCH_IT}")
    return None, silence


def _judge_model(visit: Visit, silence: Finding) -> tuple[dict[str, Any], Finding | None]:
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
