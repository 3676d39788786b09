"""Examples as weighted windows of token ids, and the part of them that is held out."""

import functools
import hashlib
import itertools
import math
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from espflock.data.encoding import Alphabet, Tokenizer, encode_after
from espflock.data.examples import Example, read_examples
from espflock.data.layouts import Columns
from espflock.data.notes import shortened
from espflock.data.pairs import PairEncoder, choose_template
from espflock.data.shuffling import shuffled
from espflock.errors import UserError
from espflock.template import Template

MAX_EXAMPLES = 2_000_000
MAX_RATIO = 8  # of a weight to the mean; beyond it, a few examples would crowd out all others

_MAX_SLOWING = 2  # of the mean step, before heavy windows are repeated instead
_HELD_OUT_SHARE = 10  # one example in this many
_OVERLONG_SHARE = 100  # one pair in this many may be left out for its length
_NAMED_PLACES = 3
_MAX_HELD_OUT_TOKENS = 2048  # enough to show the change, and scored several times on the boards
# A window. `first` is its place among the ids, and `mark` a hash of its example's ids.
_FIELDS = {"first": "I", "length": "I", "unscored": "I", "example": "I", "weight": "d", "mark": "Q"}
_PACKED = struct.Struct("<" + "".join(_FIELDS.values()))
_ROW = np.dtype([(name, "<" + code) for name, code in _FIELDS.items()])
_NO_FIELDS: dict[str, object] = {}

Weights = NDArray[np.float64]  # only their ratios count


@dataclass(frozen=True)
class Window:
    tokens: Sequence[int]  # 2 to context + 1 of them; each but the first is predicted
    unscored: int = 0  # the first predictions, which belong to a prompt and count for nothing
    weight: float = 1.0  # quality, above 0

    @property
    def positions(self) -> int:
        """The tokens that boards compute."""
        return len(self.tokens) - 1

    @property
    def targets(self) -> int:
        return self.positions - self.unscored


class PairTooLongError(UserError):
    context = 0  # that would hold all the pairs that the model can, if those are enough


