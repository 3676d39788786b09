"""Finds the files that have gone bad on flash. Once one is gone, the host sends it again."""

import os

from flock import borrow
from flock.stages import path_of

if False:
    from collections.abc import Iterable
    from typing import Any

    from flock.node import Node


def remove_damaged(node: "Node", entries: "Iterable[list[Any]]") -> None:
    """Each entry ends in the keys of a stage's weights, and of its adapter or None."""
    read = borrow("flock.storage").read
    for entry in entries:
        for key in filter(None, entry[-2:]):
            if read(node, path_of(key)) != key:
                os.remove(path_of(key))
