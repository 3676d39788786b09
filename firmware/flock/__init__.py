"""The espflock firmware."""

import gc
import sys

import vfs

if False:
    from typing import Any

# Until they are listed here, each import of these looks for six files on the flash first.
for name in ("array", "binascii", "hashlib", "io", "json", "machine", "os", "select", "struct", "time"):
    sys.modules[name] = __import__(name)


def densely(work: "Any", *arguments: object) -> "Any":
    """Collects often meanwhile. What stays would otherwise lie scattered, and leave no long stretch free."""
    usual = gc.threshold()
    gc.collect()
    gc.threshold(1024 if "C3" in sys.implementation._machine else 4096)  # whose heap is by far the smallest
    try:
        return work(*arguments)
    finally:
        gc.threshold(usual)


def borrow(name: str, collect: bool = True) -> "Any":
    """A module that stays in the heap only while the caller holds on to it, as do the layouts of files."""
    layouts = []
    for each in ("formats", "adapters", "learned"):
        if "flockcore." + each not in sys.modules:
            layouts.append("flockcore." + each)
    if collect:
        densely(__import__, name)
    else:
        __import__(name)
    for each in layouts:
        if each in sys.modules:
            forget(each)
    return forget(name)


def forget(name: str) -> "Any":
    package, last = name.rsplit(".", 1)
    delattr(sys.modules[package], last)
    return sys.modules.pop(name)


try:
    vfs.umount("/_")  # after an import that Ctrl-C ended
except OSError:
    pass
vfs.mount(borrow("flock.archive"), "/_")
__path__ = "/_"  # type: ignore[assignment]
sys.path.insert(0, "/_")
__import__("flockcore")
sys.path.pop(0)


def serve() -> None:
    """Makes this board part of its cluster, until Ctrl-C."""
    try:  # first, since a classifier may leave no room for what `flock.start` imports
        with open("/espflock/model/model.json") as file:
            kind = __import__("json").load(file).get("kind")
    except OSError:
        kind = None
    if kind == "classifier":
        from flock.rounds import stand_by

        stand_by()
    node = densely(borrow("flock.start").prepare)
    densely(node.measure_capacity)
    node.run()
