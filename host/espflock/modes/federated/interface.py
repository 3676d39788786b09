"""What rounds ask of a task, and what they exchange with their clients."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from espflock.cluster.loading import Loading
from espflock.cluster.planner import Offer
from espflock.devices.profiles import Profile
from espflock.models.cost import Workload
from espflock.models.model import Model
from espflock.models.stages.spec import StageSpec
from espflock.models.store import Stored, store

Masters = NDArray[np.int16]  # all of an adapter's, in the order that a board holds them


class ClientData(NamedTuple):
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
    right: int  # rows, or pairs
    units: int
    right_by_class: Sequence[int] = ()  # of a classifier
    rows_by_class: Sequence[int] = ()
    answers_by_class: Sequence[int] = ()  # how often it gave each label
    pairs: int = 0  # among a language model's windows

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
    def heap_bytes(self) -> int:
        """With all weights in the heap."""

    @property
    def loaded_stages(self) -> Sequence[StageSpec]:
        """Those that a board loads for the rounds."""
        return self.model.stages

    def stored(self, offer: Offer) -> Stored:
        return store(self.loaded_stages, offer.profile.psram, self.heap_bytes() - offer.room)

    @property
    def file_bytes(self) -> int:
        return sum(stage.file_bytes() for stage in self.loaded_stages)

    def fits(self, offer: Offer) -> bool:
        return offer.holds(self.heap_bytes() - self.stored(offer).freed, self.file_bytes)

    @abc.abstractmethod
    def loading(self) -> Loading:
        """Its `settings` name the kind of trainee on the board, and what that is made from."""

    @abc.abstractmethod
    def train(
        self, masters: Masters, data: ClientData, turn: Turn, rate: int, falls: bool
    ) -> tuple[Masters, Outcome]:
        """The reference for a board's turn. For `falls`, see `OnThePC.train`."""

    @abc.abstractmethod
    def score(self, masters: Masters, data: ClientData) -> Score:
        """The reference for a board's score."""
