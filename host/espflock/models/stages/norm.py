"""RMSNorm, with which every stage of a language model after the embedding begins."""

import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from espflock.models.cost import BLOCK, ENTRY, Workload, buffer_bytes, sequence_bytes
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.reference.stage import drop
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

    def forget(self) -> None:
        drop(self, "unit", "inverse", "normed")


class NormedSpec(StageSpec):
    """Its first section is "norm"."""

    steps = StageSpec.steps | {"normed": (250, 240)}

    def file_bytes(self) -> int:
        return super().file_bytes() + 2 * self.header.dim + 8

    @property
    def saved(self) -> tuple[int, ...]:
        """The elements of the packed vectors that a token's backward pass needs, beside the unit vector."""
        return ()

    @property
    def token_bytes(self) -> int:
        return 2 * self.header.dim + 6 + sum(2 * width + 2 for width in self.saved)

    def heap_bytes(self, workload: Workload) -> int:
        own = buffer_bytes(2 * self.header.dim + 8) + workload.training * self._saved_bytes(workload)
        return super().heap_bytes(workload) + own

    def shared_saved(self, workload: Workload) -> dict[str, int]:
        """Without training, a board's stages of one kind share what each would save."""
        return {} if workload.training else {f"saved by {self.kind}": self._saved_bytes(workload)}

    def _saved_bytes(self, workload: Workload) -> int:
        size = self.token_bytes
        tokens = workload.streams * workload.context if workload.keeps else workload.chunk
        views = sequence_bytes(len(self.saved) + 1) + (len(self.saved) + 1) * (BLOCK + ENTRY)
        return sequence_bytes(tokens) + tokens * (views + size + -size % BLOCK)
