"""What a pipeline costs in memory and time."""

import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from espflock.cluster.links import (
    SHORT_ROOM,
    Link,
    Radio,
    Traffic,
    acknowledgements,
    frame_count,
    seconds_at_an_end,
)
from espflock.cluster.planner import Offer, Split, Stages
from espflock.devices import speeds
from espflock.models.cost import JOB_CALLS, RUN_CALLS, Cost, Work, Workload, buffer_bytes, list_bytes
from espflock.models.store import ALL_IN_THE_HEAP, FLASH_BLOCK, Stored, most_freed, piece_bytes, store
from espflock.modes import division
from espflock.modes.interface import Job
from flockcore import delivery, messages
from flockcore.formats import MAX_ROWS

Hops = list[tuple[int, int]]  # from board, to board

_WORKING_BYTES = 4700  # connections with their buffers, calls, and garbage between collections
_LOADING_BYTES = 10_000  # the loader, the call and the gaps that they leave, before any worker comes
_WORKER_BYTES = 2200  # its code and its objects
_TRAINING_BYTES = 1900  # the same, of one that trains
LEAD_CODE_BYTES = 2650  # of the jobs, which only a board with the embedding imports
_KEPT_TOGETHER = 16  # tokens' inputs, as in flock.modes.training
_ROOM_TO_KEEP = 0.5  # more than kept vectors take, since loading copies the long lists of their views
_MESSAGE_BYTES = 64  # headers of a queued chunk
BYTES_AN_ID = 12  # in a queued window: as JSON, then in a list
_HEARTBEAT_BYTES = messages.BODY + struct.calcsize(messages.HEARTBEAT_LAYOUT)
_CALL_CHARACTERS = 100  # on the console: a call or an answer without its ids, and an acknowledgement
_ACK_CHARACTERS = 24
_ANSWER_CHARACTERS = 40  # without its ids
_LINES_A_CALL = 3  # its answer, and an acknowledgement each way
_CHARACTERS_AN_ID = 6  # as JSON in base64
_BATCH_S = 0.2  # for which a board gathers generated ids
_LONE_CHUNK = 16  # which one board with ample memory takes, having no ring to fill
_AMPLE = 1 << 40  # bytes, for a board whose memory is no limit
_LONGEST_QUEUE_S = 0.065  # beyond which paced boards begin to resend
_QUIET_RADIO = 0.1  # the share of the time for which it sends
_KNEE = 8  # where the trip and the slowest board both set the limit, this adds 9%, as on paced boards
_LEAST_FREE = 0.01  # of a link that heartbeats alone would fill


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    speedup: float  # against one board of the quickest kind used, were its memory no limit
    bottleneck: str


def queued_windows(workload: Workload) -> int:
    """On the lead. One more is always on its way."""
    return max(workload.streams, 2) if workload.training else 2


def text_seconds(job: Job, lead: Offer, seconds: float, texts: int = 1) -> float:
    """For texts that take so long side by side: with their calls, and the ids that are sent at the end."""
    written = max(job.tokens - job.prompt + 1, 0)
    unsent = written if seconds < _BATCH_S else written * _BATCH_S / 2 / seconds
    calls = texts * (_CALL_CHARACTERS + job.prompt * _CHARACTERS_AN_ID)
    answers = texts * speeds.console_seconds(_ANSWER_CHARACTERS + unsent * _CHARACTERS_AN_ID)
    return speeds.console_input_seconds(calls, lead.profile) + seconds + answers


class Holding(NamedTuple):
    """How a board holds its stages."""

    heap_bytes: int
    file_bytes: int
    stored: Stored = ALL_IN_THE_HEAP  # the weights that each chunk reads from flash
    keeps: bool = False  # whole windows' vectors, so that it goes forward only once


def flash_seconds(size: float, pieces: Sequence[int], offer: Offer) -> float:
    """To read so many bytes of weights that lie in such pieces. A block's end divides a piece."""
    return speeds.flash_read_seconds(
        size, size * (len(pieces) / sum(pieces) + 1 / FLASH_BLOCK), offer.slowness
    )


