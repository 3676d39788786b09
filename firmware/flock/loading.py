"""Takes up a plan. It is borrowed, since a shard has better use for its heap."""

import gc
import sys

from flock import borrow, stages
from flockcore import const

if False:
    from typing import Any

    from flock.node import Node


_FEW = const(8)
_FOR_TEXT = const(("stages.attention", "stages.feedforward", "stages.head", "jobs", "modes.pipeline"))


def load(
    node: "Node",
    held: "list[list[Any]]",
    owners: "list[int]",
    context: int,
    in_flight: int,
    streams: int,
    training: bool,
    fast: bool,
    mode: str = "",
    *settings: object,
) -> None:
    """`held` lists each stage's number, its weights' key, and its adapter's key or None."""
    if node.about["failed_kernels"]:
        raise ValueError("kernels failed their check", node.about["failed_kernels"])
    is_crowded = len(getattr(node.link, "macs", ())) > _FEW

    def pause() -> None:
        node.pause()
        if is_crowded:
            _forget_neighbours(node.link)

    is_classifier = "rows" in settings
    # It needs their room, and small objects must fill the gaps before they split what the weights leave.
    for name in _FOR_TEXT if is_classifier else ():
        if "flock." + name in sys.modules:
            borrow("flock." + name)
            gc.collect()
    pause()
    files = borrow("flock.storage").files_of(held)
    try:
        loaded = stages.load(files, context, in_flight, streams, training, pause)
    except ValueError:  # a file has gone bad on flash; once it is gone, the host sends it again
        borrow("flock.storage").discard(held)
        raise
    borrow("flockcore.formats", False)  # which only the loader needed
    by_number = dict(zip([entry[0] for entry in held], loaded))
    if 0 in by_number and not is_classifier:
        __import__("flock.jobs")  # only the lead needs it
    # Only now, since a small board has no room for a mode beside the loader.
    if mode:
        kind = borrow("flock.modes." + mode).Worker
    else:
        from flock.modes.pipeline import PipelineWorker

        kind = PipelineWorker
    shard = kind(node, by_number, owners, in_flight, streams, *settings)
    if stages.roomy:
        node.pause()
        borrow("flock.pinning", False).make_room(node)
    serve(node, shard, fast)


def _forget_neighbours(radio: "Any") -> None:
    """Their scattered entries leave few long stretches for weights. Heartbeats bring them back."""
    radio.macs.clear()
    radio.senders().clear()
    while radio.peers:
        radio.driver.del_peer(radio.peers.pop())


def serve(node: "Node", shard: "Any", fast: bool) -> None:
    node.pause()
    node.measure()  # for the last time until the shard has gone
    if node.free < 0:
        raise MemoryError("the shard leaves the radio too little")
    node.shard = shard
    node.plan = node.caller[1]
    node.tokens = node.busy_ms = node.endpoint.resends = 0
    if node.link:
        node.link.set_busy(fast)


def positional(plan: "Any", *rest: "Any") -> "Any":
    """Until the workers take the plan."""
    if rest:
        return (plan,) + rest
    names = (
        "stages owners context in_flight streams training fast_radio "
        + {
            "pipeline": "",
            "experts": "mode",
            "speculative": "mode table",
            "tensor": "mode place steps slices context sizes rows heads first_token",
            "federated": "mode spills trainee " + ("batch decay clip" if "batch" in plan else "stand_ins"),
        }[plan["mode"]]
    )
    return [plan[name] for name in names.split()]
