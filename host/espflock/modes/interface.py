"""What a mode is asked to plan for, and what it offers.

Outside a `Job`, losses, rates and temperatures are the fixed-point ones.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from espflock.data.corpus import Window
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.experts import Experts
from espflock.models.language import LanguageModel
from espflock.models.model import Model
from espflock.models.reference.fixed import NO_LIMITS, Limits, Update
from espflock.progress import Observer

CHECKPOINT_S = 10  # the shortest pause between checkpoints, unless the user names one
READ_AHEAD = 2  # a mode has reported a step before it asks for the one so many later


@dataclass(frozen=True)
class Weights:
    """For a mode whose speed depends on what the model writes."""

    model: LanguageModel
    adapter: Adapter | None
    observer: Observer


@dataclass(frozen=True, eq=False)
class Job:
    model: Model  # an outline will do
    workload: Workload  # its `in_flight` is the most that a plain pipeline could have
    window: int | None = None  # the mean number of tokens in a window or a text, if not the context
    every_board: bool = False  # none may be left out
    prompt: int = 1  # the mean number of its tokens that are given
    batch: int = 1  # windows between updates
    least_context: int = 0  # that holds its pairs or prompts; advice names no shorter one
    has_own_rank: bool = False  # it goes on from an adapter, so advice names no other rank
    temperature: float = 0
    weights: Weights | None = None
    experts: Experts | None = None

    @property
    def tokens(self) -> int:
        """In a window or a text, on average."""
        return self.window or self.workload.context

    @property
    def writes(self) -> bool:
        """Each new token waits for the one before it."""
        return not self.workload.training and self.workload.in_flight == self.workload.streams

    @property
    def drawn(self) -> float:
        """The share of those after which the head draws or scores a token: of a prompt's, only the last."""
        return 1 - (self.prompt - 1) / self.tokens


@dataclass(frozen=True)
class Step:
    """One update, from the gradients of a batch of windows."""

    windows: Sequence[Window]
    weights: Sequence[int]  # Q8, for each window
    update: Update

    @property
    def positions(self) -> int:
        return sum(len(window.tokens) - 1 for window in self.windows)


class Learned(NamedTuple):
    loss: int  # summed over the step's targets, before its update
    squares: tuple[int, int]  # the gradient's squared length, and its exponent


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    count: int  # the most to write after them
    written: int = 0  # of those tokens, by the model before a failure
    is_wanted: Callable[[], bool] | None = None  # its text ends once this gives False, which it then stays
    resumes: bool = False  # it may use the keys and values that the last text has left

    def wanted(self) -> bool:
        return not self.is_wanted or self.is_wanted()

    def reusable(self, cached: Sequence[int]) -> int:
        """How many of its tokens need not be fed after those. Its last always is, for the logits."""
        pairs = zip(self.tokens[:-1], cached if self.resumes else (), strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    @property
    def given(self) -> Sequence[int]:
        return self.tokens[: len(self.tokens) - self.written]


@dataclass(frozen=True)
class Sampling:
    temperature: int
    seed: int
    end_tokens: Sequence[int]
    limits: Limits = NO_LIMITS


@dataclass(frozen=True)
class Checkpoints:
    save: Callable[[int, Adapter], None]  # takes the adapter after so many of the steps, once it is whole
    tokens: int  # in all the steps
    every_s: float | None  # None: as often as costs little
    after_failure: bool = False  # the first then comes soon, since another failure may


class Mode(Protocol):
    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        """Each window's summed loss, and the most likely id for each target."""

    def train(self, steps: Iterable[Step], checkpoints: Checkpoints) -> Iterator[Learned]: ...

    def consolidate(self, steps: Sequence[Step]) -> Adapter:
        """The adapter with its prior, with the importance that these steps add. They move no master."""

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """Each new id but an end token, after its prompt's number. The number also sets its chance."""

    def adapter(self) -> Adapter:
        """As training has left it."""

    def report(self) -> dict[str, Any]:
        """The plan and each board's statistics, for the run's record."""
