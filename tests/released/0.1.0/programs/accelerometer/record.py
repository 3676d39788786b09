"""Prints half a minute of samples as CSV: `mpremote run record.py > recordings/wave/1.csv`."""

import time

from machine import I2C, Pin
from mpu6050 import MPU6050

PERIOD_MS = 40

sensor = MPU6050(I2C(0, scl=Pin(7), sda=Pin(6)))
time.sleep_ms(100)  # its first samples are zeros
print("ax,ay,az,wx,wy,wz")
started = time.ticks_ms()
for number in range(750):
    time.sleep_ms(max(number * PERIOD_MS - time.ticks_diff(time.ticks_ms(), started), 0))
    print(*sensor.read(), sep=",")
