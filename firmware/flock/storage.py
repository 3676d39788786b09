"""The calls that put stage and adapter files on flash. Each is named by the start of its SHA-256."""

import os
from binascii import hexlify
from hashlib import sha256

from flock.stages import FOLDER, path_of
from flockcore import const

if False:
    from flock.node import Node

_PARTIAL = const("/espflock/upload")


def inventory(node: "Node") -> "dict[str, int]":
    """Each file's size by name. An upload starts with this call."""
    try:
        os.mkdir(FOLDER)
    except OSError:
        pass  # it is there
    return {entry[0]: entry[-1] for entry in os.ilistdir(FOLDER)}


def space(node: "Node") -> "list[int]":
    """Block size and free bytes. littlefs follows every file's blocks for it, and cannot pause."""
    begin(node)  # frees what an interrupted upload took
    block, _, _, free = os.statvfs(FOLDER)[:4]
    return [block, free * block]


def remove(node: "Node", key: str) -> None:
    os.remove(path_of(key))


def begin(node: "Node") -> None:
    """The node writes the chunks that follow."""
    if node.upload:
        node.upload.close()
    node.upload = open(_PARTIAL, "wb")  # noqa: SIM115


def commit(node: "Node", key: str) -> None:
    """The file gets its name only once it reads back right, so a power cut leaves no bad file."""
    node.upload.close()
    node.upload = None
    digest = sha256()
    with open(_PARTIAL, "rb") as file:
        while piece := file.read(512):
            digest.update(piece)
            node.pause()
    if not hexlify(digest.digest()).decode().startswith(key):
        raise OSError("flash does not hold what was uploaded")
    os.rename(_PARTIAL, path_of(key))
