"""What to do about each failure. It decides and counts, with no I/O and no clock of its own."""

import enum
from collections import Counter, deque
from dataclasses import asdict, dataclass, field
from typing import Any

from espflock.errors import RunError


class Kind(enum.StrEnum):
    TIMEOUT = "timeout"  # every board answers, and the work does not move
    LINK = "link"  # a board does not hear the others, or its port is gone
    RESTART = "restart"
    MEMORY = "memory"
    DEVICE = "device"  # no heartbeat
    COMPUTATION = "computation"  # any other exception on a board


class Action(enum.StrEnum):
    RETRY = "retry"
    SHRINK = "shrink"  # plan again with the capacity that the board really has
    MOVE = "move"  # plan again with the boards that are alive
    RESET = "reset"  # restart the board, then retry
    LEAVE_OUT = "leave out"  # for the rest of the run
    GIVE_UP = "give up"


@dataclass(frozen=True)
class Rule:
    action: Action
    times: int | None  # for one board; after that it is left out


# Every action but giving up ends in a new plan and a replay from the last checkpoint.
POLICY = {
    Kind.TIMEOUT: Rule(Action.RETRY, times=None),
    Kind.LINK: Rule(Action.RETRY, times=3),
    Kind.RESTART: Rule(Action.RETRY, times=3),
    Kind.MEMORY: Rule(Action.SHRINK, times=3),
    Kind.DEVICE: Rule(Action.MOVE, times=3),
    Kind.COMPUTATION: Rule(Action.RESET, times=1),
}

_FIRST_PAUSE_MS = 250  # before the second try in a row; it doubles with each further one
_LONGEST_PAUSE_MS = 8000
_FORGIVEN_AFTER = 1000  # operations; in a long run, rare mishaps must not use up every board
_EVENTS_KEPT = 100


class Failure(RunError):
    """`macs` are the boards at fault, where that is known."""

    def __init__(self, kind: Kind, message: str, *macs: bytes) -> None:
        super().__init__(message)
        self.kind = kind
        self.macs = macs


@dataclass(frozen=True)
class Decision:
    action: Action
    pause_ms: int = 0


@dataclass
class Event:
    kind: Kind
    boards: list[str]
    action: Action
    at_s: float
    seconds: float | None = None  # until the work moved again; None if it never did


@dataclass
class Recovery:
    """`retries` is how many failures in a row, with no new work done between them, are recovered from."""

    retries: int
    left_out: set[bytes] = field(default_factory=set)
    errors: Counter[Kind] = field(default_factory=Counter)
    operations: int = 0  # windows and generated tokens, each counted once
    attempted: int = 0
    worked: int = 0
    seconds: float = 0
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_EVENTS_KEPT))
    _in_a_row: int = 0
    _failed_at: int | None = None  # until the work moves again
    _offences: dict[tuple[bytes, Kind], list[int]] = field(default_factory=dict)

    def decide(self, failure: Failure, now: int) -> Decision:
        rule = POLICY[failure.kind]
        self.errors[failure.kind] += 1
        self._in_a_row += 1
        action = rule.action
        for mac in failure.macs:
            earlier = self._offences.get((mac, failure.kind), [])
            recent = [at for at in earlier if self.operations - at < _FORGIVEN_AFTER]
            self._offences[mac, failure.kind] = [*recent, self.operations]
            if rule.times is not None and len(recent) >= rule.times:
                self.left_out.add(mac)
                action = Action.LEAVE_OUT
        if self._in_a_row > self.retries:
            action = Action.GIVE_UP
        self.attempted += action != Action.GIVE_UP
        self.events.append(Event(failure.kind, [mac.hex(":") for mac in failure.macs], action, now / 1000))
        self._failed_at = now
        if self._in_a_row == 1:
            return Decision(action)
        return Decision(action, min(_FIRST_PAUSE_MS << min(self._in_a_row - 2, 16), _LONGEST_PAUSE_MS))

    def moving(self, now: int) -> None:
        """The boards have answered with work, new or replayed: the latest recovery worked."""
        if self._failed_at is not None:
            self.events[-1].seconds = seconds = (now - self._failed_at) / 1000
            self.worked += 1
            self.seconds += seconds
            self._failed_at = None

    def advanced(self) -> None:
        """An operation is done for the first time."""
        self.operations += 1
        self._in_a_row = 0

    def summary(self) -> dict[str, Any]:
        return {
            "errors": {kind.value: self.errors[kind] for kind in Kind},
            "operations": self.operations,
            "errors_an_operation": self.errors.total() / max(self.operations, 1),
            "attempted": self.attempted,
            "worked": self.worked,
            "share_worked": self.worked / self.attempted if self.attempted else None,
            "seconds": self.seconds,
            "left_out": sorted(mac.hex(":") for mac in self.left_out),
            "events": [asdict(event) for event in self.events],
        }
