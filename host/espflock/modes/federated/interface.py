"""What rounds ask of a task, and of the boards or the reference in their place."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from espflock.cluster.loading import Loading
from espflock.cluster.planner import Offer
from espflock.cluster.recovery import Failure
from espflock.devices.profiles import Profile
from espflock.models.cost import Workload
from espflock.models.model import Model
from espflock.modes.federated.assignment import Assignment

Masters = NDArray[np.int16]  # all of an adapter's, in the order that a board holds them
Result = TypeVar("Result")


@dataclass(frozen=True)
class ClientData:
    """A client's data, or a part of what is held out."""

    examples: int  # rows, or windows
    units: int  # rows, or tokens
    file: bytes | None  # None: it lies on a deployed board, and the PC never sees it
    key: Any  # a file's name; or of a board's own rows, each class's first and their numbers
    source: Any = None  # what the file was made from, for the reference


Division = tuple[dict[str, ClientData], dict[str, ClientData]]  # the clients' data, and the held-out parts


class Turn(NamedTuple):
    """A client's work in a round."""

    seed: int
    first: int  # its batches in earlier rounds
    batches: int

    def rates(self, rate: int, falls: bool) -> Iterator[tuple[int, int]]:
        """Each batch's number and its rate."""
        for done in range(self.batches):
            yield self.first + done, rate * (self.batches - done) // self.batches if falls else rate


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

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        loss, right, units, *by_class = zip(*scores, strict=True)
        return cls(sum(loss), sum(right), sum(units), *(np.sum(each, axis=0).tolist() for each in by_class))


class Trainable(abc.ABC):
    """A model that each board holds whole. Its units are tokens or rows."""

    name: str
    model: Model
    workload: Workload
    batch: int  # windows or rows
    parts: list[int]  # its adapter's masters, by stage
    units_at_once: int  # a board is silent while it trains on so many
    can_be_split: bool  # in a pipeline

    def batch_units(self, data: ClientData) -> float:
        """The units in a batch of that data, on average."""
        return self.batch * data.units / data.examples

    def unit_seconds(self, profile: Profile) -> float:
        """An estimate of the time to train on one."""
        return Offer(profile, 0).seconds(self.model.cost(self.workload))

    @abc.abstractmethod
    def heap_bytes(self) -> int: ...

    @abc.abstractmethod
    def loading(self) -> Loading:
        """Its `settings` name the kind of trainee on the board, and what that is made from."""

    @abc.abstractmethod
    def train(
        self, masters: Masters, data: ClientData, turn: Turn, rate: int, falls: bool
    ) -> tuple[Masters, Outcome]:
        """The reference for a board's turn. For `falls`, see `Federation.train`."""

    @abc.abstractmethod
    def score(self, masters: Masters, data: ClientData) -> Score:
        """The reference for a board's score."""


class Federation(Protocol):
    """Any method but `recover` may raise Failure. After `recover`, the work begins again with `prepare`."""

    source: str
    assignment: Assignment  # of the clients that have a live board
    clients: dict[str, ClientData]
    held_out: dict[str, ClientData]

    @property
    def samples(self) -> Sequence[dict[str, Any]]: ...

    def prepare(self, masters: Masters) -> None:
        """Afterwards, every board holds these masters and its clients' data."""

    def use(self, clients: Mapping[str, ClientData], held_out: Mapping[str, ClientData]) -> None:
        """Other data for some of the same clients, from the next `prepare` on."""

    def recover(self, failure: Failure) -> None:
        """Raises RunError if the policy gives up."""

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

    def seconds(self) -> float: ...

    def tally(self) -> dict[str, Any]:
        """Asks no board, so it cannot fail."""

    def report(self) -> dict[str, Any]: ...


def persist(federation: Federation, masters: Masters, work: Callable[[], Result]) -> Result:
    """Does the work on boards that hold these masters, and again after each failure."""
    while True:
        try:
            federation.prepare(masters)
            return work()
        except Failure as failure:
            federation.recover(failure)


def score_held_out(federation: Federation, masters: Masters) -> dict[str, Score]:
    return persist(federation, masters, lambda: federation.score(list(federation.held_out)))
