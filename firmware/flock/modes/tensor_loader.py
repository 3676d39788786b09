"""Turns files of slices into stages. docs/reference/formats.md gives the files."""

from flock import borrow
from flock.modes.tensor_head import Rows
from flock.modes.tensor_stages import Attention, FeedForward
from flock.stages import embedding, feedforward, head, path_of

if False:
    from typing import Any

    from flock.stages import loader
    from flock.stages.factor import Factor
else:
    loader = borrow("flock.stages.loader")


def _slice(reader: "Any", worker: "Any", plan: "dict[str, Any]") -> "Any":
    kind, limits = reader.header.kind, reader.limits
    if kind == "embedding":
        return embedding.read(reader, limits)
    if kind == "head":
        return Rows(worker, plan["first_token"], limits.latest["embedding"], head.read(reader, limits))
    if kind == "feedforward":
        return FeedForward(worker, plan, reader, feedforward.SIGMOIDS)
    first, end = plan["rows"]
    return Attention(worker, plan, limits.kinds[kind].read(reader, limits, end - first, plan["heads"][1]))


class Reader(loader.Reader):
    """Its `blobs` is a reader of the adapter's slice, or None."""

    def adapter(self, rows: int, columns: int) -> "tuple[Factor, ...]":
        rank = self.blobs.take(1)[0] if self.blobs else 0
        sizes = (columns, rows) if rank else ()
        return tuple(self.factor(self.blobs.take(2 * rank * size), rank, size) for size in sizes)


def load(worker: "Any", plan: "dict[str, Any]") -> "list[Any]":
    """The head, then the stages between. `slices` holds the keys of each stage's slice and adapter.

    `sizes` are the whole model's hidden size, the widest working vector, the logits, and the most scores.
    `kind` is that of its attention.
    """
    pause = worker.node.pause
    limits = borrow("flock.stages.limits").Limits(plan["context"], 1, 1, False, pause, worker.node.roomy)
    limits.kinds[plan["kind"]] = __import__("flock.stages." + plan["kind"], None, None, ("read",))
    if "penalises" in plan:
        limits.penalises = __import__("flock.stages.penalty")
    if "narrow" in plan:
        limits.kinds[0] = __import__("flock.stages.narrow_matrix", None, None, ("read",))
    borrow("flock.stages.linker").allocate(limits, 2, *plan["sizes"][1:])
    worker.lone = limits.sequencer.value(limits.add(limits.chunk.pool))
    loaded: list[Any] = []
    for at, keys in enumerate(plan["slices"]):
        paths = [path_of(key) for key in keys if key]
        limits.held = plan["held"][at] if "held" in plan else -1
        with open(paths[0], "rb") as weights, open(paths[-1], "rb") as masters:
            adapter = loader.Reader(masters, pause) if keys[1] else None
            reader = Reader(weights, pause, limits, adapter)
            reader.path = paths[0]
            loaded.append(_slice(reader, worker, plan))
            reader.verify()
            if adapter:
                adapter.verify()
    borrow("flock.stages.finishing").finish(limits, loaded[0].out_bytes)
    return loaded[-1:] + loaded[1:-1]
