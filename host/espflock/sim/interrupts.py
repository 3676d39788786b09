"""What goes on in a chip beside its processor: timers, the watchdog, pin interrupts and waking from sleep."""

import os
import signal
import struct
from collections import defaultdict
from collections.abc import Callable

from espflock.sim.peripherals import Peripherals
from espflock.sim.registers import PINS
from espflock.sim.timeline import Alarm, Clock

# See board/interrupts.py.
_REQUEST = struct.Struct("<iid")  # what, a number, seconds
_ONE_SHOT, _PERIODIC, _WATCHDOG, _LIGHT_SLEEP, _DEEP_SLEEP = range(5)
_WAKE = 255  # as a source; pins come first, then timers
_PIN_WAKE, _TIMER_WAKE = 2, 4
_RISING, _FALLING = 1, 2
_QUEUE = 8  # MicroPython's scheduler drops callbacks beyond these
_SHORTEST_PERIOD_S = 0.001
_SIGNAL_S = 0.002
_WATCHDOG_LOOKS = 10  # in one timeout
SIGNAL = signal.SIGURG  # a process with no handler ignores it


class Interrupts:
    """The board reads each interrupt's source from `line`. One that does not look there gets a signal."""

    def __init__(
        self,
        peripherals: Peripherals,
        clock: Clock,
        *,
        attend: Callable[[int], None],
        power_down: Callable[[], None],
        reset: Callable[[str], None],
    ) -> None:
        self.line, self._line_in = os.pipe()
        os.set_blocking(self.line, False)
        self._peripherals, self._registers, self._clock = peripherals, peripherals.registers, clock
        self._attend, self._power_down, self._reset = attend, power_down, reset
        self._due: dict[int | str, Alarm] = defaultdict(lambda: Alarm(clock))  # by source, or by purpose
        self._raised = 0
        self._sleep: int | None = None
        self._wake_on: tuple[int, int] | None = None  # a pin and its level
        peripherals.on_edge = self._edge

    @property
    def in_deep_sleep(self) -> bool:
        return self._sleep == _DEEP_SLEEP

    def reset(self, *, soft: bool) -> None:
        for key, alarm in self._due.items():
            if not (soft and key == "watchdog"):
                alarm.cancel()
        self._registers.triggers[:] = bytes(PINS)
        self._sleep = self._wake_on = None

    def restart(self) -> None:
        """For a new process."""
        os.write(self._line_in, bytes(1))  # so that the read finds something
        os.read(self.line, 4096)
        self._raised = self._registers.interrupts_taken = 0

    def request(self, body: bytes) -> None:
        what, number, seconds = _REQUEST.unpack(body)
        if what == _WATCHDOG:
            self._watch(seconds, self._registers.feeds, 0)
        elif what in (_LIGHT_SLEEP, _DEEP_SLEEP):
            self._due["sleep"].set(0, self._fall_asleep, what, number, seconds)
        elif seconds:
            period = max(seconds, _SHORTEST_PERIOD_S) if what == _PERIODIC else 0
            self._due[number].set(seconds, self._expire, number, self._clock.time() + seconds, period)
        else:
            self._due[number].cancel()

    def _raise(self, source: int) -> None:
        if source == _WAKE or (
            self._sleep is None and self._raised - self._registers.interrupts_taken < _QUEUE
        ):
            self._raised += 1
            os.write(self._line_in, bytes([source]))
            self._attend(0)
            self._due["signal"].set(_SIGNAL_S / 4, self._insist)

    def _insist(self) -> None:
        if self._raised > self._registers.interrupts_taken:
            self._attend(SIGNAL)
            self._due["signal"].set(_SIGNAL_S, self._insist)

    def _expire(self, source: int, due: float, period: float) -> None:
        self._raise(source)
        if period:
            now = self._clock.time()
            due = max(due + period, now)
            self._due[source].set(due - now, self._expire, source, due, period)

    def _edge(self, pin: int, level: int) -> None:
        if (pin, level) == self._wake_on:
            self._wake(_PIN_WAKE)
        elif self._registers.triggers[pin] & (_RISING if level else _FALLING):
            self._raise(pin)

    def _watch(self, timeout: float, feeds: int, unfed: int) -> None:
        if feeds != self._registers.feeds:
            feeds, unfed = self._registers.feeds, 0
        if unfed == _WATCHDOG_LOOKS:
            self._reset("watchdog")
        else:
            unfed += self._sleep is None  # its clock stops in light sleep
            self._due["watchdog"].set(timeout / _WATCHDOG_LOOKS, self._watch, timeout, feeds, unfed)

    def _fall_asleep(self, depth: int, wake: int, seconds: float) -> None:
        """`wake` is twice a pin's number and its level. It and `seconds` are negative for none."""
        pin, level = divmod(wake, 2)
        at_once = wake >= 0 and self._peripherals.level(pin) == level
        if depth == _DEEP_SLEEP:
            pull = self._registers.pulls[pin]
            self._power_down()
            self._registers.pulls[pin] = pull  # a pin that can wake the chip stays powered
        self._sleep, self._wake_on = depth, (pin, level)
        if at_once:
            self._wake(_PIN_WAKE)
        elif seconds >= 0:
            self._due["sleep"].set(seconds, self._wake, _TIMER_WAKE)

    def _wake(self, reason: int) -> None:
        self._due["sleep"].cancel()
        self._registers.wake_reason = reason
        if self.in_deep_sleep:
            self._reset("deep sleep")
        else:
            self._sleep = self._wake_on = None
            self._raise(_WAKE)
