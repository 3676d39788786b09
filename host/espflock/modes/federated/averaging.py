"""The weighted average of masters in numpy. It is the specification: boards must give its bits."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from espflock.modes.federated.interface import Masters

WEIGHT_ONE = 1 << 14
PIECE = 106  # masters in one message
_DISTANCE_ONE = 1 << 11


def weights_of(batches: Mapping[str, int]) -> dict[str, int]:
    """In proportion to the work. They sum to exactly one: the largest remainders are rounded up."""
    total = sum(batches.values())
    weights = {name: count * WEIGHT_ONE // total for name, count in batches.items()}
    by_remainder = sorted(batches, key=lambda name: (-(batches[name] * WEIGHT_ONE % total), name))
    for name in by_remainder[: WEIGHT_ONE - sum(weights.values())]:
        weights[name] += 1
    return weights


def mean(trained: Mapping[str, Masters], weights: Mapping[str, int]) -> Masters:
    """Halves round down."""
    total = np.sum([trained[name].astype(np.int64) * weight for name, weight in weights.items()], axis=0)
    return np.asarray(-(WEIGHT_ONE // 2 - total >> 14), np.int16)


def distance(masters: Masters, average: Masters) -> int:
    """Squared, in the coarse steps that let a board sum it in 32 bits."""
    quarters = (masters.astype(np.int64) - average + 2) >> 2
    return int((quarters**2 >> 7).sum())


def drift(distances: Mapping[str, int], average: Masters) -> float:
    """The largest change that averaging made to a client's masters, as a share of their length."""
    length = int((average.astype(np.int64) ** 2).sum())
    return math.sqrt(max(distances.values()) * _DISTANCE_ONE / max(length, 1))


def pieces(parts: Sequence[int]) -> Iterator[slice]:
    """No piece spans two stages."""
    first = 0
    for size in parts:
        yield from (slice(first + at, first + min(at + PIECE, size)) for at in range(0, size, PIECE))
        first += size


def from_bytes(data: bytes) -> Masters:
    """The reverse of `stored_rows`."""
    return (np.frombuffer(data, "<u2").astype(np.int32) - 32768).astype(np.int16)
