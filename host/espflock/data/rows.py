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

TABLE_OVERLAP = 3  # a table does not say; this covers windows that overlap by 75%
HELD_OUT_SHARE = 4  # one row in this many

_KEPT_SHARE = 3  # at least one row in this many of each label is left for training


@dataclass(frozen=True, eq=False)
class Rows:
    values: NDArray[np.float64]  # (n, features), unscaled
    labels: NDArray[np.int64]  # indices into the model's labels
    groups: NDArray[np.str_]
    # Two rows of a group may share samples if their moments differ by `overlap` or less.
    moments: NDArray[np.int64] | None = None  # by default, the rows' order
    overlap: int = TABLE_OVERLAP

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: slice | Sequence[int] | NDArray[np.bool_] | NDArray[np.int64]) -> "Rows":
        moments = self._moments[chosen]
        return Rows(self.values[chosen], self.labels[chosen], self.groups[chosen], moments, self.overlap)

    @functools.cached_property
    def _moments(self) -> NDArray[np.int64]:
        return np.arange(len(self)) if self.moments is None else self.moments

    @functools.cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(json.dumps(np.asarray(self.groups).tolist()).encode())
        digest.update((self.values + 0.0).astype("<f8").tobytes() + self.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def by_group(self) -> dict[str, "Rows"]:
        return {group: self[places] for group, places in self.places().items()}

    def places(self) -> dict[str, NDArray[np.int64]]:
        """Of each group's rows, in the natural order of the names."""
        places = defaultdict(list)
        for place, group in enumerate(self.groups.tolist()):
            places[group].append(place)
        return {group: np.array(places[group]) for group in sorted(places, key=natural)}

    def hold_out(self, seed: int) -> tuple["Rows", "Rows"]:
        """Training and held-out rows. Of a group's rows of a label, up to a quarter at one end is held out.

        A row whose window may overlap a held-out one goes to neither part, and no held-out row has a copy.
        """
        training, held = np.zeros(len(self), bool), np.zeros(len(self), bool)
        for group, places in self.places().items():
            direction = 1 if shuffled(2, "held out", seed, group)[0] else -1
            training[places], held[places] = _split(
                self.labels[places], direction * self._moments[places], self.overlap
            )
        kinds = np.unique(self.values + 0.0, axis=0, return_inverse=True)[1].ravel()
        held &= ~np.isin(kinds, kinds[training])
        if not held.any():
            raise UserError(
                "There are too few different rows of each label to hold some out for testing.\n"
                "Add rows, or give --val TABLE."
            )
        return self[training], self[held]


def folds(rows: Rows, count: int, seed: int) -> list[NDArray[np.bool_]]:
    """Up to `count` parts, each of whole groups. Groups with the same labels are spread over the parts."""
    places = list(rows.places().values())
    order = sorted(
        shuffled(len(places), "folds", seed), key=lambda group: np.unique(rows.labels[places[group]]).tolist()
    )
    parts = np.empty(len(rows), np.int64)
    for turn, group in enumerate(order):
        parts[places[group]] = turn % count
    return [parts == part for part in range(min(count, len(places)))]


def _split(
    labels: NDArray[np.int64], moments: NDArray[np.int64], overlap: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    training, held = np.ones(len(labels), bool), np.zeros(len(labels), bool)
    fewest = np.bincount(labels) / _KEPT_SHARE
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        own = own[np.argsort(moments[own], kind="stable")]
        first = own[: max((len(own) - overlap) // HELD_OUT_SHARE, 1)]
        edges = moments[first]
        near = np.searchsorted(edges, moments - overlap) < np.searchsorted(edges, moments + overlap, "right")
        near[own[: len(first) + overlap]] = True  # in case rows of other labels lie between its windows
        if (np.bincount(labels[training & ~near], minlength=len(fewest)) >= fewest).all():
            training &= ~near
            held[first] = True
    return training, held


def natural(text: str) -> tuple[list[tuple[int, str]], str]:
    """A key that sorts `s2` before `s10`."""
    parts = re.split(r"0*([0-9]+)", text.casefold())
    return [(len(part) * (index % 2), part) for index, part in enumerate(parts)], text
