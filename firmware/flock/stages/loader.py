"""Turns files into stages. Only this module knows their format, so neither stays in the heap."""

import gc
import os
import struct
from array import array

from flock import borrow
from flock.stages import Scratch, roomy
from flock.stages.projection import Factor, Projection, ceil_log2
from flockcore import const

if False:
    from collections.abc import Callable
    from typing import Any

    from flockcore import formats
else:
    formats = borrow("flockcore.formats")  # so that it leaves the heap with this module

_ROOMY_PIECES = const(8)  # of the usual size, as one


class Reader(formats.Reader):
    def __init__(self, readinto: "Callable[[bytearray], int]", pause: "Callable[[], object]") -> None:
        self.pause = pause
        super().__init__(readinto)

    def take(self, size: int) -> bytearray:
        self.pause()
        return super().take(size)

    def matrix(self, scratch: Scratch, rows: int, columns: int) -> Projection:
        matrix = Projection(scratch, rows, columns)
        matrix.width = width = formats.padded(columns)
        matrix.step = step = formats.piece_rows(columns) * (_ROOMY_PIECES if roomy else 1)
        # 127 * 2**23 < 2**30, which leaves the top bit for the adapter.
        matrix.bits = min(14, 23 - ceil_log2(columns))
        matrix.gradient_bits = min(14, 23 - ceil_log2(rows))
        matrix.exponent = struct.unpack("<h", self.take(2))[0] + 8  # products use scale / 256
        matrix.scales = self.take(rows)
        matrix.pieces = []
        for row in range(0, rows, step):
            matrix.pieces.append(self.take(min(step, formats.padded(rows) - row) * width))
        return matrix


def load(
    files: "list[tuple[str, str | None]]",
    context: int,
    in_flight: int,
    streams: int,
    training: bool,
    pause: "Callable[[], object]" = bool,
) -> "list[Any]":
    """`files` holds the path of each stage's weights, and that of its adapter or None.

    It calls `pause` between short spells of work.
    """
    if context > formats.MAX_CONTEXT:
        raise ValueError("context")
    kinds = []
    width = scores = gradients = 0
    for path, _ in files:
        with open(path, "rb") as file:
            header = Reader(file.readinto, pause).header
        width = max(width, header.dim)
        name = header.kind
        if name in (formats.EMBEDDING, formats.HEAD):
            name = formats.HEAD
            scores = formats.padded(header.inner) + 2
        else:
            width = max(width, header.inner)
        if name == formats.ATTENTION:
            gradients = header.inner // header.head_size // header.kv_heads * context
        module: Any = __import__("flock.stages." + name, None, None, ["Stage"])
        kinds.append(module.Embedding if header.kind == formats.EMBEDDING else module.Stage)
    scratch = allocate(width, max(scores, gradients), gradients if training else 0)
    scratch.context = context
    scratch.in_flight = in_flight if training else 1
    scratch.streams = streams
    scratch.training = training
    gc.collect()  # what importing left would split the heap
    stages = []
    for path, adapter in files:
        with open(path, "rb") as file:
            reader = Reader(file.readinto, pause)
            blobs = read_blobs(adapter, reader.header) if adapter else None
            stages.append(kinds.pop(0)(reader, scratch))
            reader.verify()
        if blobs:
            adapt(stages[-1], blobs)
    return stages


def read_blobs(path: str, header: formats.Header) -> "list[bytearray]":
    """An adapter, alone or followed by a prior and its importance."""
    blobs = []
    with open(path, "rb") as file:
        start = file.read(formats.ADAPTER_START)
        size = header.adapter_bytes(start[6], start[7]) if len(start) == formats.ADAPTER_START else 0
        file.seek(0)
        for _ in range(3 if os.stat(path)[6] == 3 * size else 1):
            blobs.append(bytearray(min(size, os.stat(path)[6])))
            file.readinto(blobs[-1])
            header.check(blobs[-1])
    return blobs


def allocate(width: int, scores: int, gradients: int) -> Scratch:
    s = Scratch()
    size = 4 * formats.padded(width)
    s.input = bytearray(size)
    s.ratios = bytearray(size + 8)
    s.first = bytearray(size)
    s.second = bytearray(size)
    s.third = bytearray(size)
    s.packed = bytearray(2 * width + 2)
    s.scores = array("i", range(scores))
    s.gradients = bytearray(4 * gradients)
    s.weights = bytearray(4 * formats.MAX_RANK)
    s.embedding = None
    s.exponent = s.shift = 0
    s.powers = array("H", range(256))
    power = 1 << 30
    for i in range(256):
        s.powers[i] = power + 16384 >> 15
        power = power * 1070838486 + (1 << 29) >> 30
    return s


def adapt(stage: "Any", blobs: "list[bytearray]") -> None:
    stage.blobs = blobs
    rank, omitted = blobs[0][6], blobs[0][7]
    start = formats.ADAPTER_START
    for projection in stage.adapted:
        for width in () if omitted & 1 else (projection.columns, projection.rows):
            factor = Factor(stage.scratch, memoryview(blobs[0])[start:], rank, width)
            if len(blobs) > 1:
                factor.prior = [memoryview(blob)[start:] for blob in blobs[1:]]
            projection.factors.append(factor)
            start += 2 * rank * width
        omitted >>= 1
