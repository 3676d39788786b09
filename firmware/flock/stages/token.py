"""One token of a chunk, or a classifier's row."""

from flock.kernels.vectors import largest, softmax
from flock.stages.records import Record, int32
from flockcore import const

if False:
    from flockcore.formats import Buffer

_MAX_GAP = const(0x100000)  # 256 bits, in Q12


class Token(Record):
    """Its vectors have room for a wide one, or a packed one."""

    number: int  # in the chunk
    position: int
    place: int  # of what each stage has saved of it
    x: "Buffer"  # packed: a stage's input, and then its output
    input: "Buffer"  # of a matrix
    input_exponent: int
    ratios: "Buffer"  # an input or a gradient, in the form that the kernels' tier multiplies by
    prepared: int  # the exponent of that
    middle: "Buffer"  # between an adapter's two factors
    offered: int  # the exponent of that
    out: "Buffer"  # of a matrix
    exponent: int  # of that
    target: int  # a token's id or a class
    top: int  # the likeliest, or the drawn
    loss: int  # Q12 nats

    def cross_entropy(self, count: int, exponent: int, powers: "Buffer", fine: bool):
        """Sets `top` and `loss`. The base-2 logits in `out` become probabilities in Q29."""
        assert 0 <= self.target < count
        self.top = largest(count, self.out)
        gap = (int32(self.out)[self.top] >> 1) - (int32(self.out)[self.target] >> 1)
        self.set_loss(gap, exponent, softmax(count, exponent, self.out, 1, powers, 29, fine))

    def set_loss(self, bits: int, exponent: int, total: int):
        """From half of what the target's logit lacks of the top one, and from what the softmax gave."""
        shift = -13 - exponent
        bits = min(bits >> shift if shift >= 0 else min(bits, _MAX_GAP) << min(-shift, 9), _MAX_GAP)
        # Add log2(total): its whole part, then a polynomial for the rest.
        while total >> 15:
            total >>= 1
            bits += 4096
        total -= 16384
        series = 23577 - ((11141 - ((5335 - (1389 * total >> 14)) * total >> 14)) * total >> 14)
        bits += series * total + 32768 >> 16
        self.loss = bits * 355 - (bits * 7 >> 6) + 256 >> 9  # times ln 2
