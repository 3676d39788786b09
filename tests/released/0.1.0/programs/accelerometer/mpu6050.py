"""An MPU-6050 on I2C, as on a GY-521 module."""

import math
import struct

from machine import I2C

_ADDRESS = 0x68  # with AD0 low
_CONFIG = 0x1A
_GYRO_CONFIG = 0x1B
_ACCEL_CONFIG = 0x1C
_ACCEL_XOUT_H = 0x3B
_PWR_MGMT_1 = 0x6B

_G = 1 / 4096  # for one count, within 8 g
_RADIANS_A_SECOND = math.pi / 180 / 32.8  # within 1000 degrees a second


class MPU6050:
    def __init__(self, bus: I2C) -> None:
        self._bus = bus
        bus.writeto_mem(_ADDRESS, _PWR_MGMT_1, b"\x01")  # awake, on the gyroscope's clock
        bus.writeto_mem(_ADDRESS, _CONFIG, b"\x05")  # a low pass of 10 Hz, for 25 samples a second
        bus.writeto_mem(_ADDRESS, _GYRO_CONFIG, b"\x10")
        bus.writeto_mem(_ADDRESS, _ACCEL_CONFIG, b"\x10")

    def read(self) -> "list[float]":
        """ax, ay and az in g, then wx, wy and wz in radians a second."""
        counts = struct.unpack(">7h", self._bus.readfrom_mem(_ADDRESS, _ACCEL_XOUT_H, 14))
        # The temperature lies between them.
        return [each * _G for each in counts[:3]] + [each * _RADIANS_A_SECOND for each in counts[4:]]
