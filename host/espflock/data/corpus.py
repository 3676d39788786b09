"""Examples as windows of token ids, and the part of them that is held out."""

import functools
import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from espflock.data.shuffling import shuffled
from espflock.data.text import read_lines
from espflock.errors import UserError

_HELD_OUT_SHARE = 10  # one example in this many
_MAX_HELD_OUT_TOKENS = 2048  # enough to show the change, and scored several times on the boards
# A window: where its ids begin, how many there are, and its example, which equal examples share a mark of.
_ROW = np.dtype(
    [("first", "<u4"), ("length", "<u4"), ("unscored", "<u4"), ("weight", "<f8"), ("example", "<u4")]
)


class Encoder(Protocol):
    @property
    def end(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, after the start token."""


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
            return Corpus(self._name, self._ids, self._rows[index])
        first, length, unscored, weight, _ = self._rows[index].item()
        return Window(self._ids[first : first + length].tolist(), unscored, weight)

    @functools.cached_property
    def sha256(self) -> str:
        """Of ids, masks and weights."""
        digest = hashlib.sha256()
        for field in ("length", "unscored", "weight"):
            digest.update(self._rows[field].tobytes())
        for first, length in zip(self._rows["first"], self._rows["length"], strict=True):
            digest.update(self._ids[first : first + length].astype("<u4").tobytes())
        return digest.hexdigest()

    def hold_out(self, seed: int) -> tuple["Corpus", "Corpus"]:
        """Training and held-out windows. Examples stay whole, unless the text has only one."""
        if len(self) == 1:
            raise UserError(
                f"{self._name} is one short line, so none of it can be held out to measure the loss.\n"
                "Add more lines, or give --val FILE."
            )
        starts = np.unique(self._rows["example"], return_index=True)[1]
        bounds = np.append(starts, len(self)) if len(starts) > 1 else np.arange(len(self) + 1)
        count = len(bounds) - 1
        held = np.zeros(len(self), bool)
        room = _MAX_HELD_OUT_TOKENS
        for example in shuffled(count, "held out", seed)[: max(count // _HELD_OUT_SHARE, 1)]:
            for index in range(bounds[example], bounds[example + 1]):
                if room > 0:
                    held[index] = True
                    room -= self[index].targets
        return Corpus(self._name, self._ids, self._rows[~held]), Corpus(
            self._name, self._ids, self._rows[held]
        )


def read_corpus(path: str | Path, tokenizer: Encoder, context: int) -> Corpus:
    """An example runs from the start token to the end token, in windows that overlap by one id."""
    if context < 1:
        raise UserError(f"A context of {context} holds no token.\nGive a --context of 1 or more.")
    ids, rows = array("I"), []
    for number, line in enumerate(read_lines(Path(path))):
        begin = len(ids)
        ids.extend([*tokenizer.encode(line), tokenizer.end])
        for first in range(begin, len(ids) - 1, context):
            rows.append((first, min(context + 1, len(ids) - first), 0, 1.0, number))
    return Corpus(str(path), np.frombuffer(ids, np.uint32), np.array(rows, _ROW))
