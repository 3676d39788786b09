"""The PC's serial ports, as its USB system describes them. Nothing here opens one."""

import os
import re
from dataclasses import dataclass

from serial.tools import list_ports

_ESPRESSIF = 0x303A  # a chip's own USB, whatever program it runs
_SERIAL_JTAG = 0x1001
_BOOTLOADERS = (0x0002, 0x0009)  # the ROMs of the S2 and the S3, on USB-OTG
_BRIDGES = {
    (0x10C4, 0xEA60),  # CP210x
    (0x0403, 0x6001),  # FT232R
    (0x0403, 0x6015),  # FT231X
    (0x1A86, 0x7522),  # CH340K
    (0x1A86, 0x7523),  # CH340
    (0x1A86, 0x55D3),  # CH343
    (0x1A86, 0x55D4),  # CH9102
}
_SHORTEST_SERIAL = 8  # every CP2102 says 0001, and the S2's bootloader says 0
_CLONED_SERIALS = ("A50285BI", "00000000")


@dataclass(frozen=True)
class Port:
    name: str
    usb_id: tuple[int, int] | None = None  # vendor and product
    serial: str | None = None  # only if no other device has it
    socket: str | None = None  # the path through the hubs
    description: str = ""

    @property
    def is_native(self) -> bool:
        return self.usb_id is not None and self.usb_id[0] == _ESPRESSIF

    @property
    def is_serial_jtag(self) -> bool:
        return self.usb_id == (_ESPRESSIF, _SERIAL_JTAG)

    @property
    def is_bootloader(self) -> bool:
        return self.is_native and self.usb_id is not None and self.usb_id[1] in _BOOTLOADERS

    @property
    def changes_in_bootloader(self) -> bool:
        """An S2's or S3's program makes the USB device, and the bootloader makes another."""
        return self.is_native and not self.is_serial_jtag


def _unique_serial(vendor: int, serial: str) -> str | None:
    if vendor == _ESPRESSIF:
        # The MAC. The bootloader puts colons in it, and MicroPython adds two bytes that it never set.
        mac = re.match("[0-9a-f]{12}", serial.replace(":", "").lower())
        return mac[0] if mac else None
    if len(serial) < _SHORTEST_SERIAL or serial.startswith(_CLONED_SERIALS):
        return None
    return f"{vendor:04x}:{serial}"


def usb_ports() -> list[Port]:
    return [
        Port(
            found.device,
            (found.vid, found.pid),
            _unique_serial(found.vid, found.serial_number or ""),
            found.location.partition(":")[0] if found.location else None,
            found.description,
        )
        for found in sorted(list_ports.comports())
        if found.vid is not None and found.pid is not None
    ]


def candidate_ports() -> list[str]:
    """Those with the USB ids of ESP32 boards. Printers and other devices use the same bridges."""
    return [port.name for port in usb_ports() if port.is_native or port.usb_id in _BRIDGES]


def port_named(name: str) -> Port:
    """All names of one port, such as the links in /dev/serial/by-id, give equal results."""
    if name.startswith("/"):
        name = os.path.realpath(name)
    listed = re.sub(r"^/dev/tty\.", "/dev/cu.", name).lower()  # macOS has both, and lists the second
    return next((port for port in usb_ports() if port.name.lower() == listed), Port(name))


def find_again(port: Port) -> Port | None:
    """Where the same board is after a reset, if it is back. Its old name may be another board's by now."""
    if port.usb_id is None:
        return port

    def is_same(other: Port) -> bool:
        if port.serial and other.serial:
            return port.serial == other.serial
        in_place = other.socket == port.socket if port.socket else other.name == port.name
        return in_place and (other.is_native or other.usb_id == port.usb_id)

    return min(filter(is_same, usb_ports()), key=lambda other: other.name != port.name, default=None)
