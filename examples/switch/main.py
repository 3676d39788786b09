"""Switches pins by typed sentences, such as "turn on the kitchen light". docs/guides/gadget.md has the steps.

Copy it to the lead that `espflock deploy` names. Both pins are free on an ESP32 and on an ESP32-S3.
"""

from machine import Pin

from flock.writer import Model

light, fan = Pin(13, Pin.OUT, value=0), Pin(14, Pin.OUT, value=0)
ACTIONS = {
    "light kitchen on": light.on,
    "light kitchen off": light.off,
    "fan kitchen on": fan.on,
    "fan kitchen off": fan.off,
}

model = Model()
while True:
    sentence = input("Say: ").lower().strip(" .!?")  # as the training questions are written
    answer, confidence = model.answer(sentence, choices=ACTIONS)
    if answer:
        ACTIONS[answer]()
    print(answer or "Unsure, so nothing changes", f"(confidence {confidence:.2f})")
