"""Finds the files that have gone bad on flash. Once one is gone, the host sends it again."""

import os
from binascii import hexlify
from hashlib import sha256

from flock.stages import path_of

if False:
    from collections.abc import Iterable
    from typing import Any

    from flock.node import Node


def remove_damaged(node: "Node", entries: "Iterable[list[Any]]") -> None:
    """Each entry ends in the keys of a stage's weights, and of its adapter or None."""
    buffer = memoryview(bytearray(512))
    for entry in entries:
        for key in filter(None, entry[-2:]):
            digest = sha256()
            with open(path_of(key), "rb") as file:
                while size := file.readinto(buffer):
                    digest.update(buffer[:size])
                    node.pause()
            if not hexlify(digest.digest()).decode().startswith(key):
                os.remove(path_of(key))
