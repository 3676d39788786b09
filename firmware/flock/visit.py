"""A node that `espflock deploy` starts from the REPL, to bring files to this board and to its cluster.

The host ends it with Ctrl-C. If the host has gone, the board restarts, and so runs its owner's program again.
"""

import machine

from flock import borrow, densely
from flock.calls import CALLS
from flock.links.console import Console
from flock.node import Node
from flockcore import const

if False:
    from typing import Any

_PATIENCE_BEATS = const(240)  # the host may be planning


class Visited(Node):
    left = _PATIENCE_BEATS

    def keep_time(self, now: int) -> None:
        self.left = _PATIENCE_BEATS if self.host_beats else self.left - 1
        if not self.left:
            machine.reset()
        super().keep_time(now)


def alone(about: "dict[str, Any]", mac: bytes, roomy: bool) -> Node:
    """It needs no settings, kernels or link, so it serves before the firmware is installed."""
    return Visited(about, mac, Console(), None, CALLS, roomy)


def linked() -> Node:
    return densely(borrow("flock.start").prepare, Visited)  # type: ignore[no-any-return]


def serve(node: Node) -> None:
    densely(node.measure_capacity)
    node.run()
