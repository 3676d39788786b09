"""The espflock firmware."""

import gc
import sys

if False:
    from typing import Any


def borrow(name: str) -> "Any":
    """A module that stays in the heap only while the caller holds on to it."""
    gc.collect()  # names that stay would otherwise lie scattered among the garbage
    __import__(name)
    package, last = name.rsplit(".", 1)
    delattr(sys.modules[package], last)
    return sys.modules.pop(name)


def serve() -> None:
    """Makes this board part of its cluster, until Ctrl-C."""
    from flock.memory import free_bytes

    node = borrow("flock.start").prepare()
    gc.collect()
    node.about["capacity"] = free_bytes()
    node.run()
