"""RMSNorm, with which every stage of a language model after the embedding begins."""

import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from espflock.models.cost import BLOCK, Workload, buffer_bytes, tuple_bytes
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.stages.matrix import exponent_for
from espflock.models.stages.spec import StageSpec

LOG2_E = 1.4426950408889634


@dataclass(frozen=True, eq=False)
class Norm:
    """The mean is taken over a power of two; `gain` and `epsilon` make up the difference."""

    gain: NDArray[np.int16]
    exponent: int
    epsilon: int  # Stands for `epsilon * 2**(15 + epsilon_exponent)`.
    epsilon_exponent: int

    @property
    def vector(self) -> Vector:
        return Vector(self.gain.astype(np.int64), np.array([self.exponent]))

    def __bytes__(self) -> bytes:
        settings = (self.exponent, self.epsilon, self.epsilon_exponent, ar.ceil_log2(len(self.gain)))
        return self.gain.astype("<i2").tobytes() + struct.pack("<4h", *settings)


def quantise_norm(gain: NDArray[np.float32], epsilon: float, factor: float = 1.0) -> Norm:
    share = len(gain) / 2 ** ar.ceil_log2(len(gain))
    values = gain.astype(np.float64) * (factor * math.sqrt(share))
    exponent = exponent_for(np.abs(values).max(), 32767)
    epsilon = float(np.float32(epsilon)) * share
    scale = exponent_for(epsilon, 32767)
    mantissas = np.rint(np.ldexp(values, -exponent)).astype(np.int16)
    return Norm(mantissas, exponent, round(math.ldexp(epsilon, -scale)), scale - 15)


class ReferenceNorm:
    def __init__(self, norm: Norm) -> None:
        self.norm, self.gain = norm, norm.vector

    def forward(self, x: Vector, factor: int = ar.ONE) -> Vector:
        self.unit, self.inverse = ar.normalise(x, self.norm, factor)
        self.normed = ar.multiply(self.unit, self.gain)
        return self.normed

    def backward(self, gradient: Vector) -> Vector:
        return ar.normalise_backward(ar.pack(ar.multiply(gradient, self.gain)), self.unit, self.inverse)


class NormedSpec(StageSpec):
    """Its first section is "norm"."""

    def file_bytes(self) -> int:
        return super().file_bytes() + 2 * self.header.dim + 8

    def heap_bytes(self, workload: Workload) -> int:
        return super().heap_bytes(workload) + buffer_bytes(2 * self.header.dim + 8)

    def unit_bytes(self) -> int:
        """A unit vector, with the number that made it."""
        return buffer_bytes(2 * self.header.dim + 6)

    def saved_bytes(self, workload: Workload) -> int:
        """For each token that is yet to come back: that, and two vectors of the inner width."""
        if not workload.training:
            return 3 * BLOCK
        slot = 4 * BLOCK + buffer_bytes(2 * self.header.dim + 4 * self.header.inner + 10)
        return tuple_bytes(workload.in_flight) + workload.in_flight * slot

    def shared_slot(self, workload: Workload, vector_bytes: int) -> dict[str, int]:
        """Without training, the stages of a board share what each would save."""
        if workload.training:
            return {}
        return {"unit": self.unit_bytes(), f"saved {vector_bytes}": 2 * buffer_bytes(vector_bytes)}
