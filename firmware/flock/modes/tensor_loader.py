"""Turns files of slices into stages. docs/reference/formats.md gives the files."""

import os

from flock import borrow
from flock.modes.tensor_stages import Attention, FeedForward, Head
from flock.stages import embedding, path_of

if False:
    from typing import Any

    from flock.stages import loader
    from flock.stages.projection import Factor
else:
    loader = borrow("flock.stages.loader")


def _embedding(reader: "Any", *_: object) -> "Any":
    stage = embedding.Stage()
    embedding.read(stage, reader, reader.limits)
    return stage


_SLICES: "Any" = {"embedding": _embedding, "attention": Attention, "feedforward": FeedForward, "head": Head}


class Reader(loader.Reader):
    """Its `blobs` is a reader of the adapter's slice, or None."""

    def adapter(self, rows: int, columns: int) -> "tuple[Factor, ...]":
        rank = self.blobs.take(1)[0] if self.blobs else 0
        sizes = (columns, rows) if rank else ()
        return tuple(self.factor(self.blobs.take(2 * rank * size), rank, size) for size in sizes)


def load(worker: "Any", plan: "dict[str, Any]") -> "list[Any]":
    """The head, then the stages between. `slices` holds the keys of each stage's slice and adapter.

    `sizes` are the whole model's hidden size, the widest working vector, the logits, and the most scores.
    """
    scratch = loader.allocate(1, 2, *plan["sizes"][1:])
    limits, pause = loader.Limits(plan["context"], 1, 1, False, worker.node.roomy), worker.node.pause
    loaded: list[Any] = []
    for keys in plan["slices"]:
        paths = [path_of(key) for key in keys if key]
        try:
            with open(paths[0], "rb") as weights, open(paths[-1], "rb") as masters:
                adapter = loader.Reader(masters, pause) if keys[1] else None
                reader = Reader(weights, pause, scratch, limits, loaded, adapter)
                loaded.append(_SLICES[reader.header.kind](reader, worker, plan))
                reader.verify()
                if adapter:
                    adapter.verify()
        except ValueError:
            for path in paths:
                os.remove(path)  # it has gone bad on flash; once it is gone, the host sends it again
            raise
    return loaded[-1:] + loaded[1:-1]
