"""What rounds ask of the boards, or of the reference in their place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from espflock.cluster.recovery import Failure

Masters = NDArray[np.int16]  # all of an adapter's, in the order that a board holds them


@dataclass(frozen=True)
class ClientData:
    """A client's data, or a part of what is held out."""

    examples: int  # rows, or windows
    units: int  # rows, or tokens
    file: bytes | None  # None: it lies on a deployed board, and the PC never sees it
    key: Any  # a file's name; or of a board's own rows, each class's first and their numbers


class Turn(NamedTuple):
    """A client's work in a round."""

    seed: int
    first: int  # its batches in earlier rounds
    batches: int


class Outcome(NamedTuple):
    batches: int  # fewer than in its turn, if its board was late
    loss: int  # summed, in Q12 nats
    units: int
    milliseconds: int


class Score(NamedTuple):
    loss: int
    right: int
    units: int
    right_by_class: Sequence[int] = ()  # of a classifier
    rows_by_class: Sequence[int] = ()
    answers_by_class: Sequence[int] = ()  # how often it gave each label


class Seat(NamedTuple):
    board: str
    unit_s: float  # for a token or a row, by its profile


class Federation(Protocol):
    """Any method but `recover` may raise Failure. After `recover`, the work begins again with `prepare`."""

    def prepare(self, masters: Masters) -> None:
        """Afterwards, every board holds these masters and its clients' data."""

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        """Other data for some of the same clients, from the next `prepare` on."""

    def recover(self, failure: Failure) -> None:
        """Raises RunError if the policy gives up."""

    def seats(self) -> dict[str, Seat]:
        """By client, for those that have a live board."""

    def train(
        self, turns: Mapping[str, Turn], rate: int, *, falls: bool = False, waits: bool = False
    ) -> dict[str, Outcome]:
        """Unless it `waits`, a late board is cut short, and a lost one's clients have no outcome.

        A rate that `falls` goes down to 0 over each turn, which is then a whole tuning: a classifier's ends
        with `Learner.shrink`.
        """

    def average(self, weights: Mapping[str, int]) -> tuple[Masters, dict[str, int]]:
        """The mean by Q14 weights, which every board then holds, and each client's distance from it."""

    def trained(self, client: str) -> Masters:
        """As its latest turn left them."""

    def score(self, parts: Sequence[str]) -> dict[str, Score]:
        """Of the masters that each part's board holds."""

    def roles(self) -> dict[str, str]: ...

    def seconds(self) -> float: ...

    def tally(self) -> dict[str, Any]:
        """Asks no board, so it cannot fail."""

    def report(self) -> dict[str, Any]: ...