class Passes(NamedTuple):
    """What a chunk does on its way round the ring."""

    forward: bool
    back: bool  # which includes going forward again, on a board that does not keep


FORWARD, BACK, BOTH = Passes(True, False), Passes(False, True), Passes(True, True)


class Flow(NamedTuple):
    """Of chunks that follow each other round the ring."""

    trip: float  # of one
    slowest: float  # its time at the bottleneck
    bottleneck: str
    boards: int

    def seconds(self, chunks: int, in_flight: int) -> float:
        """From an empty pipeline to an empty one."""
        laps, rest = divmod(chunks - 1, in_flight)
        lap = max(self.trip, in_flight * self.slowest)
        if min(in_flight, self.boards) > 1:  # a board that pauses holds up chunks that have no slack
            lap = _softly_longest(self.trip, in_flight * self.slowest)
        return self.trip + laps * lap + rest * self.slowest if chunks else 0

    def limit(self, in_flight: int) -> str:
        is_idle = in_flight * self.slowest < self.trip and self.boards > 1
        return "each token's trip round the boards" if is_idle else self.bottleneck


def _softly_longest(*seconds: float) -> float:
    return float(sum(each**_KNEE for each in seconds) ** (1 / _KNEE))


@functools.lru_cache(1024)
def _work(job: Job, offer: Offer, stage: int, passes: Passes, keeps: bool, ends_run: bool) -> Work:
    """For one token. Attention looks back over a window's real length, and its tokens share the update."""
    spec, workload = (
        job.model.stages[stage],
        dataclasses.replace(job.workload, context=job.tokens, keeps=keeps),
    )
    first = dataclasses.replace(workload, training=False)
    costs = (spec.cost(first), spec.cost(workload), spec.cost(workload, spec.list_output_calls))
    forward, whole, output = (cost.work(*offer.kernels, offer.profile.psram) for cost in costs)
    waits = workload.training and stage == job.model.indices[-1]  # the head, for the way back
    return Work(
        *(
            (passes.forward - passes.back) * once * (not waits) + passes.back * (total - ends_run * left_out)
            for once, total, left_out in zip(forward, whole, output, strict=True)
        )
    )


