"""What a mode is asked to plan for."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Job:
    model: Model  # an outline will do
    workload: Workload  # its `in_flight` is the most that a plain pipeline could have
    window: int | None = None  # the mean number of tokens in a window or a text, if not the context
    every_board: bool = False  # none may be left out
    prompt: int = 1  # the mean number of a text's tokens that are given
    temperature: float = 0
    weights: Weights | None = None
    experts: Experts | None = None

    @property
    def tokens(self) -> int:
        """In a window or a text, on average."""
        return self.window or self.workload.context

    def __getattr__(self, name: str) -> Any:  # TRANSITION
        if name == "shape":
            return self.model.shape
        raise AttributeError(name)


def _old_arguments(self: Job, *arguments: Any, _init: Any = Job.__init__, **named: Any) -> None:  # TRANSITION
    from espflock.models.quantise import as_model

    if arguments and isinstance(arguments[0], str):
        arguments = (as_model(arguments[1], arguments[0]), *arguments[2:])
    _init(self, *arguments, **named)


Job.__init__ = _old_arguments  # type: ignore[method-assign]