class Corpus(Sequence[Window]):
    """Keeps ids in one array, and makes a window when it is asked for."""

    def __init__(
        self,
        name: str,
        ids: NDArray[np.uint32],
        rows: NDArray[np.void],
        template: Template | None = None,
        least_context: int = 0,
    ) -> None:
        self._name, self._ids, self._rows = name, ids, rows
        self.least_context = least_context  # with which its file can be read
        self.template = template  # if it is mostly pairs
        self.positions = int(rows["length"].sum()) - len(rows)
        self.targets = self.positions - int(rows["unscored"].sum())
        self.context = int(rows["length"].max(initial=1)) - 1  # the shortest that holds every window

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Window: ...
    @overload
    def __getitem__(self, index: slice) -> "Corpus": ...
    def __getitem__(self, index: int | slice) -> "Window | Corpus":
        if isinstance(index, slice):
            return self._part(index)
        first, length, unscored, _, weight, _ = self._rows[index].item()
        return Window(self._ids[first : first + length].tolist(), unscored, weight)

    @functools.cached_property
    def sha256(self) -> str:
        """Of ids, masks and weights."""
        digest = hashlib.sha256()
        for field in ("length", "unscored", "weight"):
            digest.update(self._rows[field].tobytes())
        for first, length in zip(self._rows["first"], self._rows["length"], strict=True):
            digest.update(self._ids[first : first + length].astype("<u4", copy=False).tobytes())
        return digest.hexdigest()

    def hold_out(self, seed: int, most_pairs: float = math.inf) -> tuple["Corpus", "Corpus"]:
        """Training and held-out windows. Examples stay whole, unless the text has only one.

        Nothing that is held out has a copy in training, so examples that occur once are taken first.
        """
        examples, marks = self._rows["example"], self._rows["mark"]
        starts = np.unique(examples, return_index=True)[1]
        _, originals, copies = np.unique(marks[starts], return_index=True, return_counts=True)
        bounds = np.append(starts, len(self))
        if len(originals) > 1:
            order = np.array(shuffled(len(starts), "held out", seed))
            groups = (originals[copies == 1], originals[copies > 1])
            order = np.concatenate([order[np.isin(order, group)] for group in groups])
        elif bounds[1] > 1:
            order = np.array(shuffled(bounds[1], "held out", seed))
            bounds = np.arange(bounds[1] + 1)
        else:
            raise UserError(
                f"{self._name} is one short example{', repeated' * (len(self) > 1)}, so none of it can be "
                "held out to measure the loss.\nAdd more lines, or give --val FILE."
            )
        held = np.zeros(len(self), bool)
        room = _MAX_HELD_OUT_TOKENS
        for unit in order[: min(max(len(order) // _HELD_OUT_SHARE, 1), room)]:
            for index in range(bounds[unit], bounds[unit + 1]):
                if room > 0 and most_pairs > 0:
                    held[index] = True
                    room -= self[index].targets
                    most_pairs -= self[index].unscored > 0
        is_copy = np.isin(marks, marks[held]) & ~np.isin(examples, examples[held])
        return self._part(~held & ~is_copy), self._part(held)

    def without(self, held_out: "Corpus") -> "Corpus":
        """Less the examples that `held_out` has too, as when its file lies in the training folder."""
        return self._part(~np.isin(self._rows["mark"], held_out._rows["mark"]))

    def split(self, groups: Sequence[int]) -> list["Corpus"]:
        """`groups` has each example's group, counted from 0."""
        own = np.asarray(groups)[self._rows["example"]]
        ends = np.bincount(own, minlength=max(groups) + 1).cumsum()
        return list(map(self._part, np.split(np.argsort(own, kind="stable"), ends[:-1])))

    def _part(self, chosen: slice | NDArray[np.bool_] | NDArray[np.int64]) -> "Corpus":
        return Corpus(self._name, self._ids, self._rows[chosen], self.template, self.least_context)


def without_others(training: Sequence[Corpus], held_out: Sequence[Corpus]) -> list[Corpus]:
    """Each group's training text, less the examples that any other group holds out."""
    own = [np.unique(each._rows["mark"]) for each in held_out]
    held = np.sort(np.concatenate(own))

    def rest(corpus: Corpus, own: NDArray[np.uint64]) -> Corpus:
        marks = corpus._rows["mark"]
        holders = held.searchsorted(marks, "right") - held.searchsorted(marks)
        return corpus._part(holders == np.isin(marks, own))

    return list(map(rest, training, own))


def balanced(groups: Sequence[Corpus], note: Callable[[str], None]) -> list[Corpus]:
    """For training: weights of at most 1 and heavy windows repeated, in the ratios of all groups' weights."""
    given = np.concatenate([each._rows["weight"] for each in groups])
    if (most := capped(given).max()) < given.max():
        note(
            f"Weights of up to {given.max():g} count as {most:.3g}, which is {MAX_RATIO} times the "
            "mean, so that the other examples are learned too."
        )
    ends = np.cumsum([len(each) for each in groups])[:-1]
    turns, shares = balance(given)
    parts = []
    for corpus, own_turns, own_shares in zip(
        groups, np.split(turns, ends), np.split(shares, ends), strict=True
    ):
        rows = corpus._rows.repeat(own_turns)
        rows["weight"] = own_shares.repeat(own_turns)
        parts.append(Corpus(corpus._name, corpus._ids, rows, corpus.template))
    return parts


def capped(weights: Weights) -> Weights:
    """With the heaviest lowered, just until none is over `MAX_RATIO` times the mean."""
    ordered, count = np.sort(weights), len(weights)
    lighter = np.cumsum(ordered) - ordered  # a running sum has one order, so every PC gives these bits
    # Were all from this place on lowered to its weight, would that be within the ratio?
    within = ordered * count <= MAX_RATIO * (lighter + ordered * np.arange(count, 0, -1))
    if within.all():
        return weights
    first = int(within.argmin())
    return weights.clip(max=float(MAX_RATIO * lighter[first] / (count - MAX_RATIO * (count - first))))


def balance(weights: Weights) -> tuple[NDArray[np.int64], Weights]:
    """How often each window comes in a pass, and its share of a whole step each time.

    No step may exceed the rate, so a window that outweighs most others comes more often.
    """
    weights = capped(weights)
    heaviest, mean = weights.max(), math.fsum(weights) / len(weights)
    relative = weights / (heaviest if heaviest <= _MAX_SLOWING * mean else mean)
    turns = np.ceil(relative.round(9)).clip(min=1)
    return turns.astype(np.int64), np.minimum(relative / turns, 1)


def read_corpus(path: str | Path, tokenizer: Tokenizer, context: int) -> Corpus:
    return CorpusReader(tokenizer, context).read(path)


@dataclass(frozen=True)
class CorpusReader:
    tokenizer: Tokenizer
    context: int
    max_context: float = math.inf  # the model's
    group: str | None = None  # the key that sorts records into groups
    note: Callable[[str], None] = lambda _: None
    columns: Columns = Columns()  # noqa: RUF009
    template: Template | None = None  # for all pairs; without one, they decide
    may_grow: bool = False  # the caller would sooner read again with a longer context than lose a pair

    def read(self, path: str | Path) -> Corpus:
        return self.corpus_of(str(path), self.examples(Path(path)))

    def examples(self, path: Path) -> Iterator[Example]:
        return read_examples(path, self.group, self.note, self.columns)

    def corpus_of(self, name: str, examples: Iterable[Example]) -> Corpus:
        """An example runs from the start token to the end token, in windows that overlap by one id."""
        tokenizer, context = self.tokenizer, self.context
        if context < 1:
            raise UserError(f"A context of {context} holds no token.\nGive a --context of 1 or more.")
        ids, rows = array("I"), bytearray()
        alphabet = Alphabet(tokenizer)
        lengths, too_long = array("I"), list[tuple[int, str]]()  # of pairs
        template = None
        for number, (example, encoder) in enumerate(self._with_encoder(examples)):
            if number == MAX_EXAMPLES:
                raise UserError(f"{name} is over the limit of {MAX_EXAMPLES:,} examples.\nGive a part of it.")
            if encoder:
                template = encoder.template
                prompt, pieces, text = encoder.encode(example)
            else:
                prompt, pieces, text = (
                    tokenizer.encode(""),
                    encode_after(tokenizer, "", example.text),
                    example.text,
                )
            begin, unscored = len(ids), len(prompt) - 1
            ids.extend(prompt)
            for piece in pieces:
                ids.extend(piece)
            alphabet.add(example.place, text, memoryview(ids)[begin:])
            if example.prompt:
                lengths.append(len(ids) - begin)
                # A second window would teach the end of an answer without its question.
                if lengths[-1] > context:
                    too_long.append((lengths[-1], example.place))
                    continue
            ids.append((encoder or tokenizer).end)  # which is only ever a target
            mark = int.from_bytes(hashlib.sha256(memoryview(ids)[begin:]).digest()[:8])
            for first in range(begin, len(ids) - 1, context):
                length = min(context + 1, len(ids) - first)
                rows += _PACKED.pack(first, length, unscored, number, example.weight, mark)
        alphabet.refuse_losses()
        pairs = len(lengths)
        least = sorted(lengths)[-1 - pairs // _OVERLONG_SHARE] if pairs else 0
        if too_long:
            self._leave_out(too_long, least)
        if not rows:
            raise UserError(
                f"{name} holds no text to learn from.\n"
                "Give a file with one example on each line, or JSONL with a `weight` above 0."
            )
        for note in alphabet.notes():
            self.note(note)
        if 0 < 2 * pairs <= number:
            template = None
            self.note(
                f"Only {pairs:,} of {number + 1:,} examples are pairs, so the whole counts as plain text."
            )
        return Corpus(name, np.frombuffer(ids, np.uint32), np.frombuffer(rows, _ROW), template, least)

    def _with_encoder(self, examples: Iterable[Example]) -> Iterator[tuple[Example, PairEncoder | None]]:
        """Plain text passes as it comes. From the first pair on, all is read ahead to choose the template."""
        examples = iter(examples)
        for example in examples:
            if not example.prompt:
                yield example, None
                continue
            rest = [
                example,
                *(replace(each, fields=_NO_FIELDS) for each in itertools.islice(examples, MAX_EXAMPLES)),
            ]
            pairs = [each for each in rest if each.prompt]
            encoder = PairEncoder(
                self.tokenizer, self.template or choose_template(self.tokenizer, pairs, self.note)
            )
            yield from ((each, encoder if each.prompt else None) for each in rest)

    def _leave_out(self, too_long: list[tuple[int, str]], least_context: int) -> None:
        """Real data has a few outliers, which must not bar the rest. More than a few are refused."""
        wanted = max((length for length, _ in too_long if length <= self.max_context), default=0)
        limit = self.context
        if least_context > self.max_context:
            wanted, limit = 0, int(self.max_context)
            too_long = [each for each in too_long if each[0] > limit]
        elif least_context <= limit and not (wanted and self.may_grow):
            places = shortened([place for _, place in too_long], _NAMED_PLACES, "; ")
            self.note(f"{len(too_long):,} pair(s) of over {limit:,} tokens are left out: {places}.")
            return
        longest, place = max(too_long, key=lambda each: each[0])
        others = f" It is the longest of {len(too_long):,} that do not fit." * (len(too_long) > 1)
        cure = f"Give --context {wanted}, or shorten the pairs."
        if not wanted:
            cure = f"Shorten the pairs: the model was made for at most {limit:,} tokens."
        error = PairTooLongError(
            f"{place}: the prompt and its completion have {longest:,} tokens, "
            f"and the context holds {limit}.{others}\n{cure}"
        )
        error.context = wanted
        raise error
