"""A model and its data, opened for rounds and divided among clients."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from espflock import defaults
from espflock.api.pretraining import rows_for
from espflock.data.corpus import Corpus
from espflock.data.rows import TABLE_OVERLAP, Rows
from espflock.data.sheet import MissingColumnError
from espflock.data.shuffling import shuffled
from espflock.errors import UserError
from espflock.models import router
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import Classifier, is_classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.experts import MOST_EXPERTS
from espflock.modes.federated import deployed
from espflock.modes.federated.assignment import MOST_FILES_OF_DATA
from espflock.modes.federated.interface import ClientData
from espflock.modes.federated.rows import RowsModel
from espflock.modes.federated.text import TextModel, share_of
from espflock.modes.federated.trainable import Trainable
from espflock.modes.opened import Model, base_of, read_adapter
from espflock.modes.session import choose_context
from espflock.progress import Observer
from espflock.training import text_groups
from espflock.training.recipe import Recipe, choose_recipe

Shares = dict[str, ClientData]

VAL_IS_ALL = "--val holds all the training data, so a part of that is held out in its place."

_ALL = "all"
_MOST_CLIENTS = 4096  # each must have a weight in 14 bits
_MOST_TOKENS = 200_000  # of a client, on flash: hours of a board's work
_ONLY_FOR_TEXT = ("tokenizer", "context", "preset", "targets", "batch", "weight_decay", "clip", "ewc")


@dataclass(frozen=True)
class Inputs:
    model: str
    data: str | None = None  # None: the rows that `learn` gave deployed boards
    mode: str = "federated"
    group: str | None = None
    client_count: int | None = None  # for data without groups
    val: str | None = None
    adapter: str | None = None
    tokenizer: str | None = None
    trust_tokenizer: bool = False
    context: int | None = None
    preset: str | None = None
    aggregate: str | None = None
    boards: str | None = None  # that --reference stands for
    checkpoint_board: str | None = None
    evaluation_board: str | None = None
    more_data: Sequence[str] = ()  # further texts, each a group like the first
    learned_rows: deployed.Counts | None = None  # those that deployed boards had when the run began

    @property
    def is_alone(self) -> bool:
        return defaults.mode_named(self.mode).alone


class Study(abc.ABC):
    """All that is read and checked before a board is asked."""

    model: Trainable
    recipe: Recipe
    val_repeats = False  # training data that older runs trained on

    def __init__(self, inputs: Inputs, observer: Observer) -> None:
        self.inputs, self._observer = inputs, observer

    @abc.abstractmethod
    def divide(self, boards: int) -> tuple[Shares, Shares]:
        """Each client's data, and the held-out parts. Only an even split depends on the boards."""

    def _even_count(self, groups: Mapping[str, Sized], boards: int) -> int | None:
        """The number of clients to deal the data out to, if it has no groups."""
        asked = self.inputs.client_count
        if empty := [name for name, own in groups.items() if not len(own)]:
            raise UserError(f"All the data of group {empty[0]} is held out too. Give it some of its own.")
        if len(groups) > 1 or self.inputs.group or self.inputs.is_alone:
            if asked not in (None, len(groups)):
                raise UserError(f"--clients is {asked}, but the data has {len(groups)} groups. Leave it out.")
            return None
        size = sum(map(len, groups.values()))
        count = min(max(boards, defaults.EVEN_CLIENTS), size) if asked is None else asked
        if not 1 <= count <= min(size, _MOST_CLIENTS):
            raise UserError(f"--clients is {count}. Give a value from 1 to {min(size, _MOST_CLIENTS):,}.")
        self._observer.note(f"With no --group, the data is dealt out evenly to {count} clients.")
        return count

    def _note_emptied(self, groups: Collection[str]) -> None:
        if groups:
            self._observer.note(f"That leaves nothing to train on for: {', '.join(sorted(groups))}.")

    def _own_parts(self, clients: Sequence[str], held_out: Shares, whole: ClientData) -> Shares:
        """A client that tunes alone is judged on its own part, or else on all."""
        if self.inputs.is_alone:
            return {name: held_out.get(name, whole) for name in clients}
        return held_out if 0 < len(held_out) <= MOST_FILES_OF_DATA else {_ALL: whole}


def open_study(
    inputs: Inputs, options: Mapping[str, Any], observer: Observer, trained_on: str | None = None
) -> Study:
    """`options` are fields of `Recipe`. One that is None has its default. For `trained_on`, see `Model`."""
    if is_classifier(inputs.model):
        return RowsStudy(inputs, options, observer)
    return TextStudy(inputs, options, observer, trained_on or base_of(inputs.adapter))


