"""Loads a classifier for rounds, on a board that has none deployed."""

import sys

from flock import borrow
from flock.learner import Network

if False:
    from typing import Any


def load(node: "Any", held: "Any") -> Network:
    # A small board needs their room. A language model imports them again.
    for name in ("stages.attention", "stages.feedforward", "stages.head", "jobs", "pipeline"):
        if "flock." + name in sys.modules:
            borrow("flock." + name)
    try:
        return Network(borrow("flock.storage").files_of(held), node.pause)
    except ValueError:  # a file has gone bad on flash; once it is gone, the host sends it again
        borrow("flock.storage").discard(held)
        raise
