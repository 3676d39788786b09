"""Which pin goes to which, for boards linked by UART."""

from collections.abc import Sequence
from typing import NamedTuple

from espflock.devices.profiles import Profile
from espflock.errors import UserError


class Wire(NamedTuple):
    source: int  # a board's index
    tx: int
    target: int
    rx: int


def wiring(profiles: Sequence[Profile], topology: str) -> list[Wire]:
    """A ring runs both ways if every board has two UARTs, and otherwise one way, over each board's first."""
    count = len(profiles)

    def wire(source: int, out: int, target: int, into: int) -> Wire:
        return Wire(source, profiles[source].uarts[out][1], target, profiles[target].uarts[into][2])

    def both_ways(left: int, right: int) -> list[Wire]:
        out = -1 if left or topology == "ring" else 0  # the end of a line needs only its first UART
        return [wire(left, out, right, 0), wire(right, 0, left, out)]

    single = [index for index, profile in enumerate(profiles) if len(profile.uarts) == 1]
    if topology == "line" or count < 3:
        topology = "line"
        if inner := [index for index in single if 0 < index < count - 1]:
            raise UserError(
                f"Board {inner[0]} ({profiles[inner[0]].name}) has one free UART, so in a line "
                "it can only be at an end. Reorder the boards, or use --topology ring."
            )
        return [wire for index in range(count - 1) for wire in both_ways(index, index + 1)]
    if single:
        return [wire(index, 0, (index + 1) % count, 0) for index in range(count)]
    return [wire for index in range(count) for wire in both_ways(index, (index + 1) % count)]
