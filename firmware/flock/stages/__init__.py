"""Loads a board's stages. The reference in espflock.models.reference takes the same steps."""

import gc
import os
import sys

from flock.stages.scratch import Scratch
from flockcore import shard

if False:
    from typing import Any


def load(
    files: "list[tuple[str, str | None]]", context: int, in_flight: int, streams: int, training: bool
) -> "list[Any]":
    """`files` holds the path of each stage's weights, and that of its adapter or None."""
    if not 0 < context <= shard.MAX_CONTEXT:
        raise ValueError("context")
    headers = []
    for path, _ in files:
        with open(path, "rb") as file:
            headers.append(shard.Reader(file.readinto).header)
        __import__("flock.stages." + headers[-1].kind)
    gc.collect()  # what importing left would split the heap
    scratch = Scratch(headers, context, in_flight, streams, training)
    stages = []
    for path, adapter_path in files:
        adapter = None
        if adapter_path:
            adapter = bytearray(os.stat(adapter_path)[6])
            with open(adapter_path, "rb") as file:
                file.readinto(adapter)
        with open(path, "rb") as file:
            reader = shard.Reader(file.readinto)
            stages.append(sys.modules["flock.stages." + reader.header.kind].Stage(reader, scratch, adapter))
            reader.verify()
    return stages
