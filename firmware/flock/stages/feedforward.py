"""The SwiGLU feed-forward network."""

from array import array

from flock.kernels.nonlinear import normalise, swiglu
from flock.kernels.vector import multiply, pack, unpack
from flock.stages.projection import Projection
from flock.stages.residual import Residual
from flock.stages.scratch import ONE, Scratch, decay
from flockcore import shard

# sigmoid(i / 8) - 1/2, in Q15
SIGMOIDS = array(
    "H", [((1 << 46) // ((1 << 30) + value) + 1 >> 1) - 16384 for value in decay(129, 947573834)]
)


class Stage(Residual):
    def __init__(self, reader: shard.Reader, scratch: Scratch, adapter: "bytearray | None") -> None:
        super().__init__(reader, scratch)
        self.gate = Projection(reader, scratch, self.inner, self.dim)
        self.up = Projection(reader, scratch, self.inner, self.dim)
        self.down = Projection(reader, scratch, self.dim, self.inner)
        self.adapt(reader.header, adapter, (self.gate, self.up, self.down))

    def forward(self, x: "shard.Buffer", position: int, stream: int):
        s, hidden = self.scratch, self.inner
        unit, gate, up = self.saved[position % s.slots]
        self.gate.prepare(normalise(self.dim, ONE, x, self.gain, unit, s.input))
        pack(hidden, self.gate.forward(s.first), s.first, gate, False)
        pack(hidden, self.up.forward(s.first), s.first, up, False)
        self.down.prepare(swiglu(hidden, False, gate, up, s.input, SIGMOIDS))
        pack(self.dim, self.down.forward(s.first), s.first, x, True)

    def backward(self, x: "shard.Buffer", position: int):
        s, hidden = self.scratch, self.inner
        unit, by_up, by_gate = self.saved[position % s.slots]
        exponent = swiglu(hidden, True, by_up, by_gate, s.input, SIGMOIDS)
        exponent = self.down.backward(unpack(self.dim, x, s.first), exponent, position)
        pack(hidden, exponent, s.second, s.packed, False)
        normed = multiply(self.dim, unit, self.gain, s.input)
        exponent = self.gate.backward(multiply(hidden, s.packed, by_gate, s.first), normed, position)
        slope = multiply(hidden, s.packed, by_up, s.first)
        pack(self.dim, exponent, s.second, s.packed, False)
        pack(self.dim, self.up.backward(slope, normed, position), s.second, s.packed, True)
        s.norm_backward(self.dim, self.gain, unit, x, True)
