"""Seeded faults, in small integers so that they make no garbage on 32 bits."""

from .outside import registers, settings

_RANGE = 1 << 15


class Rng:
    """A multiply-with-carry generator. Each `stream` of a board has its own sequence."""

    def __init__(self, stream: int) -> None:
        self._state: int = (settings["seed"] + 7_654_321 * stream) % 1_000_000_000 + 1
        self._loss = round(settings["faults"]["loss"] * _RANGE)
        self._corrupt = round(settings["faults"]["corrupt"] * _RANGE)

    def draw(self) -> int:
        """15 bits."""
        self._state = 32760 * (self._state & 0x7FFF) + (self._state >> 15)
        return self._state & 0x7FFF

    def loses(self) -> bool:
        if self._loss and self.draw() < self._loss:
            registers.frames_lost += 1
            return True
        return False

    def damage(self, data: bytearray, start: int, length: int) -> None:
        if self._corrupt and length and self.draw() < self._corrupt:
            data[start + self.draw() % length] ^= 1 << (self.draw() & 7)
            registers.frames_damaged += 1
