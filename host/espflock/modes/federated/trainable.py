"""A model as rounds see it: an adapter that is one run of masters, and what a board needs to train it."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from espflock.cluster.upload import key_of
from espflock.devices.profiles import Profile
from espflock.models.adapter import Adapter
from espflock.modes.federated import averaging
from espflock.modes.federated.interface import ClientData, Masters, Score
from flockcore import formats

Held = list[tuple[int, str, str | None]]  # each stage's number, and the keys of its weights and its adapter
ROUND_BYTES = 13_000  # of heap: the modules for rounds, and the pieces of an average
_MASTERS = slice(formats.ADAPTER_START, -4)  # of a blob


class Trainee(Protocol):
    """The reference for a board's trainee."""

    def step(self, seed: int, number: int, rate: int) -> tuple[int, int]:
        """The summed loss before the update, and the batch's tokens or rows."""

    def score(self) -> Score: ...

    def masters(self, is_whole_tuning: bool) -> Masters: ...


class Loading(NamedTuple):
    files: list[bytes]
    held: Held  # for the board to load before it makes its trainee
    context: int
    settings: list[object]  # the kind of trainee, and what it is made from


class Trainable(abc.ABC):
    """`batch` counts windows or rows."""

    unit: str  # "tokens" or "rows"
    labels: Sequence[str] = ()  # a classifier's

    def __init__(self, name: str, start: Adapter, batch: int) -> None:
        self.name, self.batch, self._start = name, batch, start
        self._blobs = {index: blob for index in range(len(start.model.stages)) if (blob := start.blob(index))}
        self.parts = [len(blob[_MASTERS]) // 2 for blob in self._blobs.values()]  # masters, by stage
        self.start = self.masters(start)

    def masters(self, adapter: Adapter) -> Masters:
        return averaging.from_bytes(b"".join((adapter.blob(index) or b"")[_MASTERS] for index in self._blobs))

    def adapter(self, masters: Masters) -> Adapter:
        parts = np.split(masters, np.cumsum(self.parts)[:-1])
        blobs = {
            index: blob[: formats.ADAPTER_START] + averaging.to_bytes(part)
            for (index, blob), part in zip(self._blobs.items(), parts, strict=True)
        }
        return self._start.with_blobs({index: blob + formats.checksum(blob) for index, blob in blobs.items()})

    def read(self, path: Path) -> Masters:
        return self.masters(Adapter.load(path, self._start.model))

    def batch_units(self, share: ClientData) -> float:
        """The tokens or rows in a batch of that data, on average."""
        return self.batch * share.units / share.examples

    def stage_files(self) -> list[bytes]:
        return [stage.blob() for stage in self._start.model.stages] + list(self._blobs.values())

    def held(self) -> Held:
        return [
            (index, key_of(stage.blob()), key_of(self._blobs[index]) if index in self._blobs else None)
            for index, stage in enumerate(self._start.model.stages)
        ]

    @abc.abstractmethod
    def trainee(self, masters: Masters, share: ClientData) -> Trainee: ...

    @abc.abstractmethod
    def unit_seconds(self, profile: Profile) -> float:
        """An estimate of the time to train on one token or row."""

    @abc.abstractmethod
    def heap_bytes(self) -> int: ...

    @abc.abstractmethod
    def loading(self) -> Loading: ...
