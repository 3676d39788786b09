"""Turns files of slices into stages. docs/formats.md gives the files."""

import os

from flock import borrow
from flock.stages import path_of
from flock.stages.head import Embedding
from flock.stages.projection import Factor
from flockcore import formats

if False:
    from typing import Any

    from flock.modes.tensor import TensorWorker


def load(
    shard: "TensorWorker",
    files: "list[list[Any]]",
    context: int,
    sizes: "list[int]",
    rows: "list[int]",
    heads: "list[int]",
    first_token: int,
) -> "list[Any]":
    """The head, then the stages between. `files` holds the keys of each stage's slice and adapter.

    `sizes` are the whole model's hidden size, the widest working vector, and the most scores.
    """
    loader, slices = borrow("flock.stages.loader"), borrow("flock.modes.tensor_stages")
    s = loader.allocate(sizes[1], sizes[2], 0)
    s.context, s.in_flight, s.streams, s.training = context, 1, 1, False
    stages: list[Any] = []

    def read(key: str, take: "Any") -> None:
        path = path_of(key)
        try:
            with open(path, "rb") as file:
                reader = loader.Reader(file.readinto, shard.node.pause)
                take(reader)
                reader.verify()
        except ValueError:
            os.remove(path)  # it has gone bad on flash; once it is gone, the host sends it again
            raise

    def take_weights(reader: "Any") -> None:
        kind = reader.header.kind
        if kind == formats.EMBEDDING:
            stages.append(Embedding(reader, s))
        elif kind == formats.ATTENTION:
            stages.append(slices.Attention(reader, s, shard, rows, heads))
        elif kind == formats.FEEDFORWARD:
            stages.append(slices.FeedForward(reader, s, shard, sizes[0]))
        else:
            stages[0] = slices.Head(reader, s, shard, stages[0], first_token)

    def take_adapter(reader: "Any") -> None:
        for projection in stages[-1].adapted:
            rank = reader.take(1)[0]
            for width in (projection.columns, projection.rows) if rank else ():
                projection.factors.append(Factor(s, reader.take(2 * rank * width), rank, width))

    for weights, adapter in files:
        read(weights, take_weights)
        if adapter:
            read(adapter, take_adapter)
    return stages