class TextStudy(Study):
    def __init__(
        self, inputs: Inputs, options: Mapping[str, Any], observer: Observer, trained_on: str | None
    ) -> None:
        if inputs.data is None:
            raise UserError("A language model needs text to learn from. Give MODEL and DATA.")
        if options.get("ewc") or inputs.preset == "continual":
            raise UserError(f"EWC is not available in --mode {inputs.mode}. Use --mode pipeline.")
        opened = Model.open(inputs.model, inputs.tokenizer, inputs.trust_tokenizer, trained_on)
        for note in opened.notes:
            observer.note(note)
        name, quantised = opened.loaded.name, opened.quantised
        context = choose_context(name, quantised.shape, inputs.context)
        super().__init__(dataclasses.replace(inputs, context=context), observer)
        earlier = opened.read_adapter(inputs.adapter)
        self.recipe = recipe = choose_recipe(inputs.preset, options, earlier)
        start = earlier or Adapter.fresh(quantised, recipe.rank, recipe.seed, recipe.targets)
        self.model = TextModel(
            name, quantised, start, context, recipe.batch, recipe.weight_decay, recipe.clip
        )
        paths = [Path(path) for path in (inputs.data, *inputs.more_data)]
        if len(paths) > 1 and inputs.group:
            raise UserError("Each of several texts is a group. Leave out --group.")
        reader = opened.reader(context, observer, inputs.group)
        groups = text_groups.read(paths, reader, _MOST_CLIENTS)
        if inputs.mode == "experts":
            _check_experts(len(groups), inputs)
        val = None if inputs.val is None else reader.read(inputs.val)
        self._groups = {name: rest for name, each in groups.items() if val and (rest := each.without(val))}
        if not (val and self._groups):
            if val:
                self.val_repeats = True
                observer.note(VAL_IS_ALL)
            self._groups, self._held_out = text_groups.hold_out(groups, recipe.seed, observer.note)
        else:
            self._held_out = {_ALL: val}
            if sum(map(len, self._groups.values())) < sum(map(len, groups.values())):
                observer.note("Examples that are in --val too are left out of training.")
            self._note_emptied(groups.keys() - self._groups.keys())

    def divide(self, boards: int) -> tuple[Shares, Shares]:
        groups = self._groups
        if count := self._even_count(groups, boards):
            (corpus,) = groups.values()
            groups = {str(number + 1): corpus[number::count] for number in range(count)}
        groups = text_groups.balance(groups, self.inputs.is_alone, self._observer.note)
        chosen = {name: [each[at] for at in self._kept(name, each)] for name, each in groups.items()}
        clients = {name: share_of(windows) for name, windows in chosen.items()}
        held_out = {name: share_of(each) for name, each in self._held_out.items()}
        whole = share_of([window for each in self._held_out.values() for window in each])
        return clients, self._own_parts(list(clients), held_out, whole)

    def router(self) -> router.Table:
        seed, texts = self.recipe.seed, self._groups.values()
        return router.build([[each[at].tokens for at in _sample(each, seed)] for each in texts])

    def _kept(self, name: str, corpus: Corpus) -> Sequence[int]:
        if len(places := _sample(corpus, self.recipe.seed)) < len(corpus):
            self._observer.note(f"Client {name} gets a sample of its text: about {_MOST_TOKENS:,} tokens.")
        return places


def _sample(corpus: Corpus, seed: int) -> Sequence[int]:
    count = math.ceil(len(corpus) * _MOST_TOKENS / corpus.positions)
    return range(len(corpus)) if count >= len(corpus) else shuffled(len(corpus), "sample", seed)[:count]


def _check_experts(count: int, inputs: Inputs) -> None:
    if not 2 <= count <= MOST_EXPERTS:
        raise UserError(
            f"--mode experts takes 2 to {MOST_EXPERTS} texts, one for each expert, and there are {count}. "
            "Give several files, a folder of them, or --group."
        )
    if inputs.val is not None:
        raise UserError("Each expert is judged on a part of its own text. Leave out --val.")


