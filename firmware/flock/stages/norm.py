"""The stages of a transformer that begin with an RMSNorm. A classifier never imports this."""

from flock.kernels.vectors import multiply, normalise_backward, pack
from flock.stages.chain import Stage

if False:
    from flock.stages.loader import Limits, Reader, Scratch
    from flockcore.formats import Buffer


class Normed(Stage):
    def __init__(self, reader: "Reader", scratch: "Scratch", limits: "Limits", is_block: bool = True) -> None:
        super().__init__(reader, scratch, limits)
        self.gain = reader.take(2 * self.dim + 8)
        # For each token in flight through a block: its `unit`, and two packed vectors of the inner width.
        self.saved = []
        size = 2 * self.inner + 2
        for _ in range(limits.in_flight if is_block else 0):
            self.saved.append((bytearray(2 * self.dim + 6), bytearray(size), bytearray(size)))

    def norm_backward(self, gradient: "Buffer", unit: bytearray, x: "Buffer", add: bool):
        """From the packed `gradient` of the norm's output to that of its input, in `x` or added to it.

        It works in the first working vector.
        """
        dim, gain, wide = self.dim, self.gain, self.scratch.vectors[0]
        pack(dim, multiply(dim, gradient, gain, wide), wide, gradient, False)
        pack(dim, normalise_backward(dim, gain[-2], gradient, unit, wide), wide, x, add)
