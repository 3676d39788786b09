"""For a board with several clients: the masters that a round began with, and those that each turn left."""

import io

from flockcore import const

if False:
    from typing import Any

_SPILLED = const("/espflock/turns")


class Earlier:
    """The last turn's masters stay in place, so they are not here."""

    def __init__(self, masters: "list[memoryview]", turns: int, spills: bool) -> None:
        self.masters = masters
        self.turns = turns
        self.size = sum(map(len, masters))
        room: Any = self.size * turns  # MicroPython's BytesIO takes a size to reserve
        self.file: Any = open(_SPILLED, "w+b") if spills else io.BytesIO(room)  # noqa: SIM115

    def begin(self, turn: int) -> None:
        self.file.seek(turn * self.size)
        for view in self.masters:
            self.file.write(view)
        self.file.seek(0)
        for view in self.masters:
            self.file.readinto(view)

    def piece(self, turn: int, offset: int, in_place: memoryview) -> "Any":
        if not 0 <= turn < self.turns - 1:
            return in_place
        self.file.seek((turn + 1) * self.size + offset)
        return self.file.read(len(in_place))
