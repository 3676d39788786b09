"""Rounds an int8 matrix to fewer bits, a column at a time, and makes up for each error in the other columns.

This is the method of GPTQ, in the form that needs no inverse. A sum is only ever taken of integers that
floats hold exactly, so neither its order nor the PC's linear algebra library can change a bit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from espflock.models.stages.matrix import PANEL, Matrix
from espflock.models.stages.narrow_matrix import NarrowMatrix, steps_and_centres

Doubles = NDArray[np.float64]

_DAMPING = 32  # each input counts as if it also had noise, of the mean power over this
_ONE = 2.0**25  # of the Cholesky factor, whose rows have length 1
_SHARE = 2.0**16  # the whole of an error
_BLOCK = 64  # columns that one product serves
_ROWS = 768  # whose candidates stay in the processor's cache
_HALVES = 254  # a wanted value is counted in halves, up to so many
_LARGEST_LOSS, _LARGEST_WEIGHT = 65535, 16  # a group's weighted sum stays below 2**24


class Feedback(NamedTuple):
    order: NDArray[np.intp]  # of the columns; the last is rounded first
    shares: Doubles  # [i, j]: how much of column i's error is added to column j, both in that order

    @classmethod
    def of(cls, moments: Doubles) -> "Feedback":
        """`moments` are the sums of the products of each two inputs. The strongest input goes first."""
        noise = int(np.diag(moments).astype(np.int64).sum()) // (_DAMPING * len(moments)) + 1
        order = np.argsort(np.diag(moments), kind="stable")
        powers = np.diag(moments)[order] + noise
        sizes = np.sqrt(powers)
        correlations = moments[np.ix_(order, order)] / sizes / sizes[:, None]
        np.fill_diagonal(correlations, 1)
        factor = _cholesky(correlations, noise / powers) * sizes[:, None]
        return cls(order, np.rint(factor / np.diag(factor) * _SHARE))


def _cholesky(matrix: Doubles, least_pivots: Doubles) -> Doubles:
    """The lower factor, in integers that count `_ONE` to 1."""
    factor = np.zeros_like(matrix)
    for first in range(0, len(matrix), _BLOCK):
        block = slice(first, first + _BLOCK)
        rest = matrix[first:, block] * _ONE**2 - factor[first:, :first] @ factor[block, :first].T
        own = factor[first:, block]
        for at in range(own.shape[1]):
            column = rest[at:, at] - own[at:, :at] @ own[at, :at]
            column[0] = max(column[0], least_pivots[first + at] * _ONE**2)
            own[at:, at] = np.rint(column / np.sqrt(column[0]))
    return factor


@functools.cache
def _candidates(bits: int) -> tuple[Doubles, NDArray[np.float32]]:
    """For each wanted value and each grid: the nearest value that it has, and their squared distance."""
    steps, centres = steps_and_centres(np.arange(256), bits)
    half, halves = 1 << bits - 1, np.arange(-_HALVES, _HALVES + 1)[:, None]
    lowest = np.maximum(-half, -((127 + centres) // steps))
    highest = np.minimum(half - 1, (127 - centres) // steps)
    values = np.clip(np.rint((halves / 2 - centres) / steps), lowest, highest) * steps + centres
    return values, np.minimum((halves - 2 * values) ** 2, _LARGEST_LOSS).astype(np.float32)


def rounded(
    matrix: Matrix, feedback: Feedback, bits: int, advance: Callable[[int], None] = lambda _: None
) -> NarrowMatrix:
    """`advance` is told the number of weights that are done."""
    weights, grids = np.empty_like(matrix.weights), []
    for first in range(0, len(weights), _ROWS):
        rows = slice(first, first + _ROWS)
        weights[rows], own = _rounded_rows(matrix.weights[rows], matrix.scales[rows], feedback, bits)
        grids.append(own)
        advance(weights[rows].size)
    return NarrowMatrix(weights, matrix.scales, matrix.exponent, np.vstack(grids), bits)


def _rounded_rows(
    weights: NDArray[np.int8], scales: NDArray[np.uint8], feedback: Feedback, bits: int
) -> tuple[NDArray[np.int8], NDArray[np.uint8]]:
    """Each group gets the best of all grids, once the errors of the columns before it are known."""
    (values, losses), (order, shares) = _candidates(bits), feedback
    padding = -len(weights) % PANEL
    wanted = np.ascontiguousarray(np.pad(weights, [(0, padding), (0, 0)]).T[order], np.float64)
    squares = np.pad(scales, (0, padding)).reshape(-1, 1, PANEL).astype(np.float64) ** 2
    importance = np.ceil(_LARGEST_WEIGHT * squares / squares.max(axis=2, keepdims=True)).astype(np.float32)
    lacks_zero = values[_HALVES] != 0
    errors, grids = np.zeros_like(wanted), np.empty((len(squares), len(order)), np.uint8)
    for end in range(len(order), 0, -_BLOCK):
        first = max(end - _BLOCK, 0)
        targets = wanted[first:end] * _SHARE + shares[end:, first:end].T @ errors[end:]
        within = np.ascontiguousarray(shares[first:end, first:end].T)
        for at in reversed(range(end - first)):
            column = first + at
            target = targets[at] + within[at, at + 1 :] @ errors[column + 1 : end]
            halves = np.rint(target * (2 / _SHARE)).astype(np.intp).reshape(-1, PANEL)
            halves = np.minimum(np.maximum(halves + _HALVES, 0), 2 * _HALVES)
            totals = importance @ losses.take(halves, axis=0)
            if padding:
                totals[-1, 0, lacks_zero] = np.inf
            best = totals.argmin(axis=2)
            grids[:, order[column]] = best[:, 0]
            errors[column] = wanted[column] - values[halves, best].ravel()
    result = np.empty_like(weights)
    result[:, order] = (wanted - errors).T[: len(weights)]
    return result, grids
