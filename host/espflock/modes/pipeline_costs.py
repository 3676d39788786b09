"""What a pipeline costs in memory and time."""

import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from espflock.cluster.links import Link, Traffic, frame_count
from espflock.cluster.planner import Offer, Split, Stages
from espflock.devices import speeds
from espflock.devices.firmware import HEAP_BYTES
from espflock.models.cost import Cost
from espflock.modes.interface import READ_AHEAD
from espflock.modes.job import Job
from flockcore import adapters, delivery, messages

Hops = list[tuple[int, int]]  # from board, to board

QUEUED_WINDOWS = READ_AHEAD
_WORKING_BYTES = 6500  # connections, calls, and garbage between collections
_WORKER_BYTES = 2500  # its code and its chunk
LEAD_CODE_BYTES = 2000  # of the jobs, which only a board with the embedding imports
_GARBAGE_A_FRAME = 700  # bytes, at each end
_MESSAGE_BYTES = 64  # headers of a queued vector
BYTES_AN_ID = 12  # in a queued window: as JSON, then in a list
_HEARTBEAT_BYTES = messages.BODY + struct.calcsize(messages.HEARTBEAT_LAYOUT)
_UPDATE_BYTES = struct.calcsize(adapters.UPDATE_LAYOUT)
_CALL_CHARACTERS = 100  # on the console: a call or an answer without its ids, and an acknowledgement
_LINES_A_CALL = 3  # its answer, and an acknowledgement each way
_CHARACTERS_AN_ID = 6  # as JSON in base64
_BATCH_S = 0.2  # for which a board gathers generated ids
_KNEE = 8  # where the trip and the slowest board both set the limit, this adds 9%, as on paced boards
_LEAST_FREE = 0.01  # of a link that heartbeats alone would fill


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    speedup: float  # against one board of the quickest kind used, were its memory no limit
    bottleneck: str


def text_seconds(tokens: int, seconds: float, texts: int = 1) -> float:
    """For texts that take so long side by side: with their calls, and the ids that are sent at the end."""
    unsent = tokens if seconds < _BATCH_S else tokens * _BATCH_S / 2 / seconds
    return seconds + speeds.console_seconds((texts + 1) * _CALL_CHARACTERS + unsent * _CHARACTERS_AN_ID)


