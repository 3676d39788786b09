"""Examples as windows of token ids, and the part of them that is held out."""

import functools
import hashlib
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from espflock.data.encoding import Encoder, encode_after
from espflock.data.examples import Example, read_examples
from espflock.data.shuffling import shuffled
from espflock.errors import UserError

MAX_EXAMPLES = 2_000_000

_HELD_OUT_SHARE = 10  # one example in this many
_MAX_HELD_OUT_TOKENS = 2048  # enough to show the change, and scored several times on the boards
# A window. `first` is its place among the ids, and `mark` a hash of its example's ids.
_FIELDS = {"first": "I", "length": "I", "unscored": "I", "example": "I", "weight": "d", "mark": "Q"}
_PACKED = struct.Struct("<" + "".join(_FIELDS.values()))
_ROW = np.dtype([(name, "<" + code) for name, code in _FIELDS.items()])


@dataclass(frozen=True)
class Window:
    tokens: Sequence[int]  # 2 to context + 1 of them; each but the first is predicted
    unscored: int = 0  # the first predictions, which belong to a prompt and count for nothing
    weight: float = 1.0  # quality, above 0

    @property
    def targets(self) -> int:
        return len(self.tokens) - 1 - self.unscored


class Corpus(Sequence[Window]):
    """Keeps ids in one array, and makes a window when it is asked for."""

    def __init__(self, name: str, ids: NDArray[np.uint32], rows: NDArray[np.void]) -> None:
        self._name, self._ids, self._rows = name, ids, rows
        self.positions = int(rows["length"].sum()) - len(rows)
        self.targets = self.positions - int(rows["unscored"].sum())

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

    def hold_out(self, seed: int) -> tuple["Corpus", "Corpus"]:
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
                if room > 0:
                    held[index] = True
                    room -= self[index].targets
        is_copy = np.isin(marks, marks[held]) & ~np.isin(examples, examples[held])
        return self._part(~held & ~is_copy), self._part(held)

    def without(self, held_out: "Corpus") -> "Corpus":
        """Less the examples that `held_out` has too, as when its file lies in the training folder."""
        return self._part(~np.isin(self._rows["mark"], held_out._rows["mark"]))

    def _part(self, chosen: slice | NDArray[np.bool_]) -> "Corpus":
        return Corpus(self._name, self._ids, self._rows[chosen])


def read_corpus(path: str | Path, tokenizer: Encoder, context: int) -> Corpus:
    return corpus_of(str(path), read_examples(Path(path)), tokenizer, context)


def corpus_of(path: str, examples: Iterable[Example], tokenizer: Encoder, context: int) -> Corpus:
    """An example runs from the start token to the end token, in windows that overlap by one id."""
    if context < 1:
        raise UserError(f"A context of {context} holds no token.\nGive a --context of 1 or more.")
    ids, rows = array("I"), bytearray()
    too_long = _LongPrompts(context)
    for number, example in enumerate(examples):
        if number == MAX_EXAMPLES:
            raise UserError(f"{path} is over the limit of {MAX_EXAMPLES:,} examples.\nGive a part of it.")
        begin = len(ids)
        ids.extend(tokenizer.encode(example.prompt))  # by itself, as `generate` encodes it
        unscored = len(ids) - begin - 1
        too_long.note(example, unscored + 1)
        for piece in encode_after(tokenizer, example.prompt, example.text):
            ids.extend(piece)
        ids.append(tokenizer.end)
        mark = int.from_bytes(hashlib.sha256(memoryview(ids)[begin:]).digest()[:8])
        for first in range(begin, len(ids) - 1, context):
            rows += _PACKED.pack(
                first, min(context + 1, len(ids) - first), unscored, number, example.weight, mark
            )
            unscored = 0
    too_long.refuse()
    if not rows:
        raise UserError(
            f"{path} holds no text to learn from.\n"
            "Give a file with one example on each line, or JSONL with a `weight` above 0."
        )
    return Corpus(path, np.frombuffer(ids, np.uint32), np.frombuffer(rows, _ROW))


class _LongPrompts:
    """Cutting one would teach an answer to a question that the model never saw. One message covers all."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._count = 0
        self._longest = (0, "")

    def note(self, example: Example, tokens: int) -> None:
        if example.prompt and tokens >= self._context:
            self._count += 1
            if tokens > self._longest[0]:
                self._longest = (tokens, f"{example.file}, line {example.line}")

    def refuse(self) -> None:
        if self._count:
            tokens, place = self._longest
            others = f" It is the longest of {self._count:,} that do not fit." * (self._count > 1)
            raise UserError(
                f"{place}: the prompt has {tokens:,} tokens, and leaves no room in a context of "
                f"{self._context}.{others}\nShorten it, or raise --context above {tokens:,}."
            )
