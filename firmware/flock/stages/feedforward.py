"""The SwiGLU feed-forward network."""

from array import array

from flock.kernels.vectors import multiply, normalise, pack, swiglu, unpack
from flock.stages.projection import Learner, norm_backward
from flockcore import const

if False:
    from flock.stages import Scratch
    from flock.stages.loader import Reader
    from flockcore.formats import Buffer

_ONE = const(0x1FFFFFFF)

SIGMOIDS = array("H", range(129))  # sigmoid(i / 8) - 1/2, in Q15
power = 1 << 30
for i in range(129):
    SIGMOIDS[i] = ((1 << 46) // ((1 << 30) + power) + 1 >> 1) - 16384
    power = power * 947573834 >> 30


class Stage(Learner):
    def __init__(self, reader: "Reader", scratch: "Scratch") -> None:
        super().__init__(reader, scratch)
        self.gate = reader.matrix(scratch, self.inner, self.dim)
        self.up = reader.matrix(scratch, self.inner, self.dim)
        self.down = reader.matrix(scratch, self.dim, self.inner)
        self.adapted = (self.gate, self.up, self.down)

    def forward(self, x: "Buffer", position: int, stream: int):
        s = self.scratch
        unit, gate, up = self.saved[position % s.in_flight]
        self.gate.prepare(normalise(self.dim, _ONE, x, self.gain, unit, s.input))
        pack(self.inner, self.gate.forward(s.first), s.first, gate, False)
        pack(self.inner, self.up.forward(s.first), s.first, up, False)
        self.down.prepare(swiglu(self.inner, False, gate, up, s.input, SIGMOIDS))
        pack(self.dim, self.down.forward(s.first), s.first, x, True)

    def backward(self, x: "Buffer", position: int):
        s = self.scratch
        if not s.training:
            raise ValueError("training")
        unit, by_up, by_gate = self.saved[position % s.in_flight]
        exponent = swiglu(self.inner, True, by_up, by_gate, s.input, SIGMOIDS)
        exponent = self.down.backward(unpack(self.dim, x, s.first), exponent, self.terms)
        pack(self.inner, exponent, s.second, s.packed, False)
        normed = multiply(self.dim, unit, self.gain, s.input)
        exponent = self.gate.backward(multiply(self.inner, s.packed, by_gate, s.first), normed, self.terms)
        gradient = multiply(self.inner, s.packed, by_up, s.first)
        pack(self.dim, exponent, s.second, s.packed, False)
        pack(self.dim, self.up.backward(gradient, normed, self.terms), s.second, s.packed, True)
        self.terms += 1
        norm_backward(s, self.dim, self.gain, unit, x, True)
