"""What a mode is asked to plan for."""

from dataclasses import dataclass

from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.experts import Experts
from espflock.models.language import LanguageModel
from espflock.models.model import Model
from espflock.progress import Observer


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
