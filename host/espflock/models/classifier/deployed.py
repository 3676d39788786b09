"""A classifier as `flock.sensor` finds it on a board, and the adapter that it keeps there."""

import dataclasses
import hashlib
import secrets
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from espflock.models.adapter import Adapter
from espflock.models.classifier import costs
from espflock.models.classifier.quantised import Bias, Dense, QuantisedClassifier
from espflock.models.classifier.reference import BATCHES, RANK, RATE
from espflock.models.quantise import Matrix
from espflock.models.reference.fixed import rate_to_fixed
from flockcore import shard

KIND = "classifier"
SEED = 0

_STATE = struct.Struct("<4sii")
_MAGIC = b"FLT\x01"
_BLOCK = 4088  # bytes of rows that one block of flash holds, beside their header
_ROOM = (32, 128)  # the least and the most rows that a class keeps
_API_BYTES = 11_500  # of 32-bit heap, for the modules that `costs` leaves out
# `inputs` and `reset` read the model's description again, while its first copy is in use.
_FEATURE_BYTES = 144  # its scaling and its name, and its value in the owner's sample
_CLASS_BYTES = 160  # its label, and its counts of rows


def contents(model: QuantisedClassifier, adapter: Adapter | None) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the board is told, and the files that this names. An `adapter` replaces what it has learned."""
    files: dict[str, bytes] = {}

    def named(data: bytes | None) -> str | None:
        if data is None:
            return None
        files[name := hashlib.sha256(data).hexdigest()[:16]] = data
        return name

    source, start = model.source, adapter or Adapter.fresh(model, RANK, SEED)
    about = {
        "kind": KIND,
        "name": source.name,
        "sha256": model.sha256,
        "edition": secrets.randbelow(2**30 - 1) + 1 if adapter else 0,
        "sizes": source.sizes,
        "labels": source.labels,
        "inputs": source.window.channels if source.window else source.features,
        "window": source.window and source.window.spec,
        "scaling": dataclasses.astuple(model.scaling),
        "stages": [[named(stage.blob()), named(start.blob(i))] for i, stage in enumerate(model.stages)],
        "stand_ins": named(model.stand_ins_blob()),
        "room": rows_a_class(len(source.features)),
        "recipe": [SEED, BATCHES, rate_to_fixed(RATE)],
    }
    return about, files


def rows_a_class(features: int) -> int:
    return min(max(_BLOCK // (2 * features), _ROOM[0]), _ROOM[1])


def heap_bytes(model: QuantisedClassifier, adapter: Adapter | None) -> int:
    """At most, for `flock.sensor.Model`, while it saves."""
    source, rank = model.source, adapter.rank if adapter else RANK
    adapters = 3 * sum(stage.header.adapter_bytes(rank) for stage in model.stages)
    # A ring a channel for `predict` and for `learn`, and two more since short stretches hold none.
    windows = 4 * source.window.length * (len(source.window.channels) + 1) if source.window else 0
    names = sum(len(name.encode()) for name in (*source.features, *source.labels))
    description = _FEATURE_BYTES * len(source.features) + _CLASS_BYTES * len(source.labels) + 2 * names
    return _API_BYTES + costs.heap_bytes(source.sizes, rank) + adapters + windows + description


@dataclass(frozen=True)
class _Outline:
    """As much of a model as an adapter's file needs."""

    sha256: str
    stages: tuple[Dense, ...]


def learned_adapter(about: dict[str, Any], state: bytes) -> Adapter | None:
    """From the board's file. None if it changes nothing. Raises ValueError if it is damaged."""
    stages = tuple(
        Dense(
            f"dense {index}",
            shard.Header(shard.DENSE, False, inputs, outputs),
            Matrix(np.broadcast_to(np.int8(0), (outputs, inputs)), np.zeros(0, np.uint8), 0),
            Bias(np.zeros(0, np.int16), 0),
        )
        for index, (inputs, outputs) in enumerate(pairwise(about["sizes"]))
    )
    rest = state[_STATE.size :]
    if not state.startswith(_MAGIC) or len(rest) < shard.ADAPTER_START or not 0 < rest[6] <= shard.MAX_RANK:
        raise ValueError("not a board's adapter")
    rank, blobs = rest[6], {}
    for index, stage in enumerate(stages):
        size = stage.header.adapter_bytes(rank)
        blobs[index], rest = rest[:size], rest[size:]
    adapter = Adapter.fresh(_Outline(about["sha256"], stages), rank, SEED).with_blobs(blobs)
    return (
        adapter if any(each.any() for name, each in adapter.masters.items() if name.endswith("B")) else None
    )
