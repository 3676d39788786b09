"""What attention and feed-forward have in common: a norm, saved vectors and an adapter."""

from flock.stages.scratch import Scratch
from flockcore import shard

if False:
    from flock.stages.lora import Factor
    from flock.stages.projection import Projection


class Residual:
    def __init__(self, reader: shard.Reader, scratch: Scratch) -> None:
        self.scratch = scratch
        self.dim = dim = reader.header.dim
        self.inner = inner = reader.header.inner
        self.gain = reader.take(2 * dim + 8)
        # For each token in flight: its `unit`, and two packed vectors of the inner width.
        self.saved = [
            (bytearray(2 * dim + 6), bytearray(2 * inner + 2), bytearray(2 * inner + 2))
            for _ in range(scratch.slots)
        ]
        self.factors: list[Factor] = []

    def adapt(self, header: shard.Header, blob: "bytearray | None", projections: "tuple[Projection, ...]"):
        self.blob = blob
        if blob is None:
            return
        from flock.stages.lora import Lora

        rank = header.adapter_rank(blob)
        masters = memoryview(blob)[shard.ADAPTER_HEADER_BYTES :]
        for projection in projections:
            projection.lora = lora = Lora(projection, masters, rank)
            self.factors += [lora.a, lora.b]
            masters = masters[2 * rank * (self.dim + self.inner) :]

    @property
    def adapter(self) -> "bytearray | None":
        """The masters live in the blob, so only its checksum can be out of date."""
        if self.blob:
            self.blob[-4:] = shard.checksum(memoryview(self.blob)[:-4])
        return self.blob

    def update(self, rate: int):
        for factor in self.factors:
            factor.update(rate)
