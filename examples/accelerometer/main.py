"""Names the movement of an MPU-6050. The BOOT button starts a lesson, which asks for each movement in turn.

docs/guides/sensors.md gives the steps. The pins are those of an ESP32-C3.
"""

import time

from machine import I2C, Pin
from mpu6050 import MPU6050

from flock.sensor import Model  # flock.rounds has one that also takes part in rounds

PERIOD_MS = 40  # as in the recordings that the model was made from
SAMPLES_TO_GET_READY = 75
ROWS_A_LESSON = 10

model = Model()
sensor = MPU6050(I2C(0, scl=Pin(7), sda=Pin(6)))
button = Pin(9, Pin.IN, Pin.PULL_UP)
due = time.ticks_ms()


def next_sample() -> "list[float]":
    """The model tunes itself in the time that is left until then."""
    global due
    due = time.ticks_add(due, PERIOD_MS)
    while model.poll() and time.ticks_diff(due, time.ticks_ms()) > PERIOD_MS // 2:
        pass
    left = time.ticks_diff(due, time.ticks_ms())
    if left > 0:
        time.sleep_ms(left)
    else:
        due = time.ticks_ms()  # after a write to flash
    return sensor.read()


def lesson() -> None:
    for label in model.labels:
        print("Show me", label)
        for _ in range(SAMPLES_TO_GET_READY):
            next_sample()
        rows = 0
        while rows < ROWS_A_LESSON:
            rows += model.learn(next_sample(), label)
    model.save()
    print("Learned", model.rows())


while True:
    if not button.value():
        lesson()
    label, confidence = model.predict(next_sample())
    if label is not None:
        print(label, round(confidence, 2))
