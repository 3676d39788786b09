"""Making a board light its LED, on pins where that does no harm."""

import dataclasses
from typing import Any

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import connect, source_of
from espflock.cluster.locating import board_meant
from espflock.cluster.where import Where
from espflock.devices import leases
from espflock.devices.known import remembered_port
from espflock.devices.names import shown
from espflock.errors import RunError, UserError, check_range
from espflock.progress import Observer

# Of Espressif's development boards, and of the DOIT DevKit, since Espressif's ESP32 board has no LED.
_USUAL_PINS = {"ESP32": [2], "ESP32-S2": [18], "ESP32-S3": [48, 38], "ESP32-C3": [8], "ESP32-C6": [8]}
# A chip reads these only while it starts. They are unsafe for a wire, and makers put LEDs on them.
_STRAPS = {"ESP32": [2, 5, 15], "ESP32-C3": [2, 8], "ESP32-C6": [8, 15]}
_HIGHEST_PIN = 63
_ANSWER_MS = 5000
_DARK_MS = 200


def blink(
    board: str,
    *,
    where: Where | None = None,
    pin: int | None = None,
    seconds: float = 10,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`board` is a port, a name or a MAC. `where` gives the boards through which to reach it."""
    check_range("--seconds", seconds, 0, 3600)
    check_range("--pin", pin or 0, 0, _HIGHEST_PIN)
    where, observer = where or Where(), observer or Observer()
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
        pins = choose_pins(chosen, pin)
        observer.phase(f"Board {chosen.name} blinks for {seconds:g} s")
        driven = _drive(cluster, chosen, pins, seconds)
        return chosen.summary() | {"pins": driven, "source": source_of([chosen], where.paced)}


def choose_pins(board: Board, pin: int | None) -> list[int]:
    profile = board.profile
    if board.deployed:
        raise UserError(
            f"Board {board.name} runs a deployed model, so its pins are its own program's. To tell it from "
            "the others, run `espflock monitor --port PORT` and press its RESET button."
        )
    if board.busy:
        raise UserError(f"Board {board.name} is busy for another run. {leases.CURE}.")
    if not board.runs_our_firmware:
        raise UserError(f"Board {board.name} cannot blink: {board.problem}.")
    if pin is None:
        if profile.chip not in _USUAL_PINS:
            raise UserError(f"Boards with an {profile.chip} have no usual pin for an LED. Give --pin.")
        return _USUAL_PINS[profile.chip]
    if pin in profile.unsafe_pins and pin not in _STRAPS.get(profile.chip, ()):
        raise UserError(
            f"An {profile.chip} may need GPIO {pin} for its flash, PSRAM, USB, console or start, or cannot "
            "drive it. Give another --pin."
        )
    if board.link == "uart" and any(pin in uart[1:] for uart in profile.uarts):
        raise UserError(f"GPIO {pin} is for the wires between the boards. Give another --pin.")
    return [pin]


def _drive(cluster: Cluster, board: Board, pins: list[int], seconds: float) -> list[int]:
    """At least once. Returns the pins that it drove: one that the board's boot.py drives is left alone."""
    until = cluster.now + 1000 * seconds
    while True:
        driven = [pin for pin in pins if _once(cluster, board, pin)]
        if not driven:
            raise UserError(
                f"A program on board {board.name} drives GPIO {' and '.join(map(str, pins))}, so that is "
                "left alone. See its boot.py, or give another --pin."
            )
        cluster.pause(_DARK_MS)
        if cluster.now >= until:
            return driven


def _once(cluster: Cluster, board: Board, pin: int) -> bool:
    answers = cluster.answers_within([cluster.ask(board, "blink", pin)], _ANSWER_MS)
    if not answers:
        raise RunError(f"Board {board.name} no longer answers. Check its power, or press its RESET button.")
    if answers[board] is None:
        raise UserError(f"An {board.profile.chip} has no GPIO {pin}. Give another --pin.")
    return bool(answers[board])
