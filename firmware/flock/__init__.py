"""The espflock firmware."""

import gc
import sys

if False:
    from typing import Any


def borrow(name: str) -> "Any":
    """A module of this package that stays in the heap only while the caller holds on to it."""
    __import__("flock." + name)
    del sys.modules["flock." + name]
    return globals().pop(name)


def serve() -> None:
    """Makes this board part of its cluster, until Ctrl-C."""
    from flock.memory import free_bytes

    node = borrow("start").prepare()
    gc.collect()
    node.about["capacity"] = free_bytes()
    node.run()
