"""A layer of a classifier: a matrix and a bias. The next layer applies the ReLU."""

from array import array

from flock.kernels.vectors import pack, swiglu, unpack
from flock.stages.projection import Learner
from flockcore import const

if False:
    from flock.stages import Scratch
    from flock.stages.loader import Reader

_STEEP = const(5)  # under this exponent, every gate but 0 reads the end of the table of sigmoids


class Stage(Learner):
    if False:
        # Q14 ones, which the network lends. As the table of sigmoids they make SwiGLU a ReLU times `up`.
        ones: array[int]

    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        self.scratch = scratch
        self.blobs = []
        self.terms = 0
        self.dim = reader.header.dim
        self.inner = reader.header.inner
        self.dense = reader.matrix(scratch, self.inner, self.dim)
        self.bias = array("h", reader.take(2 * self.inner + 2))
        self.out = array("h", self.bias)  # packed, and before the ReLU
        self.adapted = (self.dense,)

    def forward(self, exponent: int):
        """From `scratch.input`, which has this exponent, to `out`."""
        s = self.scratch
        self.dense.prepare(exponent)
        self.out[:] = self.bias
        pack(self.inner, self.dense.forward(s.first), s.first, self.out, True)

    def rectify(self) -> int:
        """`scratch.input` becomes the ReLU of `out`. Returns its exponent."""
        exponent, self.out[-1] = self.out[-1], _STEEP
        swiglu(self.inner, False, self.out, self.ones, self.scratch.input, self.ones)
        self.out[-1] = exponent
        return exponent - 14

    def rectify_backward(self, gradient: int) -> int:
        """From the gradient of the ReLU in `scratch.second` to that of `out` in `scratch.first`.

        Takes and returns their exponents. `out` is lost.
        """
        s = self.scratch
        pack(self.inner, gradient, s.second, s.packed, False)
        self.out[-1] = _STEEP
        swiglu(self.inner, True, self.out, s.packed, s.third, self.ones)
        exponent: int = unpack(self.inner, s.packed, s.first)
        return exponent
