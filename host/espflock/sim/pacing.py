"""Paced boards as their pool sees them: what work costs, whose turn it is, and when frames arrive."""

import asyncio
import os
import struct
from collections import defaultdict
from collections.abc import Callable

from espflock.devices import speeds
from espflock.devices.profiles import Profile
from espflock.models import kernel_costs
from espflock.models.kernel_costs import CACHE_BYTES
from espflock.sim.courier import Courier
from espflock.sim.registers import Registers
from espflock.sim.timeline import Event, Line, Timeline

# See board/clock.py.
_STEP_S = 1e-8  # a board counts its time in these
_PAUSE = struct.Struct("<I5i")
_CONSOLE, _RADIO, _WIRE, _BUSY, _IDLE = range(5)
_TICKS = 2**30 - 1
_LONGEST_TURN_S = 1.0  # for a board that only polls

# The bytes of base weights that a kernel reads, in terms of its arguments.
_WEIGHT_BYTES = dict.fromkeys(("product", "transposed"), "(last - row + 15 & -16) * columns")
_WEIGHT_BYTES |= {"lookup": "i", "decode": "tiles * (32 * bits + 16)"}
# The end of a run pays for Python's work around it. A job has fed a run that looks tokens up, and one in
# which the head copies back an input that it has kept.
_FED = {"lookup": "True", "copy": "type(source) is type(out) is memoryview and len(source) > len(out)"}
_RUN_METER = """
def run_steps(words, code, addresses, objects):
 state["is_running"] = True
 is_paused = kernels["run_steps"](words, code, addresses, objects)
 state["is_running"] = False
 spend({call} if is_paused else {call} + {run} + {job} * state["is_fed"])
 state["is_fed"] = is_paused and state["is_fed"] and True
 return is_paused
"""
_GUESS_METER = "def guess(table, tokens):\n spend({})\n return kernels['guess'](table, tokens)"


def charges(profile: Profile) -> dict[str, int]:
    """The steps that a board charges itself for each thing but a kernel."""
    seconds = {
        "radio frame": speeds.RADIO_FRAME_S,
        "wire frame": speeds.WIRE_FRAME_S,
        "long radio byte": speeds.LONG_RADIO_BYTE_S,
        "long wire byte": speeds.LONG_WIRE_BYTE_S,
        "console line": speeds.CONSOLE_LINE_S,
        "console character": speeds.console_reading_seconds(1, profile),
        "console byte": speeds.console_run_seconds(1, profile),
        "interrupt": speeds.INTERRUPT_S,
        "collected kB": speeds.collection_seconds(1024, profile),
        "walked kB": 1024 * speeds.HEAP_WALK_S_PER_BYTE,
        "flash read": speeds.FLASH_READ_S,
        "flash byte read": 1 / speeds.FLASH_READ_BYTES_PER_S,
        "flash erase": speeds.FLASH_ERASE_S,
        "flash byte": 1 / speeds.FLASH_BYTES_PER_S,
    }
    return {name: round(value / _STEP_S) for name, value in seconds.items()}


def meters(profile: Profile) -> dict[str, str]:
    """For each kernel, the source of a function that spends its time and then calls it."""
    # Imported late: plain boards start sooner without numpy.
    from espflock.devices.firmware import tier_of
    from espflock.models.cost import GUESS_CALLS, JOB_CALLS, RUN_CALLS, Work

    def steps(work: Work) -> int:
        return round(speeds.compute_seconds(work, profile) / _STEP_S)

    kernels, call = (profile.architecture, tier_of(profile)), steps(Work(0, 1, 0))
    sources = {"run_steps": _RUN_METER.format(call=call, run=RUN_CALLS * call, job=JOB_CALLS * call)}
    sources["guess"] = _GUESS_METER.format(GUESS_CALLS * call)
    for name, formula in kernel_costs.formulas(*kernels).items():
        parameters, _, instructions = formula.removeprefix("lambda ").partition(":")
        entering = (
            f"({steps(Work(kernel_costs.sequencing(*kernels), 0, 0))} if state['is_running'] else {call})"
        )
        cost = f"(({instructions}) * {steps(Work(256, 0, 0))} >> 8) + {entering}"
        lines = [f"spend({cost})", f"return kernels[{name!r}]({parameters})"]
        if profile.psram and name in _WEIGHT_BYTES:  # a chunk's later tokens find the piece in the cache
            reading = f"{_WEIGHT_BYTES[name]} * {steps(Work(0, 0, 256))} >> 8"
            last = "state['decoded']" if name == "decode" else "state['cached']"
            missed = f"w is not {last} or {_WEIGHT_BYTES[name]} > {CACHE_BYTES} or {name == 'lookup'}"
            written = ["state['cached'] = out"] * (name == "decode")
            lines[:0] = [f"if {missed}: spend({reading})", f"{last} = w", *written]
        elif profile.psram and name == "pack":
            lines[:0] = ["state['cached'] = None"]
        elif profile.psram and name == "normalise_backward":
            # `unit` runs on over all that a stage saved of the token, which was written and is now read.
            lines[:0] = [f"spend(2 * len(unit) * {steps(Work(0, 0, 256))} >> 8)"]
        if name in _FED:
            lines[:0] = [f"if {_FED[name]}: state['is_fed'] = True"]
        sources[name] = "\n ".join([f"def {name}({parameters}):", *lines])
    return sources


