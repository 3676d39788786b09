"""What the host can ask of a board. A call is data: a name from `CALLS`, and arguments."""

import machine

from flock import borrow
from flock.node import Node

if False:
    from typing import Any


def describe(node: Node) -> "dict[str, Any]":
    return node.about


def neighbours(node: Node, forget: bool = False) -> "list[int]":
    return list(node.link.neighbours(forget))


def seek(node: Node, *channels: int) -> int:
    """Looks on those channels for a board that an access point holds. Gives the channel of one, or 0."""
    return int(node.link.guided(node).seek(channels))


def statistics(node: Node) -> "dict[str, int]":
    node.measure()
    return {
        "tokens": node.tokens,
        "busy_ms": node.busy_ms + node.busy_us // 1000,
        "free": node.free,
        "resends": node.endpoint.resends,
        "strays": node.endpoint.strays,
        "damaged": node.damaged(),
    }


def restart(node: Node, boots: int) -> None:
    """Ends that boot only. The reset comes before the acknowledgement, so the next boot gets the call too."""
    if boots == node.about["boots"]:
        machine.reset()


def load(node: Node, plan: "dict[str, Any]") -> None:
    node.release()  # first, since even the module needs room
    borrow("flock.loading").load(node, plan)


# Each takes the node and the call's arguments, and returns the answer. Text names a module that has such a
# function, and is in the heap only during the call. The worker of a plan adds calls of its own.
CALLS: "dict[str, Any]" = {
    "describe": describe,
    "neighbours": neighbours,
    "seek": seek,
    "statistics": statistics,
    "restart": restart,
    "load": load,
    "release": Node.release,
    "inventory": "flock.storage",
    "space": "flock.storage",
    "remove": "flock.storage",
    "begin": "flock.storage",
    "commit": "flock.storage",
    "set_busy": "flock.storage",
    "copy": "flock.storage",
    "rename": "flock.storage",
    "kernels": "flock.selftest",
    "product": "flock.checkup",
    "forward": "flock.checkup",
    "send": "flock.checkup",
    "read": "flock.checkup",
    "probe": "flock.checkup",
    "limit": "flock.power",
    "blink": "flock.blinking",
}