class PipelineCosts:
    def __init__(self, job: Job, link: Link, in_flight: int = 1, extra: tuple[int, int] = (0, 0)) -> None:
        """`extra` is the heap and the flash that another mode adds to the lead board."""
        self.model = model = job.model
        self.workload = workload = job.workload.with_in_flight(in_flight)
        self._link, self._window, self._prompt, self._extra = link, job.tokens, job.prompt, extra
        self._vector = max(model.stages[stage].out_bytes for stage in set(model.alike))
        self._drawn = max(job.drawn, 0)
        self._passes = 2 if workload.training else 1
        self._stage_seconds = functools.cache(self._time_stages)
        self._stage_cost = functools.cache(lambda stage: model.stages[stage].cost(workload))
        self._needs_of_alike = functools.cache(self._add_up)

    def _add_up(self, stages: Stages) -> tuple[int, int]:
        cost = Cost.together(map(self._stage_cost, stages))
        queues = self.workload.in_flight * (self._vector + _MESSAGE_BYTES)
        heap, files = cost.heap_bytes + queues + _WORKER_BYTES + _WORKING_BYTES, cost.file_bytes
        if 0 not in stages:
            return heap, files
        ids = QUEUED_WINDOWS * self.workload.context * BYTES_AN_ID
        return heap + ids + LEAD_CODE_BYTES + self._extra[0], files + self._extra[1]

    def needs(self, stages: Stages) -> tuple[int, int]:
        """Of heap, and of flash."""
        return self._needs_of_alike(tuple(sorted(map(self.model.alike.__getitem__, stages))))

    def heap_bytes(self, stages: Stages) -> int:
        return self.needs(stages)[0]

    def file_bytes(self, stages: Stages) -> int:
        return self.needs(stages)[1]

    def seconds(self, offer: Offer, stages: Stages) -> float:
        """A board's time a token, or infinity if the stages do not fit it."""
        if not offer.holds(*self.needs(stages)):
            return math.inf
        if len(stages) == len(self.model.stages):
            return self._computing(offer, stages)
        frames = 2 * self._passes * frame_count(messages.BODY + self._vector) * (1 + 1 / delivery.ACK_EVERY)
        return self._computing(offer, stages) + frames * self._frame_seconds(offer, stages)

    def _frame_seconds(self, offer: Offer, stages: Stages) -> float:
        """With its share of a collection, which reads all that is alive whenever garbage fills the heap."""
        held = self.heap_bytes(stages) - _WORKING_BYTES - self._extra[0] * (0 in stages)
        alive = held + HEAP_BYTES[32]
        free = min(max(offer.capacity - held, _WORKING_BYTES), alive)  # the heap grows only when it must
        collecting = speeds.collection_seconds(alive, offer.profile, offer.slowness) * _GARBAGE_A_FRAME / free
        return self._link.frame_seconds * offer.slowness.frames + collecting

    def _console_seconds(self, offer: Offer) -> float:
        """Of the lead's processor, for the call that brings a window, or for the ids that it has written."""
        ids = self._window if self.workload.in_flight > self.workload.streams else self._prompt
        characters = _CALL_CHARACTERS + ids * _CHARACTERS_AN_ID
        lines = frame_count(characters * 3 // 4) + _LINES_A_CALL
        reading = speeds.console_reading_seconds(characters, offer.profile, offer.slowness)
        return reading + lines * speeds.WIRE_FRAME_S * offer.slowness.frames

    def _time_stages(self, offer: Offer) -> list[float]:
        # Attention looks back over a window's real length, and the update is shared among its tokens.
        model, workload = self.model, dataclasses.replace(self.workload, context=self._window)
        seconds = {stage: offer.seconds(model.stages[stage].cost(workload)) for stage in set(model.alike)}
        seconds[model.indices[-1]] *= self._drawn
        return [seconds[stage] for stage in model.alike]

    def _computing(self, offer: Offer, stages: Stages) -> float:
        return sum(map(self._stage_seconds(offer).__getitem__, stages))

    def estimate(self, offers: Sequence[Offer], split: Split, texts: int = 1) -> Estimate:
        """For window after window, or for `texts` written on the workload's streams."""
        rate, bottleneck = self._rate(offers, split, texts)
        every_stage = self.model.indices
        quickest = min(
            (board for board, _ in split), key=lambda board: self._computing(offers[board], every_stage)
        )
        alone, _ = self._rate(offers, ((quickest, every_stage),), texts)
        return Estimate(rate, rate / alone if len(split) > 1 else 1.0, bottleneck)

    def _rate(self, offers: Sequence[Offer], split: Split, texts: int) -> tuple[float, str]:
        """Tokens a second, and what limits them."""
        ring = [board for board, _ in split]
        onward = list(itertools.pairwise([*ring, ring[0]])) if len(ring) > 1 else []
        back = [(target, source) for source, target in onward] if self.workload.training else []
        held = dict(split)
        slowness = [
            self._frame_seconds(offer, held.get(board, ())) / self._link.frame_seconds
            for board, offer in enumerate(offers)
        ]
        token = self._carrying(self._vector, onward + back, slowness)
        token.processors[ring[0]] += self._console_seconds(offers[ring[0]]) / self._window
        for board, stages in split:
            token.processors[board] += self._computing(offers[board], stages)
        limits, trip = self._limits(token, onward + back, back, slowness)
        bottleneck = max(limits, key=limits.__getitem__)
        slowest = limits[bottleneck]

        def passing(tokens: int, in_flight: int) -> float:
            """From an empty pipeline to an empty one."""
            laps, rest = divmod(tokens - 1, in_flight)
            lap = max(trip, in_flight * slowest)
            if min(in_flight, len(ring)) > 1:  # a board that pauses holds up tokens that have no slack
                lap = (trip**_KNEE + (in_flight * slowest) ** _KNEE) ** (1 / _KNEE)
            return trip + laps * lap + rest * slowest

        in_flight, streams, window = self.workload.in_flight, self.workload.streams, self._window
        if streams == 1:
            seconds = texts * passing(window, in_flight)
        else:
            rounds = [min(streams, texts - first) for first in range(0, texts, streams)]
            seconds = sum(passing(window * count, count) for count in rounds)
        if back:  # the update crosses the last link behind the last gradient
            seconds += sum(self._carrying(_UPDATE_BYTES, back[:1], slowness).by_name().values())
        if in_flight * slowest < trip and len(ring) > 1:
            bottleneck = "each token's trip round the boards"
        if in_flight == streams and not self.workload.training:  # no text is queued behind another
            laps = math.ceil(texts / streams)
            seconds = laps * text_seconds(window, seconds / laps, min(texts, streams))
        console = texts * speeds.console_seconds(_CALL_CHARACTERS + window * _CHARACTERS_AN_ID)
        if console > seconds:
            seconds, bottleneck = console, "the console"
        return texts * window / seconds, bottleneck

    def _carrying(self, body: int | None, hops: Hops, slowness: Sequence[float]) -> Traffic:
        """Without a body, of an acknowledgement back along each hop. `slowness` is by board."""
        traffic = Traffic()
        for source, target in hops:
            if body is None:
                self._link.carry(0, target, source, traffic)
            else:
                self._link.carry(messages.BODY + body, source, target, traffic)
        for board in traffic.processors:
            traffic.processors[board] *= slowness[board]
        return traffic

    def _limits(
        self, token: Traffic, hops: Hops, back: Hops, slowness: Sequence[float]
    ) -> tuple[dict[str, float], float]:
        """The time that each processor and medium needs for a token, and one token's trip."""
        beats = Traffic()
        self._link.broadcast(_HEARTBEAT_BYTES, beats)
        beating = beats.by_name()
        trip = sum(token.by_name().values())
        period = max(*token.by_name().values(), trip / self.workload.in_flight)
        # A receiver acknowledges after some frames or after some time, whichever comes first.
        count = frame_count(messages.BODY + self._vector)
        acks = max(count / delivery.ACK_EVERY, 1 / math.ceil(delivery.ACK_DELAY_MS / 1000 / period))
        busy = Traffic()
        busy.add(token, 1)
        busy.add(self._carrying(None, hops, slowness), acks)
        busy.add(self._carrying(_UPDATE_BYTES, back, slowness), 1 / self._window)  # the update
        limits = {
            name: seconds / max(1 - beating.get(name, 0) * 1000 / messages.HEARTBEAT_MS, _LEAST_FREE)
            for name, seconds in busy.by_name().items()
        }
        # That extra work holds a token up as often as the token finds its board or medium busy.
        period = max(period, *limits.values())
        return limits, trip + sum(
            (limits[name] - own) * limits[name] / period for name, own in token.by_name().items()
        )