class Pace:
    """One board's turns and lines."""

    def __init__(self, timeline: Timeline, courier: Courier, registers: Registers, profile: Profile) -> None:
        self._profile = profile
        self.turns, self._give_turn = os.pipe()
        self._timeline, self._courier, self._registers = timeline, courier, registers
        self._to_host, self._from_host = Line(), Line()
        self._written = bytearray()  # by the host, and not yet on its way
        self._wires: dict[int, Line] = defaultdict(Line)
        self._next_turn = Event(None, ())
        self._idle_since: float | None = None
        self._arrival = 0.0  # of what it sent last

    @property
    def has_turn(self) -> bool:
        return self._timeline.holder is self

    def start(self) -> None:
        self._resume(self._timeline.time())

    def stop(self) -> None:
        self._next_turn.cancel()
        self._idle_since = None
        if self.has_turn:
            for descriptor in (self.turns, self._give_turn):  # the turn may still be in the pipe
                os.close(descriptor)
            self.turns, self._give_turn = os.pipe()
            self._timeline.holder = object()
            asyncio.get_running_loop().call_soon(self._timeline.release)

    def wake(self) -> None:
        if self._idle_since is not None:
            self._resume(self._idle_since)

    def from_host(self, data: bytes, take: Callable[[bytes], None]) -> None:
        """All that the host writes at one moment travels as one, however the pty has happened to split it."""
        if not self._written:
            self._timeline.call_later(0, self._carry_written, take)
        self._written += data

    def _carry_written(self, take: Callable[[bytes], None]) -> None:
        data, self._written = bytes(self._written), bytearray()
        seconds = speeds.console_input_seconds(len(data), self._profile)
        arrival = self._from_host.carry(self._timeline.time(), seconds) + speeds.CONSOLE_DELAY_S
        self._timeline.call_at(arrival, take, data)
        self._timeline.call_at(arrival, self.wake)

    def to_host(self, data: bytes, write: Callable[[bytes], int]) -> None:
        """The board has occupied its console for them, unless the interpreter printed them itself."""
        arrival = self._to_host.carry(self._timeline.time(), 0) + speeds.CONSOLE_DELAY_S
        self._timeline.call_at(arrival, lambda: self._timeline.reached_host(write(data)))

    def post(self, body: bytes) -> None:
        self._timeline.call_at(self._arrival, self._courier.post, body)

    def pause(self, body: bytes) -> None:
        spent, reason, amount, *link = _PAUSE.unpack(body)
        reached = self._timeline.time() + spent * _STEP_S
        if reason == _BUSY:
            self._resume(reached)
        elif reason == _IDLE:
            self._resume(reached + amount / 1000)
            self._idle_since = reached
        else:
            self._next_turn = self._timeline.call_at(reached, self._occupy, reason, amount, *link)
        # Console output that came with this record must be on the timeline first.
        asyncio.get_running_loop().call_soon(self._end_turn)

    def _end_turn(self) -> None:
        if self.has_turn:
            self._timeline.release()

    def _occupy(self, link: int, length: int, rate: int, room: int, pin: int) -> None:
        now = self._timeline.time()
        if link == _RADIO:
            line, seconds, delay = self._courier.air, speeds.air_seconds(length, rate), 0.0
        elif link == _WIRE:
            line, seconds = self._wires[pin], speeds.wire_seconds(length, rate)
            delay = speeds.wire_seconds(speeds.WIRE_DELAY_BYTES, rate)
        else:
            line, seconds, delay = self._to_host, speeds.console_seconds(length), speeds.CONSOLE_DELAY_S
        self._arrival = line.carry(now, seconds) + delay
        self._resume(now if room < 0 else line.free_at - room * seconds / max(length, 1))

    def _resume(self, when: float) -> None:
        self._next_turn.cancel()
        self._idle_since = None
        self._next_turn = self._timeline.call_at(when, self._begin_turn)

    def _begin_turn(self) -> None:
        timeline, registers = self._timeline, self._registers
        timeline.holder, self._idle_since = self, None
        now = timeline.time()
        milliseconds, registers.turn_steps = divmod(round(now / _STEP_S), round(1e-3 / _STEP_S))
        registers.turn_ms, registers.turn_us = milliseconds & _TICKS, 1000 * milliseconds & _TICKS
        # Nothing can reach the board before the next event, or before its own frame has been answered.
        horizon = min(timeline.next_time(), self._arrival if self._arrival > now else now + _LONGEST_TURN_S)
        registers.horizon = int(min(horizon - now, _LONGEST_TURN_S) / _STEP_S) + 1
        os.write(self._give_turn, b"!")
