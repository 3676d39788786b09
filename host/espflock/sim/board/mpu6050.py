"""An MPU-6050's registers. The pool plays a recording into the page, already as counts."""

from micropython import const

from . import page

ADDRESS = const(0x68)
_GYRO_CONFIG = const(0x1B)
_ACCEL_CONFIG = const(0x1C)
_INT_STATUS = const(0x3A)
_ACCEL_XOUT_H = const(0x3B)
_TEMP_OUT_H = const(0x41)
_GYRO_XOUT_H = const(0x43)
_PWR_MGMT_1 = const(0x6B)
_WHO_AM_I = const(0x75)
_DEVICE_RESET = const(0x80)
_SLEEP = const(0x40)

_registers, _defaults = page.array("sensor_registers"), page.array("sensor_defaults")
_motion = page.array("motion")


def is_connected() -> bool:
    return bool(page.numbers.motion_at >= 0)


def _next_register() -> int:
    register: int = page.numbers.sensor_pointer & 127
    page.numbers.sensor_pointer = register + 1
    return register


def select(register: int) -> None:
    page.numbers.sensor_pointer = register


def write(byte: int) -> None:
    register = _next_register()
    if register == _PWR_MGMT_1 and byte & _DEVICE_RESET:
        _registers[:] = _defaults
    elif not (_INT_STATUS <= register < _GYRO_XOUT_H + 6 or register == _WHO_AM_I):
        _registers[register] = byte


def _measure() -> None:
    sample = page.numbers.motion_at
    acceleration = sample + 12 * (_registers[_ACCEL_CONFIG] >> 3 & 3)
    rotation = sample + 12 * (_registers[_GYRO_CONFIG] >> 3 & 3) + 6
    for i in range(6):
        _registers[_ACCEL_XOUT_H + i] = _motion[acceleration + i]
        _registers[_GYRO_XOUT_H + i] = _motion[rotation + i]
    _registers[_TEMP_OUT_H], _registers[_TEMP_OUT_H + 1] = 0xF0, 0xB0  # 25 degrees Celsius
    _registers[_INT_STATUS] = 1  # data is ready


def readinto(buffer: bytearray) -> None:
    """One burst gives one sample."""
    if not _registers[_PWR_MGMT_1] & _SLEEP:
        _measure()
    for i in range(len(buffer)):
        buffer[i] = _registers[_next_register()]
