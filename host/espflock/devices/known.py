"""The devices that the user has named or confirmed to `flash`. Commands without --port use only these.

A device with a serial number of its own is known wherever it is plugged in. A CH340 or CP2102 has none, and
the one in a board looks like the one in a 3D printer. So it is known only until it is unplugged.

Deployed boards are on a list of their own: opening a port may reset a board, so none is opened unasked.

The PC also remembers on which device each board last answered, to find its port without opening any.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from espflock.devices.names import shown
from espflock.devices.ports import Port, port_named, usb_ports
from espflock.devices.private import private_dir, read_record, write_record
from espflock.errors import UserError

_VERSION = 1
_WHEREABOUTS = "whereabouts.json"


def _path(deployed: bool) -> Path:
    return private_dir() / ("deployed.json" if deployed else "devices.json")


def _load(deployed: bool) -> tuple[set[str], dict[str, str]]:
    cure = "Delete it, and run `espflock flash` again."
    if deployed:
        cure = "Delete it. The boards keep their models, and --port still reaches them."
    record = read_record(_path(deployed), _VERSION, {"serials": [], "plugged": {}}, cure)
    return set(record["serials"]), record["plugged"]


def _arrival(name: str) -> object:
    """Changes when the port goes and comes back, also through a restart of the PC."""
    if sys.platform == "win32":
        import winreg

        # Windows rewrites this key whenever any serial port comes or goes.
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DEVICEMAP\SERIALCOMM") as key:
            return winreg.QueryInfoKey(key)[2]
    elif sys.platform == "darwin":  # where each write changes a device's times
        boot = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], capture_output=True).stdout
        return os.stat(name).st_ino, boot
    else:
        return os.stat(name).st_ctime_ns


def _stay_of(port: Port) -> str | None:
    """Names one stay of one device on this port."""
    try:
        return None if "://" in port.name else f"{port.usb_id} {port.socket} {_arrival(port.name)}"
    except OSError:
        return None


def known_ports(deployed: bool = False) -> list[str]:
    serials, plugged = _load(deployed)
    by_serial = {port.name for port in usb_ports() if port.serial in serials}
    return sorted(by_serial | {name for name, stay in plugged.items() if stay == _stay_of(port_named(name))})


def update_known(add: Iterable[Port] = (), remove: Iterable[Port] = (), deployed: bool = False) -> None:
    """A device is on one list at most."""
    add, remove = list(add), list(remove)
    if _path(not deployed).exists():
        _update(not deployed, (), add + remove)
    _update(deployed, add, remove)


def _update(deployed: bool, add: Iterable[Port], remove: Iterable[Port]) -> None:
    serials, plugged = _load(deployed)
    for port in remove:
        serials.discard(port.serial)
        plugged.pop(port.name, None)
    for port in add:
        if port.serial:
            serials.add(port.serial)
        elif stay := _stay_of(port):
            plugged[port.name] = stay
    write_record(_path(deployed), _VERSION, {"serials": sorted(serials), "plugged": plugged})


class BoardsPort(str):
    """A port that was chosen for the board behind it."""

    mac: str

    @classmethod
    def of(cls, mac: str, port: str) -> Self:
        made = cls(port)
        made.mac = mac
        return made


def _whereabouts() -> tuple[dict[str, str], dict[str, str]]:
    """MACs by serial number; and, for devices without one, by the port's name and its stay."""
    record = read_record(private_dir() / _WHEREABOUTS, _VERSION, {"serials": {}, "stays": {}}, "Delete it.")
    return record["serials"], record["stays"]


def _named_stay(port: Port) -> str | None:
    return (stay := _stay_of(port)) and f"{port.name}\t{stay}"


def remember_port(mac: str, port: Port) -> None:
    serials, stays = _whereabouts()
    stays = {stay: other for stay, other in stays.items() if other != mac}
    if port.serial:
        serials[port.serial] = mac
    elif stay := _named_stay(port):
        stays[stay] = mac
    write_record(private_dir() / _WHEREABOUTS, _VERSION, {"serials": serials, "stays": stays})


def remembered_port(mac: str) -> BoardsPort | None:
    serials, stays = _whereabouts()
    for port in usb_ports():
        # A chip's own USB has the MAC as its serial number.
        if port.serial and serials.get(port.serial, port.serial) in (mac, mac.replace(":", "")):
            return BoardsPort.of(mac, port.name)
    for stay, other in stays.items():
        name = stay.partition("\t")[0]
        if other == mac and _named_stay(port_named(name)) == stay:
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
