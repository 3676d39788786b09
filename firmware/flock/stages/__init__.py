"""Loads a board's stages. Those of espflock.models.reference take the same steps, under the same names."""

import gc
import os
from array import array

from flockcore import shard

if False:
    from typing import Any


def load(
    files: "list[tuple[str, str | None]]", context: int, in_flight: int, streams: int, training: bool
) -> "list[Any]":
    """`files` holds the path of each stage's weights, and that of its adapter or None."""
    if context > shard.MAX_CONTEXT:
        raise ValueError("context")
    kinds = []
    width = scores = slopes = 0
    for path, _ in files:
        with open(path, "rb") as file:
            header = shard.Reader(file.readinto).header
        width = max(width, header.dim)
        name = header.kind
        if name in (shard.EMBEDDING, shard.HEAD):
            name = shard.HEAD
            scores = shard.padded(header.inner) + 2
        else:
            width = max(width, header.inner)
        if name == shard.ATTENTION:
            slopes = header.inner // header.head_size // header.kv_heads * context
        module: Any = __import__("flock.stages." + name, None, None, ["Stage"])
        kinds.append(module.Embedding if header.kind == shard.EMBEDDING else module.Stage)
    scratch = Scratch(width, max(scores, slopes), slopes if training else 0)
    scratch.context = context
    scratch.in_flight = in_flight if training else 1
    scratch.streams = streams
    scratch.training = training
    gc.collect()  # what importing left would split the heap
    stages = []
    for path, adapter in files:
        blob = None
        if adapter:
            blob = bytearray(os.stat(adapter)[6])
            with open(adapter, "rb") as file:
                file.readinto(blob)
        with open(path, "rb") as file:
            reader = shard.Reader(file.readinto)
            stages.append(kinds.pop(0)(reader, scratch, blob))
            reader.verify()
    return stages


class Scratch:
    """The working vectors that a board's stages share, and their workload."""

    if False:
        context: int
        in_flight: int
        streams: int
        training: bool
        exponent: int  # of `input`
        shift: int  # from `input` to the odd numbers behind `ratios`

    def __init__(self, width: int, scores: int, slopes: int) -> None:
        size = 4 * shard.padded(width)
        self.input = bytearray(size)  # of the projection at hand
        self.ratios = bytearray(size + 8)
        self.first = bytearray(size)
        self.second = bytearray(size)
        self.third = bytearray(size)
        self.packed = bytearray(2 * width + 2)
        self.scores = array("i", range(scores))
        self.slopes = bytearray(4 * slopes)
        self.weights = bytearray(4 * shard.MAX_RANK)
        self.embedding: Any = None  # its matrix, for a tied head
        self.exponent = self.shift = 0
        self.powers = array("H", range(256))  # 2**(-i / 256) in Q15
        power = 1 << 30
        for i in range(256):
            self.powers[i] = power + 16384 >> 15
            power = power * 1070838486 + (1 << 29) >> 30