class PipelineCosts:
    def __init__(
        self,
        job: Job,
        link: Link,
        workload: Workload | None = None,
        extra: tuple[int, int] = (0, 0),
        may_keep: bool = True,
    ) -> None:
        """By default, one token is in flight. `extra` is the heap and flash that a mode adds to the lead."""
        self.model = model = job.model
        self.workload = workload = workload or job.workload.with_in_flight(1)
        self._job, self._link, self._window, self._extra = job, link, job.tokens, extra
        self._may_keep = may_keep
        self._vector = max(model.stages[stage].out_bytes for stage in set(model.alike))
        self._stage_cost = functools.cache(
            lambda stage, keeps: model.stages[stage].cost(dataclasses.replace(workload, keeps=keeps))
        )
        self._needs_of_alike = functools.cache(self._add_up)
        self._holdings: dict[tuple[Offer, Stages], Holding] = {}
        self._of_member = functools.cache(self._with_rows)
        self.ends = (model.indices[-1], 0)

    def _add_up(self, stages: Stages, keeps: bool) -> tuple[int, int]:
        cost, workload = Cost.together(self._stage_cost(stage, keeps) for stage in stages), self.workload
        queues = workload.in_flight * (workload.chunk * self._vector + _MESSAGE_BYTES)
        heap, files = cost.heap_bytes + queues + _WORKER_BYTES + _WORKING_BYTES, cost.file_bytes
        heap += _TRAINING_BYTES * workload.training
        if (
            workload.training and not keeps and len(stages) < len(self.model.stages)
        ):  # one run keeps its inputs
            step = _KEPT_TOGETHER // workload.chunk * workload.chunk
            sizes = [
                min(step, workload.context - at) * self._vector for at in range(0, workload.context, step)
            ]
            heap += workload.streams * (list_bytes(len(sizes)) + buffer_bytes(*sizes))
        if 0 in stages:
            ids = queued_windows(workload) * workload.context * BYTES_AN_ID
            heap, files = heap + ids + LEAD_CODE_BYTES + self._extra[0], files + self._extra[1]
        return max(heap, cost.heap_bytes + _LOADING_BYTES), files

    def most_in_flight(self, chunk: int, offers: Sequence[Offer], split: Split) -> float:
        """An acknowledgement queues for the radio behind all chunks. If it is late, they are sent again.

        Boards that compute for much longer than they send seldom queue at all.
        """
        if self._link.ordered:
            return math.inf
        self._link.carry(messages.BODY + chunk * self._vector, 0, 0, traffic := Traffic())
        sending = sum(traffic.media.values())
        slowest = max(self._computing(offers[board], stages, FORWARD, chunk, 1) for board, stages in split)
        return math.inf if len(split) * sending < _QUIET_RADIO * slowest else _LONGEST_QUEUE_S / sending

    def needs(self, stages: Stages, keeps: bool = False) -> tuple[int, int]:
        """Of heap, if all weights lie there, and of flash."""
        return self._needs_of_alike(tuple(sorted(map(self.model.alike.__getitem__, stages))), keeps)

    def heap_bytes(self, stages: Stages) -> int:
        return self.needs(stages)[0]

    def least_heap_bytes(self, stages: Stages) -> int:
        return self.heap_bytes(stages) - most_freed(
            [self.model.stages[each] for each in sorted(stages)], False
        )

    def file_bytes(self, stages: Stages) -> int:
        return self.needs(stages)[1]

    def holding(self, offer: Offer, stages: Stages) -> Holding:
        """Of a group, only its lead's."""
        if offer.members:
            return self.holdings(offer)[0]
        key = offer, tuple(map(self.model.alike.__getitem__, ordered := sorted(stages)))
        if key not in self._holdings:
            self._holdings[key] = self._hold(offer, tuple(ordered))
        return self._holdings[key]

    def holdings(self, lead: Offer) -> list[Holding]:
        """For each board of its group."""
        return [costs.holding(offer, self.ends) for offer, costs in self._members(lead)]

    def _members(self, lead: Offer) -> list[tuple[Offer, "PipelineCosts"]]:
        return [(each.offer, self._of_member(len(each.rows), len(lead.members))) for each in lead.members]

    def _with_rows(self, rows: int, members: int) -> "PipelineCosts":
        heap = self._extra[0] + division.heap_bytes(self.model, self.workload.chunk, members)
        extra = heap, self._extra[1]
        return PipelineCosts(division.job_with(self._job, rows), self._link, self.workload, extra, False)

    def _hold(self, offer: Offer, stages: Stages) -> Holding:
        """Weights stay on flash as far as the rest needs. With PSRAM, keeping windows may be worth more."""

        def with_flash(heap: float, keeps: bool) -> Holding:
            specs, (own, files) = [self.model.stages[each] for each in stages], self.needs(stages, keeps)
            excess = math.ceil(heap) - offer.room
            stored = store(specs, offer.profile.psram, excess) if files <= offer.flash else ALL_IN_THE_HEAP
            return Holding(own - stored.freed, files, stored, keeps and stored.freed >= excess)

        plain = with_flash(whole := self.heap_bytes(stages), False)
        if not (self.workload.training and offer.profile.psram and self._may_keep):
            return plain
        kept = self.needs(stages, True)[0]
        keeping = with_flash(kept + _ROOM_TO_KEEP * (kept - whole), True)
        if not (keeping.keeps and keeping.stored.freed):
            return keeping if keeping.keeps else plain
        chunk, drawn = self.workload.chunk, self._job.drawn
        return min(
            plain, keeping, key=lambda own: self._holding_seconds(offer, stages, own, BOTH, chunk, drawn)
        )

    def fits(self, offer: Offer, stages: Stages) -> bool:
        if offer.members:
            members = self._members(offer)
            return set(stages) == set(self.ends) and all(c.fits(each, stages) for each, c in members)
        is_addressable = 0 not in stages or self.model.stages[0].header.inner <= MAX_ROWS
        return is_addressable and offer.holds(*self.holding(offer, stages)[:2])

    def arrangements(self, offers: Sequence[Offer], lead: int | None = None) -> Iterator[Sequence[Offer]]:
        """As `division.arrangements` gives them."""
        holds_ends = functools.partial(self.fits, stages=self.ends)
        return division.arrangements(self.model, offers, self._link, holds_ends, lead)

    def seconds(self, offer: Offer, stages: Stages) -> float:
        """A board's time for a token, or infinity if the stages do not fit it."""
        if not self.fits(offer, stages):
            return math.inf
        passes = BOTH if self.workload.training else FORWARD
        chunk = self.workload.chunk
        computing = self._computing(offer, stages, passes, chunk, self._job.drawn) / chunk
        if len(stages) == len(self.model.stages):
            return computing
        link, size = self._link, messages.BODY + chunk * self._vector
        room = link.room(0, 1) if offer.profile.psram else SHORT_ROOM  # its neighbours are not known yet
        an_end = seconds_at_an_end(link, size, room) + acknowledgements(size, room) * link.frame_seconds
        return computing + 2 * sum(passes) * an_end * offer.slowness.frames / chunk

    def _console_seconds(self, offer: Offer) -> float:
        """Of the lead's processor, for the call that brings a window, or for the ids that it has written."""
        ids = self._job.prompt if self._job.writes else self._window
        characters = _CALL_CHARACTERS + ids * _CHARACTERS_AN_ID
        lines = frame_count(characters * 3 // 4) + _LINES_A_CALL
        reading = speeds.console_reading_seconds(characters, offer.profile, offer.slowness)
        return reading + lines * speeds.CONSOLE_LINE_S * offer.slowness.frames

    def _computing(self, offer: Offer, stages: Stages, passes: Passes, tokens: float, drawn: float) -> float:
        """For a chunk of so many tokens, of which the head takes the share `drawn`."""
        if not offer.members:
            return self._holding_seconds(
                offer, sorted(stages), self.holding(offer, stages), passes, tokens, drawn
            )
        slowest = max(c._computing(each, stages, passes, tokens, drawn) for each, c in self._members(offer))
        scored = tokens * max(drawn, 0) * (passes.back or not self.workload.training)
        ways = tokens * passes.forward, scored, scored * passes.back
        calls = Work(0, division.CALLS_A_TOKEN * sum(ways[1:]), 0)
        python = speeds.compute_seconds(calls, offer.profile, offer.slowness)
        return slowest + python + division.seconds(self.model, offer.members, self._link, *ways)

    def _holding_seconds(
        self,
        offer: Offer,
        stages: Sequence[int],
        holding: Holding,
        passes: Passes,
        tokens: float,
        drawn: float,
    ) -> float:
        """The stages are in the model's order."""
        _, _, stored, keeps = holding
        seconds, last = 0.0, self.model.indices[-1]
        runs = 1 + (0 in stages and len(stages) <= last)  # the lead has one at each end
        again = (0 in stages) if keeps else runs  # that go forward on the way back, as the head always does
        calls = RUN_CALLS * (runs * sum(passes) + again * passes.back) + JOB_CALLS * (0 in stages) * sum(
            passes
        )
        seconds += speeds.compute_seconds(Work(0, calls, 0), offer.profile, offer.slowness)
        for at, stage in enumerate(stages):
            ends_run = stage + 1 not in stages and not keeps
            work = _work(self._job, offer, self.model.alike[stage], passes, keeps, ends_run)
            count = tokens * max(drawn, 0) if stage == last else tokens
            # The weights are read once for the chunk, but for the rows of the embedding.
            read = work.weight_bytes * (readings := min(count, 1) if stage else count)
            saved = 2 * self.model.stages[stage].token_bytes * count * passes.back  # written, and read again
            instructions = work.instructions * count - work.decoding * (count - readings)
            spilled = work.spilled_bytes * count + work.reread_bytes * (count - readings)
            from_flash = 0.0  # a share, which passes through one buffer in the cache
            if stored.freed:
                holder = (
                    0 if stage == last and not self.model.stages[stage].layouts else at
                )  # of a tied table
                layouts = self.model.stages[stages[holder]].layouts
                pieces = piece_bytes(layouts.values(), offer.profile.psram)
                from_flash = stored.on_flash[holder] / sum(pieces)
                # Each row of an embedding brings its whole piece.
                size = read if stage else read / layouts["table"].row_bytes(offer.profile.psram) * pieces[0]
                seconds += flash_seconds(size * from_flash, pieces, offer)
            work = Work(instructions, work.calls * count, read * (1 - from_flash) + saved + spilled)
            seconds += speeds.compute_seconds(work, offer.profile, offer.slowness)
        return seconds

    def estimate(self, offers: Sequence[Offer], split: Split, texts: int = 1) -> Estimate:
        """For window after window, or for `texts` written on the workload's streams."""
        rate, bottleneck = self._rate(offers, split, texts)
        if len(split) == 1:
            return Estimate(rate, 1.0, bottleneck)
        return Estimate(rate, rate / self.quickest_alone(offers, split, texts), bottleneck)

    def quickest_alone(self, offers: Sequence[Offer], split: Split, texts: int = 1) -> float:
        """The rate of the split's quickest board by itself."""
        used = (dataclasses.replace(offers[board], capacity=_AMPLE, members=()) for board, _ in split)
        quickest = min(used, key=lambda offer: self._computing(offer, self.model.indices, FORWARD, 1, 1))
        return self.rate_alone(quickest, texts)

    def rate_alone(self, offer: Offer, texts: int = 1) -> float:
        """Of such a board with all stages in its heap, and with no other board's heartbeats."""
        workload = dataclasses.replace(self.workload.with_in_flight(1), chunk=_LONE_CHUNK)
        lone = PipelineCosts(self._job, Radio([offer.profile]), workload)
        return lone._rate(
            [dataclasses.replace(offer, capacity=_AMPLE, members=())], ((0, self.model.indices),), texts
        )[0]

    def _rate(self, offers: Sequence[Offer], split: Split, texts: int) -> tuple[float, str]:
        """Tokens a second, and what limits them."""
        job, workload, window = self._job, self.workload, self._window
        depth = workload.in_flight // workload.streams
        lead = offers[split[0][0]]
        given, answered = (
            (job.prompt, window - job.prompt + 1)
            if job.writes
            else (window, window * (not workload.training))
        )
        console = texts * max(  # each way
            speeds.console_input_seconds(_CALL_CHARACTERS + given * _CHARACTERS_AN_ID, lead.profile),
            speeds.console_seconds(_CALL_CHARACTERS + answered * _CHARACTERS_AN_ID),
        )

        def flow(passes: Passes, tokens: int, drawn: float) -> tuple[Flow, int]:
            chunks = math.ceil(tokens / workload.chunk)
            return self.flow(offers, split, passes, tokens / chunks if chunks else 1, drawn), chunks

        if job.writes:
            given = min(job.prompt, window) - 1
            (prompts, chunks), (singles, _) = flow(FORWARD, given, 0), flow(FORWARD, 1, 1)
            seconds, limit = 0.0, singles.limit(workload.streams)
            for first in range(0, texts, workload.streams):
                count = min(workload.streams, texts - first)
                seconds += prompts.seconds(chunks * count, depth * count)
                seconds += singles.seconds((window - given) * count, count)
            laps = math.ceil(texts / workload.streams)  # no text is queued behind another
            seconds = laps * text_seconds(job, lead, seconds / laps, min(texts, workload.streams))
        elif not workload.training:
            forward, chunks = flow(FORWARD, window, job.drawn)
            seconds, limit = forward.seconds(chunks, depth), forward.limit(depth)
        else:
            (forward, chunks), (back, _), (both, _) = (
                flow(each, window, job.drawn) for each in (FORWARD, BACK, BOTH)
            )
            seconds = alone = forward.seconds(chunks, depth) + back.seconds(chunks, depth)
            limit = back.limit(min(depth, chunks))
            if workload.streams > 1:  # but for a batch's first, windows go forward while others come back
                # Those overtake it, and the next window for its slot is sent only when it has been answered.
                in_a_slot = alone + (workload.streams - 1) * chunks * forward.slowest + console
                overlapping = _softly_longest(chunks * both.slowest, in_a_slot / workload.streams)
                seconds = (alone + (job.batch - 1) * min(overlapping, alone)) / job.batch
        if console > seconds:
            seconds, limit = console, "the console"
        return texts * window / seconds, limit

    def flow(
        self, offers: Sequence[Offer], split: Split, passes: Passes, tokens: float, drawn: float
    ) -> Flow:
        """Of chunks of so many tokens."""
        ring = [board for board, _ in split]
        onward = list(itertools.pairwise([*ring, ring[0]])) if len(ring) > 1 else []
        hops = onward * passes.forward + [(target, source) for source, target in onward] * passes.back
        slowness = [offer.slowness.frames for offer in offers]
        size = round(tokens * self._vector)
        chunk = self._carrying(size, hops, slowness)
        chunk.processors[ring[0]] += (
            self._console_seconds(offers[ring[0]]) * tokens / self._window * passes.forward
        )
        for board, stages in split:
            chunk.processors[board] += self._computing(offers[board], stages, passes, tokens, drawn)
        limits, trip = self._limits(chunk, size, hops, slowness, self._reporting(offers, ring[0]))
        bottleneck = max(limits, key=limits.__getitem__)
        return Flow(trip, limits[bottleneck], bottleneck, len(ring))

    def _reporting(self, offers: Sequence[Offer], lead: int) -> Traffic:
        """From one heartbeat to the next: all boards' heartbeats, and the lead's batches of written ids."""
        traffic, offer = Traffic(), offers[lead]
        self._link.broadcast(_HEARTBEAT_BYTES, traffic)
        batches = self._job.writes * self.workload.streams * messages.HEARTBEAT_MS / 1000 / _BATCH_S
        reading = speeds.console_reading_seconds(_ACK_CHARACTERS, offer.profile, offer.slowness)
        traffic.processors[lead] += batches * (reading + 2 * speeds.CONSOLE_LINE_S * offer.slowness.frames)
        return traffic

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
        self, chunk: Traffic, size: int, hops: Hops, slowness: Sequence[float], beats: Traffic
    ) -> tuple[dict[str, float], float]:
        """The time that each processor and medium needs for a chunk of that size, and its trip."""
        beating = beats.by_name()
        trip = sum(chunk.by_name().values())
        period = max(*chunk.by_name().values(), trip / self.workload.in_flight)
        # A receiver acknowledges after some frames or after some time, whichever comes first.
        room = min((self._link.room(*hop) for hop in hops), default=SHORT_ROOM)
        acks = max(
            acknowledgements(messages.BODY + size, room), 1 / math.ceil(delivery.ACK_DELAY_MS / 1000 / period)
        )
        busy = Traffic()
        busy.add(chunk, 1)
        busy.add(self._carrying(None, hops, slowness), acks)
        limits = {
            name: seconds / max(1 - beating.get(name, 0) * 1000 / messages.HEARTBEAT_MS, _LEAST_FREE)
            for name, seconds in busy.by_name().items()
        }
        # That extra work holds a chunk up as often as the chunk finds its board or medium busy.
        period = max(period, *limits.values())
        return limits, trip + sum(
            (limits[name] - own) * limits[name] / period for name, own in chunk.by_name().items()
        )
