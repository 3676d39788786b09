"""The espflock firmware."""

import gc
import sys


def serve() -> None:
    """Makes this board part of its cluster, until Ctrl-C."""
    from flock.memory import free_bytes

    node = __import__("flock.start").start.prepare()
    for name in ("start", "selftest"):  # these run once, so their heap goes to the model
        del sys.modules["flock." + name], globals()[name]
    gc.collect()
    node.about["capacity"] = free_bytes()
    node.run()
