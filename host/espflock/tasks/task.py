"""A model with its settings, and what text and rows have in common."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from espflock import defaults
from espflock.cluster import discovery, supervisor
from espflock.cluster.arrangement import arrange
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import connect, including_deployed
from espflock.cluster.loading import Loading
from espflock.cluster.where import Where
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter, check_targets, stored_rows
from espflock.models.model import Model
from espflock.models.reference.fixed import LOSS_ONE
from espflock.modes.deployed.update import Update
from espflock.modes.federated import reference
from espflock.modes.federated.boards import DeployedBoards, Federation, OnBoards
from espflock.modes.federated.clients import CHECKPOINT, EVALUATION, MOST_FILES_OF_DATA, Assignment, fitting
from espflock.modes.federated.interface import ClientData, Division, Masters, Score, Trainable
from espflock.modes.pipeline import loading_of
from espflock.progress import Observer
from espflock.runs.record import ADAPTER_FILE, ADAPTERS_FOLDER
from espflock.settings import Settings
from espflock.tasks.bases import base_names
from flockcore import adapters

Data = TypeVar("Data", bound=Sized)
Deploy = Callable[[Update], dict[str, Any]]

ALL = "all"  # the name of data that is not divided
MOST_CLIENTS = 4096  # each must have a weight in 14 bits


def read_adapter(path: FilePath | None, model: Model) -> Adapter | None:
    """`path` is an adapter file, or the folder of the run that made it."""
    if path is None:
        return None
    path = Path(path)
    if (path / ADAPTERS_FOLDER).is_dir() and not (path / ADAPTER_FILE).exists():
        raise UserError(
            f"{path} has an adapter for each client or expert. Give one of those in {path / ADAPTERS_FOLDER}."
        )
    return Adapter.load(path / ADAPTER_FILE if path.is_dir() else path, model)


@dataclass(frozen=True)
class Dataset(Generic[Data]):
    groups: dict[str, Data]  # to train on
    held_out: dict[str, Data]
    val_repeats: bool = False  # --val has data that older runs trained on


class Task(Trainable, Generic[Data]):
    """`given` are the user's settings, and `usual` the task's own defaults."""

    unit: str  # "tokens" or "rows"
    labels: Sequence[str] = ()  # a classifier's
    is_deployed = False  # the boards have the model and the data already
    _kept_by_adapter: tuple[str, ...]  # the settings that an earlier adapter fixes

    def __init__(
        self, model: Model, given: Mapping[str, Any], usual: Mapping[str, Any], observer: Observer
    ) -> None:
        self.model, self.name, self.observer, self._given = model, model.name, observer, given
        self._base, earlier = base_names(given), read_adapter(given.get("adapter"), model)
        self.earlier = earlier and dataclasses.replace(earlier, base=self._base)
        self._choose_settings(usual)

    def _choose_settings(self, usual: Mapping[str, Any]) -> None:
        given, earlier = self._given, self.earlier
        kept = {name: getattr(earlier, name) for name in self._kept_by_adapter if earlier}
        targets = {"targets": check_targets(given["targets"])} if "targets" in given else {}
        self.settings = Settings.chosen({**given, **targets}, usual, kept)
        self.mode = defaults.MODES[self.settings.mode]
        self.start_from(earlier or self.fresh())

    @abc.abstractmethod
    def read(self) -> Dataset[Data]:
        """The data that the settings name, with a part held out."""

    @abc.abstractmethod
    def divide(self, dataset: Dataset[Data], boards: int) -> Division:
        """Each client's data, and the held-out parts. Only an even split depends on the boards."""

    @abc.abstractmethod
    def evaluate(self, where: Where) -> dict[str, Any]:
        """The integer model's figures on the data, beside the float model's with the same adapter."""

    @abc.abstractmethod
    def deployment(self, bare: bool) -> Deploy:
        """Checks what needs no board. The rest depends on what the boards hold, so it is returned."""

    def change(self, **settings: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **settings)

    def fresh(self) -> Adapter:
        """An adapter that changes nothing."""
        return Adapter.fresh(self.model, self.settings.rank, self.settings.seed, self.settings.targets)

    def start_from(self, adapter: Adapter) -> None:
        self.start = adapter = dataclasses.replace(adapter, base=self._base)
        self._blobs = {at: blob for at in self.model.indices if (blob := adapter.blob(at))}
        self.parts = [len(adapters.masters_of(blob)) // 2 for blob in self._blobs.values()]

    def masters(self, adapter: Adapter) -> Masters:
        blobs = (adapter.blob(at) or b"" for at in self._blobs)
        return reference.from_bytes(b"".join(map(adapters.masters_of, blobs)))

    def adapter(self, masters: Masters) -> Adapter:
        blobs = {at: bytearray(blob) for at, blob in self._blobs.items()}
        for blob, part in zip(blobs.values(), np.split(masters, np.cumsum(self.parts)[:-1]), strict=True):
            adapters.masters_of(blob)[:] = stored_rows(part)
        return self.start.with_blobs({at: bytes(adapters.seal(blob)) for at, blob in blobs.items()})

    def figures(self, *scores: Score) -> tuple[float, float | None]:
        """The mean loss, and a classifier's accuracy."""
        loss, right, units, *_ = Score.total(scores)
        return loss / LOSS_ONE / units, right / units if self.labels else None

    def merit(self, *scores: Score) -> tuple[float, float]:
        """Higher is better. For a classifier accuracy comes first, since that is what its owner sees."""
        loss, accuracy = self.figures(*scores)
        return accuracy or 0, -loss

    def comparison(self, **scores: Collection[Score]) -> dict[str, Any]:
        """Figures whose names end in each keyword, such as `loss_before`. Without scores, they are None."""
        found: dict[str, Any] = {}
        for when, each in scores.items():
            found[f"loss_{when}"], found[f"accuracy_{when}"] = self.figures(*each) if each else (None, None)
        return found

    @contextlib.contextmanager
    def federation(self, divide: Callable[[int], Division], where: Where) -> Iterator[Federation]:
        """Clients that are ready for rounds. `divide` gets the number of boards."""
        settings, alone, note = self.settings, self.mode.alone, self.observer.note
        if where.hand_split:
            raise UserError(
                "--split is for a language model's pipeline. Here each board holds the whole model. "
                "Leave it out."
            )
        if where.reference and self.is_deployed:
            raise UserError(
                "The rows that `learn` gave a board never leave it. Give a table, or leave out --reference."
            )
        if where.reference:  # unless it is told which boards it stands for, each client has one, all alike
            profiles = parse_boards(settings.boards) if settings.boards else []
            data = divide(len(profiles))
            times = [*map(self.unit_seconds, profiles)] or [1.0] * len(data[0])
            speeds = {f"reference {number}": each for number, each in enumerate(times)}
            yield reference.OnThePC(self, data, Assignment(speeds, [*data[0]], {}))
            return
        where = including_deployed(where) if self.is_deployed else where
        with connect(where, self.observer) as (cluster, found):
            boards = self._choose_boards(cluster, found, where)
            with supervisor.explained(cluster, found):
                linked = arrange(cluster, boards, where.baud, where.fast_radio)[0]
            data = divide(len(boards))
            named = {CHECKPOINT: settings.checkpoint_board, EVALUATION: settings.evaluation_board}
            speeds = {board.key: self.unit_seconds(board.profile) for board in boards}
            assignment = Assignment(speeds, [*data[0]], named, fixed=self.is_deployed)
            kind = DeployedBoards if self.is_deployed else OnBoards
            federation = kind(cluster, linked, self, data, assignment, alone, where)
            note(f"Found {len(boards)} {federation.source} board(s) for {len(data[0])} client(s).")
            yield federation

    def _choose_boards(self, cluster: Cluster, found: list[Board], where: Where) -> list[Board]:
        return fitting(self, discovery.usable(cluster, found), self.observer.note)

    def _whole_model(self, **trainee: object) -> Loading:
        loading = loading_of(self.model, self.start, self.model.indices, [])
        return dataclasses.replace(loading, settings=trainee)

    def _without_val(
        self, groups: Mapping[str, Data], without: Callable[[Data], Data], repeats: str
    ) -> dict[str, Data]:
        """What --val leaves to train on. `repeats` names the rest for a note, and may hold its number."""
        rest = {name: own for name, each in groups.items() if len(own := without(each))}
        note = self.observer.note
        if not rest:
            note("--val holds all the training data, so a part of that is held out in its place.")
        elif count := size_of(groups) - size_of(rest):
            note(f"{repeats.format(count)} that are in --val too are left out of training.")
            if emptied := groups.keys() - rest.keys():
                note(f"That leaves nothing to train on for: {', '.join(sorted(emptied))}.")
        return rest

    def _dealt(
        self, groups: dict[str, Data], boards: int, part: Callable[[Data, int, int], Data]
    ) -> dict[str, Data]:
        """Data without groups is dealt out evenly. `part` takes it, a client's number and their count."""
        asked, size = self.settings.client_count, size_of(groups)
        if empty := [name for name, own in groups.items() if not len(own)]:
            raise UserError(f"All the data of group {empty[0]} is held out too. Give it some of its own.")
        if len(groups) > 1 or self.settings.group or self.mode.alone:
            if asked not in (None, len(groups)):
                raise UserError(f"--clients is {asked}, but the data has {len(groups)} groups. Leave it out.")
            return groups
        count = min(max(boards, defaults.EVEN_CLIENTS), size) if asked is None else asked
        if not 1 <= count <= min(size, MOST_CLIENTS):
            raise UserError(f"--clients is {count}. Give a value from 1 to {min(size, MOST_CLIENTS):,}.")
        self.observer.note(f"With no --group, the data is dealt out evenly to {count} clients.")
        (data,) = groups.values()
        return {str(number + 1): part(data, number, count) for number in range(count)}

    def _division(
        self, clients: dict[str, ClientData], parts: dict[str, ClientData], whole: ClientData
    ) -> Division:
        """A client that tunes alone is judged on its own part of what is held out, or else on the whole."""
        if self.mode.alone:
            return clients, {name: parts.get(name, whole) for name in clients}
        return clients, parts if 0 < len(parts) <= MOST_FILES_OF_DATA else {ALL: whole}


def size_of(groups: Mapping[str, Sized]) -> int:
    return sum(map(len, groups.values()))
