"""Who sends what to whom when the boards exchange words, and how long that takes."""

import enum
from collections import defaultdict, deque
from collections.abc import Sequence

from espflock.cluster.links import Link, Traffic
from flockcore import delivery, messages


class Action(enum.IntEnum):
    SEND = 0
    MERGE = 1
    TAKE = 2


Steps = list[tuple[Action, int]]  # of one board, each with another's place
Pattern = list[Steps]  # by place


def patterns(count: int, link: Link) -> list[Pattern]:
    """Those worth timing. In each, what a board sends is the work of a run of neighbours."""
    if count == 2:
        return [_halves(count)]
    if not link.ordered:
        return [star(count), *[_tree(count)] * (count > 3)]
    return [make(count) for make in (_inwards, _round, _tree, *[_halves] * (count.bit_count() == 1))]


def star(count: int) -> Pattern:
    hub = [(action, other) for action in (Action.MERGE, Action.SEND) for other in range(1, count)]
    return [hub, *([(Action.SEND, 0), (Action.TAKE, 0)] for _ in range(1, count))]


def _tree(count: int) -> Pattern:
    """Each board gathers from the boards 1, 2, 4... places on, and the result goes back the same ways."""
    steps = []
    for at in range(count):
        lowest = at & -at
        others = [
            at + (1 << n) for n in range(((lowest or 2 * count) - 1).bit_length()) if at + (1 << n) < count
        ]
        up = [(Action.SEND, at - lowest), (Action.TAKE, at - lowest)] * bool(at)
        steps.append([*((Action.MERGE, o) for o in others), *up, *((Action.SEND, o) for o in others[::-1])])
    return steps


def _halves(count: int) -> Pattern:
    """Neighbours swap, then neighbouring pairs, and so on. In a ring of four, every step is one wire."""
    masks = [(2 << level) - 1 for level in range(count.bit_length() - 1)]
    return [
        [(act, at ^ mask) for mask in masks for act in (Action.SEND, Action.MERGE)] for at in range(count)
    ]


def _inwards(count: int) -> Pattern:
    """From both ends to the middle two, who swap, and out again."""
    steps, middle = [], count // 2
    for at in range(count):
        way = 1 if at < middle else -1
        outer = [at - way] * (0 <= at - way < count)
        answer = Action.MERGE if at in (middle - 1, middle) else Action.TAKE
        inward = [(Action.SEND, at + way), (answer, at + way)]
        steps.append([*((Action.MERGE, o) for o in outer), *inward, *((Action.SEND, o) for o in outer)])
    return steps


def _round(count: int) -> Pattern:
    """Twice round a ring that runs one way."""
    steps = []
    for at in range(count):
        before, after = (at - 1) % count, (at + 1) % count
        own = [(Action.MERGE, before)] * (at > 0) + [(Action.SEND, after)]
        steps.append(
            own + [(Action.TAKE, before)] * (at < count - 1) + [(Action.SEND, after)] * (at < count - 2)
        )
    return steps


class Clocks:
    """Each board's time as they go through a token.

    For each place, `boards` gives its index on the link, and `slowness` its time for a frame over the usual.
    """

    def __init__(
        self, link: Link, boards: Sequence[int], pattern: Pattern, slowness: Sequence[float]
    ) -> None:
        self._link, self._boards, self._pattern = link, boards, pattern
        # In lock step, a board also waits for the others' acknowledgements, up to one for each frame.
        with_answer = link.frame_seconds * (1 + min(len(boards) / delivery.ACK_EVERY, 1))
        self._frame_seconds = [with_answer * each for each in slowness]
        self.now = [0.0] * len(boards)
        self._free_at: dict[str, float] = defaultdict(float)  # by medium

    def compute(self, seconds: Sequence[float]) -> None:
        self.now = [now + more for now, more in zip(self.now, seconds, strict=True)]

    def exchange(self, words: Sequence[int], adds: bool = False) -> None:
        """`words` are those that each board brings."""
        held, left = list(words), [deque(steps) for steps in self._pattern]
        posted: dict[tuple[int, int], deque[tuple[int, list[float]]]] = defaultdict(deque)
        while any(left):
            ready = (
                at
                for at, own in enumerate(left)
                if own and (own[0][0] == Action.SEND or posted[own[0][1], at])
            )
            at = min(ready, key=self.now.__getitem__)
            action, other = left[at].popleft()
            if action == Action.SEND:
                posted[at, other].append((held[at], self._send(at, other, messages.BODY + 4 * held[at])))
                continue
            count, arrivals = posted[other, at].popleft()
            held[at] = held[at] + count if action == Action.MERGE and not adds else count
            for arrival in arrivals:
                self.now[at] = max(self.now[at], arrival) + self._frame_seconds[at]

    def _send(self, at: int, other: int, size: int) -> list[float]:
        """When each frame arrives."""
        arrivals, each_s = [], self._link.frame_seconds
        source, target = self._boards[at], self._boards[other]
        room = self._link.room(source, target)
        for sent in range(0, size, room):
            traffic = Traffic()
            self._link.carry(min(size - sent, room), source, target, traffic)
            longer = max(traffic.processors[source] - each_s, 0)  # than a short frame takes, at each end
            time = self.now[at] = self.now[at] + self._frame_seconds[at] + longer
            for hop, (medium, seconds) in enumerate(traffic.media.items()):
                passing_on = 2 * each_s if hop else 0.0
                time = self._free_at[medium] = max(time + passing_on, self._free_at[medium]) + seconds
            arrivals.append(time + longer)
        return arrivals
