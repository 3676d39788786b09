"""machine.I2C and machine.SoftI2C, after extmod/machine_i2c.c. The sensor answers on any pins."""

from errno import ENODEV

import uctypes

from . import mpu6050, pins
from .outside import settings

if False:
    from typing import Any

_CONTROLLERS = 1 if settings["chip"] == "ESP32-C3" else 2


def _address(address: int) -> None:
    if address != mpu6050.ADDRESS or not mpu6050.is_connected():
        raise OSError(ENODEV)


def _bytes_of(buffer: "Any") -> "Any":
    """An array of wider numbers is filled byte by byte too."""
    if isinstance(buffer, bytearray):
        return buffer
    return uctypes.bytearray_at(uctypes.addressof(buffer), len(bytes(memoryview(buffer))))


class _Bus:
    def deinit(self) -> None:
        pass

    def scan(self) -> "list[int]":
        return [mpu6050.ADDRESS] if mpu6050.is_connected() else []

    def readfrom_into(self, addr: int, buffer: bytearray, stop: bool = True) -> None:
        _address(addr)
        mpu6050.readinto(_bytes_of(buffer))

    def readfrom(self, addr: int, length: int, stop: bool = True) -> bytes:
        buffer = bytearray(length)
        self.readfrom_into(addr, buffer)
        return bytes(buffer)

    def writeto(self, addr: int, buffer: bytes, stop: bool = True) -> int:
        _address(addr)
        data = _bytes_of(buffer)
        for i in range(len(data)):
            (mpu6050.write if i else mpu6050.select)(data[i])
        return len(data)

    def writevto(self, addr: int, buffers: "list[bytes]", stop: bool = True) -> int:
        return self.writeto(addr, b"".join(bytes(memoryview(buffer)) for buffer in buffers))

    def _select(self, addr: int, memaddr: int, addrsize: int) -> None:
        if addrsize & 7 or addrsize > 32:
            raise ValueError("invalid addrsize")
        _address(addr)
        for shift in range(addrsize - 8, -8, -8):
            (mpu6050.select if shift == addrsize - 8 else mpu6050.write)(memaddr >> shift & 255)

    def readfrom_mem_into(self, addr: int, memaddr: int, buffer: bytearray, *, addrsize: int = 8) -> None:
        self._select(addr, memaddr, addrsize)
        self.readfrom_into(addr, buffer)

    def readfrom_mem(self, addr: int, memaddr: int, length: int, *, addrsize: int = 8) -> bytes:
        self._select(addr, memaddr, addrsize)
        return self.readfrom(addr, length)

    def writeto_mem(self, addr: int, memaddr: int, buffer: bytes, *, addrsize: int = 8) -> None:
        self._select(addr, memaddr, addrsize)
        for byte in _bytes_of(buffer):
            mpu6050.write(byte)


class I2C(_Bus):
    def __init__(
        self, id: int = 0, *, scl: "Any" = None, sda: "Any" = None, freq: int = 0, timeout: int = 0
    ) -> None:
        if not -1 <= id < _CONTROLLERS:  # -1 is the old way to a SoftI2C
            raise ValueError(f"I2C({id}) doesn't exist")
        for pin in (scl, sda):
            if pin is not None:
                pins.find(pin)


class SoftI2C(_Bus):
    def __init__(self, scl: "Any", sda: "Any", *, freq: int = 0, timeout: int = 0) -> None:
        for pin in (scl, sda):
            pins.find(pin).init(pins.Pin.OPEN_DRAIN, value=1)

    init = __init__
