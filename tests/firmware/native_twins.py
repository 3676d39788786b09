"""Twins of the native and vector kernels that use `t`: odd int16 inputs, and then -128 times their sum."""

import numpy as np

from espflock.models.reference.arithmetic import Vector
from espflock.models.stages.matrix import Matrix
from flockcore.formats import padded
from tests.firmware import twins
from tests.firmware.twins import read, write


def _fill(t, inputs):
    write(t, inputs, kind="<i2")
    write(t, [-128 * inputs.sum()], len(inputs) // 2)


def twin_of(name):
    return globals().get(name) or getattr(twins, name)


def adapted(name, arguments):
    """A case for the viper kernel, as the faster tiers take it."""
    if name not in ("product", "transposed"):
        return arguments
    return arguments[0], _from_ratios(arguments[1]), *arguments[2:]


def _from_ratios(ratios):
    t = np.zeros_like(ratios)
    _fill(t, twins.inputs_of(ratios))
    return t


def prepare(count, bits, source, scales, t):
    if not bits:
        return twins.prepare(count, bits, source, scales, t)
    ratios = bytearray(4 * padded(count) + 8)
    shift = twins.prepare(count, bits, source, scales, ratios)
    if not isinstance(scales, int):
        write(t, (read(source, count) >> 8) * read(scales, count, kind="u1"))
    _fill(t, twins.inputs_of(ratios))
    return shift


def product(w, t, out, scales, row, last, columns):
    weights = twins.weights_of(w, last - row, columns)[: last - row]
    matrix = Matrix(weights, read(scales, last - row, row, "u1"), 0)
    write(out, matrix.product(Vector(read(t, columns, kind="<i2"), 0)).values, row)


def transposed(w, t, out, row, last, columns):
    weights = twins.weights_of(w, last - row, columns)
    sums = read(t, len(weights), row, "<i2") @ weights + read(out, columns) * bool(row)
    write(out, sums % twins.WORD, kind="<u4")
