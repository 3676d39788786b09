"""Finding boards, naming them and checking them."""

from pathlib import Path
from typing import Any

from espflock.cluster import doctor_file
from espflock.cluster.connection import connect, mac_on, source_of
from espflock.cluster.doctor import Doctor
from espflock.cluster.locating import board_meant
from espflock.cluster.where import Where
from espflock.devices import names
from espflock.devices.known import remembered_port
from espflock.errors import UserError, check_range
from espflock.progress import Observer
from espflock.training.doctor_checks import run_checks

_POWERS_DBM = (2, 20)  # what the chips take


def discover(where: Where, observer: Observer | None = None) -> dict[str, Any]:
    with connect(where, observer or Observer(), reserves=False) as (_, boards):
        return {"boards": [board.summary() for board in boards], "source": source_of(boards, where.paced)}


def name(
    board: str | None = None,
    name: str | None = None,
    *,
    remove: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Gives or removes the name of `board`: a port, a MAC or its present name. Lists the names."""
    if (board is not None) + (name is not None) + remove not in (0, 2) or (board is None and remove):
        raise UserError(
            "Give a board and its new name, or a board and --remove, or nothing to list the names."
        )
    if board is not None:
        if name is not None:
            names.check_name(name)
        mac = board_meant(board) or mac_on(board, observer or Observer())
        if remove and mac not in names.names():
            raise UserError(f"Board {mac} has no name to remove. `espflock name` lists the names.")
        names.rename(mac, name)
    listed = sorted(names.names().items(), key=lambda pair: pair[1].casefold())
    return {"boards": [{"name": each, "mac": mac, "port": remembered_port(mac)} for mac, each in listed]}


def doctor(
    where: Where | None = None,
    *,
    power: float | None = None,
    full: bool = False,
    output: str | Path | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`power` first sets the highest transmit power of every board, in dBm.

    `full` adds the acceptance suite, and writes a new file to attach to a report: `output`, if given.
    """
    examine = Doctor(where or Where(), observer or Observer()).examine
    if power is not None:
        check_range("--power", power, *_POWERS_DBM)
    if not full:
        if output is not None:
            raise UserError("--output names the file of --full. Add --full, or use --json.")
        return examine(power)
    if power is not None:
        raise UserError("--full leaves the boards as they are. Run `espflock doctor --power` first.")
    with doctor_file.reserved(output) as write:
        report = examine(suite=run_checks)
        return report | {"file": write(report)}
