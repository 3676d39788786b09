"""Takes up a plan. It is borrowed, since a shard has better use for its heap."""

from flock import borrow, densely, stages
from flock.stages import path_of
from flockcore import const

if False:
    from typing import Any

    from flock.node import Node


_FEW = const(8)


def load(node: "Node", plan: "dict[str, Any]") -> None:
    """`espflock.cluster.loading` makes the plan, and `flock.modes` says what its worker gets."""
    if node.about["failed_kernels"]:
        raise ValueError("kernels failed their check", node.about["failed_kernels"])
    try:
        by_number = _load_stages(node, plan) if plan["stages"] else {}
        # Only now, since a small board has no room for a worker beside the loader.
        wanted = ("flock.modes." + plan["mode"], None, None, ("Worker",))
        # In PSRAM, each collection reads all the weights, and several in a row would stop the heartbeats.
        module = __import__(*wanted) if node.roomy else densely(__import__, *wanted)
        worker = module.Worker(node, by_number, plan)
    except ValueError:
        borrow("flock.damage").remove_damaged(node, plan["stages"] or plan["slices"])
        raise
    if node.roomy:
        from flock.pinning import make_room

        node.pause()
        make_room(node)
    node.pause()
    node.measure()  # for the last time until the shard has gone
    if node.free < -node.margin // 2:  # until this call ends, a pointer on the stack may keep the loader
        raise MemoryError("the shard leaves the radio too little")
    node.shard = worker
    node.plan = node.caller[1]
    node.tokens = node.busy_ms = node.endpoint.resends = 0
    if node.link:
        node.link.set_busy(plan["fast_radio"])


def _load_stages(node: "Node", plan: "dict[str, Any]") -> "dict[int, Any]":
    """The plan lists each stage's number, the key of its weights, and that of its adapter or None."""
    is_crowded = node.link and len(node.link.neighbours()) > _FEW

    def pause() -> None:
        node.pause()
        if is_crowded:
            node.link.neighbours(True)  # their scattered entries leave few long stretches for weights

    pause()
    files = [(path_of(weights), adapter and path_of(adapter)) for _, weights, adapter in plan["stages"]]
    limits = [plan[key] for key in ("context", "chunk", "streams", "training")]
    limits += [pause, node.roomy, plan.get("held", ()), "keeps" in plan, "penalises" in plan, "group" in plan]
    loaded = stages.load(files, *limits)
    return dict(zip([entry[0] for entry in plan["stages"]], loaded))
