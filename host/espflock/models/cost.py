"""What stages take of a board's heap, flash and time. Tests compare each with the real firmware's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from espflock.defaults import TARGETS
from espflock.errors import UserError, check_range
from espflock.models.adapter import MAX_RANK, Adapter, check_rank
from flockcore.formats import MAX_CONTEXT

BLOCK = 32  # bytes. Data is counted on the 64-bit interpreter, whose objects are the larger.
WORD = 4  # of a record or a sequence
ENTRY = 16  # of an object that a record holds: in the sequencer's list, and among its addresses

# Python's work around a run of stages, as so many calls: on any board, and more where a job feeds it.
RUN_CALLS, JOB_CALLS = 12, 20
GUESS_CALLS = 18  # likewise for a guess: 27,000 counted instructions to make it, and half that to check it

_MAX_STREAMS = 1000


@dataclass(frozen=True)
class Workload:
    context: int
    in_flight: int  # chunks, over all streams
    streams: int  # texts, or windows of a batch, that have keys and values at once
    rank: int  # 0 for no adapter
    training: bool
    targets: tuple[str, ...] = TARGETS
    has_prior: bool = False  # the adapter comes with a prior and its importance
    chunk: int = 1  # the most tokens that cross a link and a matrix together
    keeps: bool = False  # of one board in training: it saves whole windows' vectors, and goes forward once
    penalises: bool = False  # repetition, for which the head goes through the ids of each text

    def __post_init__(self) -> None:
        if not 1 <= self.context <= MAX_CONTEXT:
            raise UserError(f"The context is {self.context}. Choose one from 1 to {MAX_CONTEXT}.")
        if self.rank:
            check_rank(self.rank)

    @classmethod
    def for_training(cls, context: int, rank: int) -> Self:
        check_range("--rank", rank, 1, MAX_RANK)
        return cls(context, in_flight=context, streams=1, rank=rank, training=True)

    @classmethod
    def for_generating(cls, context: int, rank: int, streams: int) -> Self:
        """A stream has one new token in flight, since each waits for the one before."""
        check_range("The number of streams", streams, 1, _MAX_STREAMS)
        check_range("--rank", rank, 0, MAX_RANK)
        return cls(context, in_flight=streams, streams=streams, rank=rank, training=False)

    @property
    def forward_passes(self) -> int:
        return 1 + (self.training and not self.keeps)

    def with_adapter(self, adapter: Adapter | None) -> Self:
        if adapter is None:
            return self
        return replace(self, rank=adapter.rank, targets=adapter.targets, has_prior=bool(adapter.prior))

    def summary(self) -> dict[str, Any]:
        shared = {key: value for key, value in vars(self).items() if key not in ("keeps", "penalises")}
        return {"anchored" if key == "has_prior" else key: value for key, value in shared.items()}

    def with_in_flight(self, in_flight: int) -> Self:
        """Streams that are not in flight wait their turn, and take no memory."""
        return replace(self, in_flight=in_flight, streams=min(self.streams, in_flight))


class Work(NamedTuple):
    instructions: float  # inside kernels and the sequencer
    calls: float  # from Python
    weight_bytes: float  # of base matrices, read
    decoding: float = 0  # those of the instructions that, like that reading, serve a whole chunk
    spilled_bytes: float = 0  # of decoded pieces that are too long for the cache, which each token reads
    reread_bytes: float = 0  # of other pieces that are as long, which a chunk's later tokens read again


@dataclass(frozen=True)
class Cost:
    """Of some stages on one board."""

    own_bytes: int  # of heap
    shared: Mapping[str, int]  # by name, heap that a board's stages share: the largest claim counts
    code: Mapping[str, int]  # heap that the firmware's modules keep once a plan has loaded, on 32 bits
    file_bytes: int  # with the adapter's
    works: tuple[Callable[[str, str, bool], Work], ...]  # of each stage

    @property
    def data_bytes(self) -> int:
        """What loading them allocates, at most."""
        return self.own_bytes + sum(self.shared.values())

    @property
    def heap_bytes(self) -> int:
        return self.data_bytes + sum(self.code.values())

    def work(self, architecture: str, tier: str, psram: bool = False) -> Work:
        """For one token by itself, at the mean position: forward once or twice, and in training back."""
        return Work(*map(sum, zip(*(work(architecture, tier, psram) for work in self.works), strict=True)))

    @classmethod
    def together(cls, stages: Iterable["Cost"]) -> "Cost":
        costs = list(stages)
        shared: dict[str, int] = {}
        code: dict[str, int] = {}
        for cost in costs:
            code |= cost.code
            for name, size in cost.shared.items():
                shared[name] = max(size, shared.get(name, 0))
        own = sum(cost.own_bytes for cost in costs) + list_bytes(len(costs)) * bool(costs)
        works = tuple(work for cost in costs for work in cost.works)
        return cls(own, shared, code, sum(cost.file_bytes for cost in costs), works)


def buffer_bytes(*sizes: int) -> int:
    return sum(ENTRY + BLOCK + size + -size % BLOCK for size in sizes)


def sequence_bytes(items: int) -> int:
    return WORD * (items + bool(items))


def list_bytes(items: int) -> int:
    """It doubles as it grows."""
    return BLOCK + 8 * max(4, 1 << (items - 1).bit_length())
