"""An MPU-6050's registers. The pool plays a recording into the board's registers, already as counts."""

from micropython import const

from .outside import register_array, registers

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

_sensor, _defaults = register_array("sensor_registers"), register_array("sensor_defaults")
_motion = register_array("motion")


def is_connected() -> bool:
    return bool(registers.motion_at >= 0)


def _next_register() -> int:
    register: int = registers.sensor_pointer & 127
    registers.sensor_pointer = register + 1
    return register


def select(register: int) -> None:
    registers.sensor_pointer = register


def write(byte: int) -> None:
    register = _next_register()
    if register == _PWR_MGMT_1 and byte & _DEVICE_RESET:
        _sensor[:] = _defaults
    elif not (_INT_STATUS <= register < _GYRO_XOUT_H + 6 or register == _WHO_AM_I):
        _sensor[register] = byte


def _measure() -> None:
    sample = registers.motion_at
    acceleration = sample + 12 * (_sensor[_ACCEL_CONFIG] >> 3 & 3)
    rotation = sample + 12 * (_sensor[_GYRO_CONFIG] >> 3 & 3) + 6
    for i in range(6):
        _sensor[_ACCEL_XOUT_H + i] = _motion[acceleration + i]
        _sensor[_GYRO_XOUT_H + i] = _motion[rotation + i]
    _sensor[_TEMP_OUT_H], _sensor[_TEMP_OUT_H + 1] = 0xF0, 0xB0  # 25 degrees Celsius
    _sensor[_INT_STATUS] = 1  # data is ready


def readinto(buffer: bytearray) -> None:
    """One burst gives one sample."""
    if not _sensor[_PWR_MGMT_1] & _SLEEP:
        _measure()
    for i in range(len(buffer)):
        buffer[i] = _sensor[_next_register()]
