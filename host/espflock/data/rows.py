"""Labelled rows of features, and the part of them that is held out."""

import functools
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from espflock.data.shuffling import shuffled
from espflock.errors import UserError

_HELD_OUT_SHARE = 4  # one row in this many
_TABLE_OVERLAP = 3  # later rows that may share samples with a row of a table: windows that overlap by 75%


@dataclass(frozen=True, eq=False)
class Rows:
    values: NDArray[np.float64]  # (n, features), unscaled
    labels: NDArray[np.int64]  # indices into the model's labels
    groups: NDArray[np.str_]
    # How many later rows share samples with a row. None for a table, which does not say.
    overlap: int | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: slice | Sequence[int] | NDArray[np.bool_] | NDArray[np.int64]) -> "Rows":
        return Rows(self.values[chosen], self.labels[chosen], self.groups[chosen], self.overlap)

    @functools.cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(json.dumps(np.asarray(self.groups).tolist()).encode())
        digest.update((self.values + 0.0).astype("<f8").tobytes() + self.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def by_group(self) -> dict[str, "Rows"]:
        places = defaultdict(list)
        for place, group in enumerate(self.groups.tolist()):
            places[group].append(place)
        return {group: self[places[group]] for group in sorted(places, key=natural)}

    def hold_out(self, seed: int) -> tuple["Rows", "Rows"]:
        """Training and held-out rows. Of each group's rows of a label, a quarter at one end is held out.

        The rows between the two parts, whose windows overlap both, go to neither, and nor do copies.
        """
        places = defaultdict(list)
        for place, key in enumerate(zip(self.groups.tolist(), self.labels.tolist(), strict=True)):
            places[key].append(place)
        training, held = np.ones(len(self), bool), np.zeros(len(self), bool)
        gap = _TABLE_OVERLAP if self.overlap is None else self.overlap
        for key, own in places.items():
            count = max((len(own) - gap) // _HELD_OUT_SHARE, 1)
            if len(own) - gap - count >= 2 * count:
                own = own if shuffled(2, "held out", seed, *key)[0] else own[::-1]
                held[own[:count]] = True
                training[own[: count + gap]] = False
        kinds = np.unique(self.values + 0.0, axis=0, return_inverse=True)[1].ravel()
        held &= ~np.isin(kinds, kinds[training])
        if not held.any():
            raise UserError(
                f"No group has {gap + 3} different rows of one label, so none can be held out to measure "
                "the accuracy.\nAdd rows, or give --val TABLE."
            )
        return self[training], self[held]


def natural(text: str) -> tuple[list[tuple[int, str]], str]:
    """A key that sorts `s2` before `s10`."""
    parts = re.split(r"0*([0-9]+)", text.casefold())
    return [(len(part) * (index % 2), part) for index, part in enumerate(parts)], text
