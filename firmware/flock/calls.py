"""What the host can ask of a board. A call is data: a name from a table, and arguments."""

import gc

import machine

from flock import borrow
from flockcore import const, messages

if False:
    from typing import Any

    from flock.node import Node

_STORAGE_CALLS = const(("inventory", "space", "remove", "begin", "commit"))
_JOBS = const(("score", "train", "generate"))  # these answer when they finish


def _empty(holders: "Any") -> None:
    for holder in holders:
        for name in holder.__dict__:
            setattr(holder, name, None)


class Calls:
    CALLS: "Any" = ("describe", "release", "load", "statistics", "neighbours", "seek", "adapter", "restart")

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.storage: Any = None  # only from the first storage call until a shard needs its heap

    def run(self, call: "list[Any]") -> None:
        node = self.node
        name = call.pop(0)
        if node.shard and name in node.shard.CALLS:
            getattr(self.current_shard(), name)(*call)
            return
        if name in self.CALLS:
            result = getattr(self, name)(*call)
        elif name in _STORAGE_CALLS:
            self.storage = self.storage or borrow("flock.storage").Storage(node.pause)
            result = getattr(self.storage, name)(*call)
        else:
            self.run_other(name, call)
            return
        node.answer(node.caller, messages.REPLY, result)

    def run_other(self, name: str, arguments: "list[Any]") -> None:
        node = self.node
        if name in _JOBS:
            from flock.jobs import Text, Window  # which a deployed classifier never needs

            (Text if name == "generate" else Window)(self.current_shard(), *arguments)
            return
        module = borrow("flock." + {"limit": "power", "blink": "blinking"}.get(name, "checkup"))
        if name not in module.CALLS:
            raise ValueError("no such call", name)
        node.answer(node.caller, messages.REPLY, getattr(module, name)(node, *arguments))

    def current_shard(self) -> "Any":
        node = self.node
        if not node.shard or node.caller[1] != node.plan:
            raise ValueError("this board does not serve plan", node.caller[1])
        return node.shard

    def describe(self) -> "dict[str, Any]":
        return self.node.about

    def neighbours(self, forget: bool = False) -> "list[int]":
        return list(self.node.link.neighbours(forget))

    def seek(self, *channels: int) -> int:
        """Looks on those channels for a board that an access point holds. Gives the channel of one, or 0."""
        return int(self.node.link.guided(self.node).seek(channels))

    def release(self) -> None:
        node = self.node
        shard = node.shard
        node.shard = self.storage = None
        if shard:  # a pointer that its work has left on the stack would keep all of it in the heap
            shard.inbox.clear()
            try:
                _empty(getattr(shard, "stages", {}).values())
                _empty((shard,))
            except MemoryError:  # which may be why it is released
                pass
            shard = None
        node.plan = 0
        # No late frame of an older plan is then delivered, even one that came by another relay.
        for connections in (node.endpoint.senders, node.endpoint.receivers):
            for peer in list(connections):
                if peer != node.caller[0]:
                    del connections[peer]
        if node.link:
            node.link.set_busy(False)
        gc.collect()

    def statistics(self) -> "dict[str, int]":
        node = self.node
        node.measure()
        return {
            "tokens": node.tokens,
            "busy_ms": node.busy_ms + node.busy_us // 1000,
            "free": node.free,
            "resends": node.endpoint.resends,
            "strays": node.endpoint.strays,
            "damaged": node.console.damaged + (node.link.damaged if node.link else 0),
        }

    def restart(self) -> None:
        machine.reset()

    def load(self, *plan: object) -> None:
        self.release()
        module = borrow("flock.loading")
        module.load(self.node, *module.positional(*plan))

    def adapter(self, stage: int, start: int, size: int, blob: "int | None") -> bytes:
        """A piece of one of the stage's blobs, or with None, of its checkpoint."""
        shard = self.current_shard()
        if blob is not None:
            return bytes(memoryview(shard.stages[stage].sealed(blob))[start : start + size])
        shard.save()
        with open(shard.path_of(stage), "rb") as file:
            file.seek(start)
            piece: bytes = file.read(size)
            return piece
