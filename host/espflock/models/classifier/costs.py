"""What `flock.learner` takes of a board's heap and time. Tests compare both with the real ones.

`sizes` are those of `Classifier.sizes`; `architecture` and `tier` are a profile's, by `tier_of`.
"""

from collections.abc import Sequence
from itertools import pairwise

from espflock.models.classifier.reference import BATCH
from espflock.models.cost import Work
from espflock.models.kernel_costs import Call, instructions
from flockcore.formats import padded, piece_rows

# Bytes on the 64-bit interpreter, whose objects are the larger.
_LEARNER_CODE = 5000
_LEARNER_OBJECTS = 3700
_STAGE_OBJECTS = 2000
_PIECE_OBJECTS = 80


def heap_bytes(sizes: Sequence[int], rank: int) -> int:
    """At most, beside the ordinary firmware: the learner's modules, a `Network` and a `Learner`."""
    total = _LEARNER_CODE + _LEARNER_OBJECTS + 28 * padded(max(sizes))
    for inputs, outputs in pairwise(sizes):
        total += _STAGE_OBJECTS + _PIECE_OBJECTS * len(_pieces(outputs, inputs))
        total += padded(inputs) * padded(outputs) + 5 * outputs + 6 * rank * (inputs + outputs)
    return total


def prediction_work(sizes: Sequence[int], rank: int, architecture: str, tier: str) -> Work:
    return _work(_forward(sizes, rank), _weight_bytes(sizes), architecture, tier)


def step_work(sizes: Sequence[int], rank: int, architecture: str, tier: str) -> Work:
    """For one batch of a board's own rows, and its update."""
    calls = (_forward(sizes, rank) + _backward(sizes, rank)) * BATCH
    for layer in pairwise(sizes):
        for width in layer:
            # In a batch, a gradient's exponent rises about three times before the update narrows it.
            calls += _each("narrow narrow narrow narrow scale descend", width * rank) + _each("pack_sum", 1)
    return _work(calls, BATCH * (_weight_bytes(sizes) + _weight_bytes(sizes[1:])), architecture, tier)


def _work(calls: list[Call], weight_bytes: int, architecture: str, tier: str) -> Work:
    return Work(
        round(sum(instructions(call, architecture, tier) for call in calls)), len(calls), weight_bytes
    )


def _weight_bytes(sizes: Sequence[int]) -> int:
    return sum(padded(inputs) * padded(outputs) for inputs, outputs in pairwise(sizes))


def _pieces(rows: int, columns: int) -> list[int]:
    return [min(piece_rows(columns), rows - row) for row in range(0, rows, piece_rows(columns))]


def _each(kernels: str, width: int, rows: int = 1) -> list[Call]:
    return [Call(kernel, width, rows) for kernel in kernels.split()]


def _reduce(width: int, rank: int) -> list[Call]:
    return _each("narrow", width) + _each("dots", width, rank)


def _forward(sizes: Sequence[int], rank: int) -> list[Call]:
    calls = _each("unpack largest softmax", sizes[-1])
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        calls += _each("swiglu prepare" if index else "unpack prepare", inputs) + _each("pack_sum", outputs)
        calls += [Call("product", padded(inputs), count) for count in _pieces(outputs, inputs)]
        if rank:
            calls += _reduce(inputs, rank) + _each("narrow", rank) + _each("mix", outputs, rank)
    return calls


def _backward(sizes: Sequence[int], rank: int) -> list[Call]:
    calls = _each("unpack", sizes[0])
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        for width in (inputs, outputs):
            calls += _reduce(width, rank) + _each("narrow", rank) + _each("outer", width, rank)
        if index:
            calls += _each("swiglu pack swiglu_gradients unpack", inputs) + _each("prepare_scaled", outputs)
            calls += [Call("transposed", padded(inputs), padded(n) // 16) for n in _pieces(outputs, inputs)]
            calls += _each("narrow", rank) + _each("mix", inputs, rank)
    return calls
