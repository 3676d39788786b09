"""How quickly guessing writes. The lead's rule for feeding is played through on made-up guesses."""

import functools
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from espflock.cluster.planner import Offer, Split
from espflock.devices import speeds
from espflock.models.cost import GUESS_CALLS, Work, Workload
from espflock.modes.interface import Job
from espflock.modes.pipeline_costs import FORWARD, PipelineCosts, text_seconds

_TOKENS = 233  # with 144, a Fibonacci lattice: so few points cover the square evenly
_STRIDE = 144
_LEAST = (0.1, 0.27, 0.45)  # the rate changes little between these
_LATE = 0.25  # of a beat for each board: how long the right token waits behind the wrong ones


class Timing:
    """Of one split. `cold` is the table's mean confidence, of which the share `trust` comes true."""

    def __init__(
        self, job: Job, costs: PipelineCosts, offers: Sequence[Offer], split: Split, cold: float, trust: float
    ) -> None:
        self._job, self._boards = job, len(split)
        self._flow = functools.cache(functools.partial(costs.flow, offers, split, FORWARD))
        lead = self._lead = offers[split[0][0]]
        self._guess_s = speeds.compute_seconds(Work(0, GUESS_CALLS, 0), lead.profile, lead.slowness)
        points = np.random.default_rng(0).permutation(_TOKENS)
        chances = trust * ((points + 0.5) / _TOKENS) ** (1 / cold - 1)
        self._chances: list[float] = chances.tolist()
        self._right: list[bool] = ((points * _STRIDE % _TOKENS + 0.5) / _TOKENS < chances).tolist()

    def best(self, workload: Workload) -> tuple[float, float]:
        """The tokens a second, and the least chance for which it then feeds a guess."""
        job, chunk, depth = self._job, workload.chunk, workload.in_flight
        a_token, least = min((self._a_token(chunk, depth, each), each) for each in _LEAST)
        prompt = min(job.prompt, job.tokens)
        chunks = math.ceil(prompt / chunk)
        # The first guesses ride with the prompt's end, so one token's trip is counted with them.
        reading = self._flow(prompt / chunks, 1 / prompt).seconds(chunks, depth) - self._flow(1, 1).trip
        seconds = text_seconds(job, self._lead, reading + (job.tokens - prompt + 1) * a_token)
        return job.tokens / seconds, least

    def _a_token(self, chunk: int, depth: int, least: float) -> float:
        """Seconds. A chunk is fed when the slowest board has room for it, unless another is back by then."""
        flying: deque[tuple[int, float, float]] = deque()  # each chunk's end, its return, and its beat
        now = free = 0.0
        known, fed = 1, 0
        while known <= _TOKENS:
            end, chance, guesses = known, 1.0, 0
            while end < fed + chunk:
                guesses += end >= fed
                if (chance := chance * self._chances[end % _TOKENS]) < least:
                    break
                end += 1
            if end > fed and len(flying) < depth and not (flying and flying[0][1] <= max(now, free)):
                flow, now = self._flow(end - fed, 1), max(now, free) + guesses * self._guess_s
                back = max(now + flow.trip, flying[-1][1] + flow.slowest if flying else 0)
                flying.append((end, back, flow.slowest))
                fed, free = end, now + flow.slowest
                continue
            end, back, _ = flying.popleft()
            now = max(now, back)
            while known <= end:
                known += 1
                if not self._right[(known - 1) % _TOKENS]:
                    free = now + _LATE * self._boards * flying[-1][2] if flying else now
                    fed = known - 1
                    flying.clear()
                    break
        return now / (known - 1)
