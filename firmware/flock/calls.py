"""What the host can ask of a board. A call is data: a name from these tables, and arguments."""

import gc

from flock.memory import free_bytes
from flock.pipeline import Shard
from flock.stages import load as load_stages
from flock.storage import Storage, path_of
from flockcore import messages

if False:
    from typing import Any

    from flock.node import Node

_STORAGE_CALLS = ("inventory", "remove", "begin", "commit")
_BOARD_CALLS = ("describe", "release", "load", "adapter", "statistics", "neighbours")
_JOBS = ("score", "train", "generate")  # these answer when they finish


class Calls:
    def __init__(self, node: "Node") -> None:
        self.node = node
        self.storage = Storage()

    def run(self, call: "list[Any]") -> None:
        node = self.node
        name = call.pop(0)
        if name in _JOBS:
            getattr(self.current_shard(), name)(*call)
        elif name in _STORAGE_CALLS or name in _BOARD_CALLS:
            target = self if name in _BOARD_CALLS else self.storage
            node.answer(node.caller, messages.REPLY, getattr(target, name)(*call))
        else:
            raise ValueError("no such call", name)

    def current_shard(self) -> Shard:
        node = self.node
        if not node.shard or node.caller[1] != node.plan:
            raise ValueError("this board does not serve plan", node.caller[1])
        return node.shard

    def describe(self) -> "dict[str, Any]":
        return self.node.about

    def neighbours(self) -> "list[int]":
        return list(self.node.link.neighbours())

    def release(self) -> None:
        node = self.node
        node.shard = None
        node.plan = 0
        for peer in list(node.endpoint.senders):
            if peer != node.caller[0]:
                del node.endpoint.senders[peer]
        if node.link:
            node.link.set_busy(False)
        gc.collect()

    def load(
        self, held: "list[list[Any]]", owners: "list[int]", context: int, in_flight: int, training: bool
    ) -> None:
        """`held` lists each stage's number, its weights' key, and its adapter's key or None."""
        self.release()
        node = self.node
        if node.about["failed_kernels"]:
            raise ValueError("kernels failed their check", node.about["failed_kernels"])
        files = [(path_of(weights), adapter and path_of(adapter)) for _, weights, adapter in held]
        loaded = load_stages(files, context, in_flight, 1, training)
        gc.collect()
        if free_bytes() < 0:
            raise MemoryError("the shard leaves the radio too little")
        node.shard = Shard(node, dict(zip([entry[0] for entry in held], loaded)), owners, in_flight)
        node.plan = node.caller[1]
        node.tokens = node.busy_ms = node.endpoint.resends = 0
        if node.link:
            node.link.set_busy(True)

    def adapter(self, stage: int, start: int, size: int) -> bytes:
        return bytes(memoryview(self.current_shard().stages[stage].adapter)[start : start + size])

    def statistics(self) -> "dict[str, int]":
        node = self.node
        gc.collect()
        return {
            "tokens": node.tokens,
            "busy_ms": node.busy_ms + node.busy_us // 1000,
            "free": free_bytes(),
            "resends": node.endpoint.resends,
            "damaged": node.console.damaged + (node.link.damaged if node.link else 0),
        }
