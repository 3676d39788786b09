"""Making a board show which it is."""

import dataclasses
from typing import Any

from espflock.cluster import blinking
from espflock.cluster.connection import connect, source_of
from espflock.cluster.locating import board_meant
from espflock.cluster.where import Where
from espflock.devices.names import shown
from espflock.devices.whereabouts import remembered_port
from espflock.errors import UserError, check_range
from espflock.progress import Observer

_HIGHEST_PIN = 63


def blink(
    board: str,
    *,
    where: Where | None = None,
    pin: int | None = None,
    seconds: float = 10,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`board` is a port, a name or a MAC. `where` gives the boards through which to reach it."""
    where, observer = where or Where(), observer or Observer()
    check_range("--seconds", seconds, 0, 3600)
    check_range("--pin", pin or 0, 0, _HIGHEST_PIN)
    mac = board_meant(board)
    if mac is None:
        where = dataclasses.replace(where, ports=[board])
    elif not (where.ports or where.sim) and remembered_port(mac):
        where = dataclasses.replace(where, ports=[mac])
    with connect(where, observer, reserves=False) as (cluster, found):
        chosen = next((each for each in found if (each.key == mac if mac else each.on_usb)), None)
        if chosen is None:
            raise UserError(
                f"Board {shown(mac or board)} does not answer. Check its power, and that it or a board that "
                "hears it is on USB. `espflock discover` lists those that answer."
            )
        pins = blinking.choose_pins(chosen, pin)
        observer.phase(f"Board {chosen.name} blinks for {seconds:g} s")
        driven = blinking.blink(cluster, chosen, pins, seconds)
        return chosen.summary() | {"pins": driven, "source": source_of([chosen], where.paced)}
