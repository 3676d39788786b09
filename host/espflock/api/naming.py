"""Boards' names."""

from typing import Any

from espflock.cluster.connection import connect
from espflock.cluster.locating import board_meant
from espflock.cluster.where import Where
from espflock.devices import names as record
from espflock.devices.whereabouts import remember_port, remembered_port
from espflock.errors import UserError
from espflock.progress import Observer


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
            record.check_name(name)
        mac = board_meant(board) or _mac_on(board, observer or Observer())
        if remove and mac not in record.names():
            raise UserError(f"Board {mac} has no name to remove. `espflock name` lists the names.")
        record.rename(mac, name)
    listed = sorted(record.names().items(), key=lambda pair: pair[1].casefold())
    return {"boards": [{"name": each, "mac": mac, "port": remembered_port(mac)} for mac, each in listed]}


def _mac_on(port: str, observer: Observer) -> str:
    try:
        with connect(Where(ports=[port]), observer, reserves=False) as (cluster, _):
            [(console, gateway)] = cluster.gateways.items()
    except UserError as error:
        raise UserError(
            f"{error}\nOr give the board's MAC, which `flash`, `deploy` and `pull` show."
        ) from None
    assert gateway.mac
    remember_port(mac := gateway.mac.hex(":"), console.device)
    return mac
