"""Why the PC cannot use a serial port."""

import contextlib
import errno
import os
import sys
from pathlib import Path

from espflock.cluster.findings import FAULT, Finding
from espflock.devices.console import close_port, open_port
from espflock.errors import UserError

_CLOSE_IT = "Close the other program: Thonny, a serial monitor, mpremote or another espflock."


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


def try_opening(port: str) -> Finding | None:
    try:
        close_port(open_port(port))
    except UserError as error:
        cause = error.__cause__ or error
        code = getattr(cause, "errno", None)
        # On Windows, a port that is in use gives "access denied", and pyserial keeps only the text.
        if code in (errno.EBUSY, errno.EAGAIN) or "PermissionError" in str(cause):
            return Finding(FAULT, "port-held", port, "The port is held by another program.", _CLOSE_IT)
        if code == errno.EACCES:
            return _forbidden(port)
        cure = "Check the name. Plug the board in again, with a cable that carries data."
        return Finding(
            FAULT,
            "port-closed",
            port,
            f"The port does not open: {getattr(cause, 'strerror', None) or cause}.",
            cure,
        )
    return None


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