class RowsStudy(Study):
    model: RowsModel

    def __init__(self, inputs: Inputs, options: Mapping[str, Any], observer: Observer) -> None:
        super().__init__(inputs, observer)
        classifier = Classifier.load(inputs.model)
        self.quantised = quantised = quantise_classifier(classifier)
        given = {name: value for name, value in options.items() if value is not None}
        for name in _ONLY_FOR_TEXT:
            value = given.get(name, getattr(inputs, name, None))
            if (tuple(value) if isinstance(value, list) else value) not in (
                None,
                getattr(Recipe, name, None),
            ):
                raise UserError(f"--{name.replace('_', '-')} is for language models. Leave it out.")
        if inputs.mode == "experts" or inputs.more_data:
            raise UserError("A classifier takes one table or folder, with --mode local or --mode federated.")
        if inputs.data is None and (inputs.mode == "local" or inputs.group or inputs.client_count):
            raise UserError("--mode local, --group and --clients are for a table. Give one after MODEL.")
        earlier = read_adapter(inputs.adapter, quantised)
        rank = earlier.rank if earlier else defaults.CLASSIFIER_RANK
        usual = {"tokens": None, "rank": rank, "rate": defaults.CLASSIFIER_RATES[inputs.mode], "patience": 0}
        self.recipe = recipe = Recipe(**usual | given)  # type: ignore[arg-type]
        if earlier and recipe.rank != rank:
            raise UserError(f"The earlier adapter has rank {rank}, and keeps it. Leave out --rank.")
        start = earlier or Adapter.fresh(quantised, recipe.rank, recipe.seed)
        self.model = RowsModel(quantised, start, deployed=inputs.data is None)
        self.has_rank = bool(earlier or "rank" in given)
        window = classifier.window
        self.overlap = (window.length - 1) // window.hop if window else TABLE_OVERLAP
        self.held_out = None if inputs.val is None else self._read_held_out(inputs.val)
        self._groups: dict[str, Rows] = {}
        if inputs.data is not None:
            rows = rows_for(classifier, inputs.data, inputs.group, observer)
            if (count := len(set(rows.groups.tolist()))) > _MOST_CLIENTS:
                raise UserError(
                    f"There are {count:,} groups, and the limit is {_MOST_CLIENTS:,}. Merge some."
                )
            if self.held_out is not None:
                rows = self._without_held_out(rows, self.held_out)
            if self.held_out is None:
                rows, self.held_out = rows.hold_out(recipe.seed)
            self._groups = rows.by_group()

    def _without_held_out(self, rows: Rows, held_out: Rows) -> Rows:
        """Rows are compared as a board reads them, in single precision. Their labels may differ."""
        with np.errstate(over="ignore"):
            values = np.concatenate([rows.values, held_out.values]).astype(np.float32) + np.float32(0)
        own, held = np.split(np.unique(values, axis=0, return_inverse=True)[1].ravel(), [len(rows)])
        repeated = np.isin(own, held)
        self.val_repeats = bool(repeated.any())
        if repeated.all():
            self._observer.note(VAL_IS_ALL)
            self.held_out = None
            return rows
        rest = rows[~repeated]
        if repeated.any():
            self._observer.note(f"{repeated.sum():,} row(s) that are in --val too are left out of training.")
        self._note_emptied(rows.places().keys() - rest.places().keys())
        return rest

    def _read_held_out(self, path: str) -> Rows:
        """It needs no groups."""
        with contextlib.suppress(MissingColumnError):
            return rows_for(self.quantised.source, path, self.inputs.group, self._observer)
        return rows_for(self.quantised.source, path, None, self._observer)

    def take_rank(self, rank: int) -> None:
        """That of deployed boards."""
        if rank != self.recipe.rank:
            self.recipe = dataclasses.replace(self.recipe, rank=rank)
            self.model = RowsModel(
                self.quantised, Adapter.fresh(self.quantised, rank, self.recipe.seed), True
            )

    def divide_learned(self, counts: deployed.Counts) -> tuple[Shares, Shares]:
        """With --val, that judges the rounds. Each board's own held-out rows still judge the result."""
        self.inputs = dataclasses.replace(self.inputs, learned_rows=self.inputs.learned_rows or counts)
        clients, held_out = deployed.divide(self.inputs.learned_rows or {}, self.overlap)
        if self.held_out:
            held_out = {_ALL: self.model.share_of(self.held_out)}
        if not (clients and held_out):
            raise UserError(
                f"The boards have learned {sum(map(sum, counts.values()))} rows, which is too few to train "
                f"on and to test. Give `learn` at least {self.overlap + deployed.HELD_OUT_SHARE} of a label."
            )
        return clients, held_out

    def divide(self, boards: int) -> tuple[Shares, Shares]:
        assert self.held_out is not None
        groups = self._groups
        if count := self._even_count(groups, boards):
            (rows,) = groups.values()
            order = shuffled(len(rows), "clients", self.recipe.seed)
            groups = {str(number + 1): rows[sorted(order[number::count])] for number in range(count)}
        clients = {name or _ALL: self.model.share_of(rows) for name, rows in groups.items()}
        parts = self.held_out.by_group() if self.inputs.group else {}
        held_out = {name: self.model.share_of(rows) for name, rows in parts.items()}
        return clients, self._own_parts(list(clients), held_out, self.model.share_of(self.held_out))
