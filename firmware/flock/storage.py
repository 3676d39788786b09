"""The calls that put stage and adapter files on flash. Each is named by the start of its SHA-256."""

import os
from binascii import hexlify
from hashlib import sha256

from flock.stages import FOLDER, path_of
from flockcore import const

if False:
    from flock.node import Node

_MODEL = const("/espflock/model/")
_PART = const(".part")  # ends the name of a file that has not wholly arrived


def inventory(node: "Node") -> "dict[str, int]":
    """Each file's size by name. An upload starts with this call."""
    close(node)
    try:
        os.mkdir(FOLDER)
    except OSError:
        pass  # it is there
    return {entry[0]: entry[-1] for entry in os.ilistdir(FOLDER)}


def space(node: "Node") -> "list[int]":
    """Block size and free bytes. littlefs follows every file's blocks for it, and cannot pause."""
    block, _, _, free = os.statvfs(FOLDER)[:4]
    return [block, free * block]


def remove(node: "Node", name: str) -> None:
    key = name.split(".")[0]
    os.remove(path_of(key) + _PART * (key != name))


def begin(node: "Node", key: str, start: str) -> int:
    """The node appends the chunks that follow. What came earlier stays if its key is `start`.

    Gives the number of bytes that stay.
    """
    close(node)
    path = path_of(key) + _PART
    node.upload = open(path, "ab" if start and read(node, path) == start else "wb")  # noqa: SIM115
    return int(node.upload.seek(0, 2))


def commit(node: "Node", key: str) -> None:
    """The file gets its name only once it reads back right, so a power cut leaves no bad file."""
    close(node)
    path = path_of(key) + _PART
    if read(node, path) != key:
        raise OSError("flash does not hold what was uploaded")
    os.rename(path, path_of(key))


def set_busy(node: "Node", busy: bool) -> None:
    """A relay sends the chunks at its radio's fast rate."""
    node.link.set_busy(busy)


def copy(node: "Node", key: str, start: int, size: int) -> bytes:
    """A piece of a file, for the host."""
    with open(path_of(key), "rb") as file:
        file.seek(start)
        return file.read(size)  # type: ignore[no-any-return]


def rename(node: "Node", key: str, deployed: object = None) -> None:
    """Moves a file to the deployed model's folder. With that record, it becomes the description."""
    os.rename(path_of(key), _MODEL + ("model.json" if deployed else key))
    if deployed:
        node.about["deployed"] = deployed


def close(node: "Node") -> None:
    file, node.upload = node.upload, None
    if file:
        file.close()


def read(node: "Node", path: str) -> str:
    """Reads a file back, and gives the key of what it holds."""
    digest, piece = sha256(), bytearray(1024)
    with open(path, "rb") as file:
        while size := file.readinto(piece):
            digest.update(piece if size == len(piece) else piece[:size])
            node.pause()
    return hexlify(digest.digest()[:12]).decode()
