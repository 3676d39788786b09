"""Lights an LED, so that its owner can tell this board from the others."""

import time

from machine import Pin, bitstream

if False:
    from flock.node import Node


def blink(node: "Node", number: int) -> "bool | None":
    """Once, for 0.3 s. False if a program drives that pin, and None if the chip has none such.

    One pattern lights a NeoPixel, and a plain LED that is wired either way round.
    """
    try:
        pin = Pin(number)
    except ValueError:
        return None
    if "OUT" in repr(pin):  # nothing else tells a pin's mode
        return False
    timing = (400, 850, 800, 450)  # nanoseconds, of a WS2812
    pin.init(Pin.OUT, value=0, drive=Pin.DRIVE_0)  # the weakest, in case something else drives it too
    try:
        time.sleep_ms(1)  # a NeoPixel takes a pause as the start and the end of its data
        bitstream(pin, 0, timing, bytes((24, 24, 24)))
        time.sleep_ms(1)
        for value in (1, 0):
            pin.value(value)
            time.sleep_ms(150)
        bitstream(pin, 0, timing, bytes(3))
        time.sleep_ms(1)
    finally:
        pin.init(Pin.IN, drive=Pin.DRIVE_2)
    return True
