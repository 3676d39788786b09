"""On which device each board last answered, so that its port is found without opening any."""

from pathlib import Path
from typing import Self

from espflock.devices.known import stay_of
from espflock.devices.names import shown
from espflock.devices.ports import Port, port_named, usb_ports
from espflock.devices.private import private_dir, read_record, write_record
from espflock.errors import UserError

_VERSION = 1


class BoardsPort(str):
    """A port that was chosen for the board behind it."""

    mac: str

    @classmethod
    def of(cls, mac: str, port: str) -> Self:
        made = cls(port)
        made.mac = mac
        return made


def _path() -> Path:
    return private_dir() / "whereabouts.json"


def _load() -> tuple[dict[str, str], dict[str, str]]:
    """MACs by serial number; and, for devices without one, by the port's name and its stay."""
    record = read_record(_path(), _VERSION, {"serials": {}, "stays": {}}, "Delete it.")
    return record["serials"], record["stays"]


def _stay(port: Port) -> str | None:
    return (stay := stay_of(port)) and f"{port.name}\t{stay}"


def remember_port(mac: str, port: Port) -> None:
    serials, stays = _load()
    stays = {stay: other for stay, other in stays.items() if other != mac}
    if port.serial:
        serials[port.serial] = mac
    elif stay := _stay(port):
        stays[stay] = mac
    write_record(_path(), _VERSION, {"serials": serials, "stays": stays})


def remembered_port(mac: str) -> BoardsPort | None:
    serials, stays = _load()
    for port in usb_ports():
        # A chip's own USB has the MAC as its serial number.
        if port.serial and serials.get(port.serial, port.serial) in (mac, mac.replace(":", "")):
            return BoardsPort.of(mac, port.name)
    for stay, other in stays.items():
        name = stay.partition("\t")[0]
        if other == mac and _stay(port_named(name)) == stay:
            return BoardsPort.of(mac, name)
    return None


def check_board(port: str, mac: str) -> None:
    """Refuses a board that answers in the place of the one asked for, as after a USB adapter was moved."""
    if isinstance(port, BoardsPort) and port.mac != mac:
        remember_port(mac, port_named(port))
        raise UserError(
            f"Board {shown(port.mac)} was last on {port}, where board {shown(mac)} answers now. Nothing "
            "on that one was changed. Run this again to look on the other ports, or give the port."
        )
