"""An adapter from the blobs that boards hold, for a base model that is not at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from espflock.defaults import TARGETS
from espflock.models.adapter import Adapter
from espflock.models.quantise import Attention, FeedForward
from flockcore import formats

_ADAPTED = {
    formats.ATTENTION: Attention.adapted,
    formats.FEEDFORWARD: FeedForward.adapted,
    formats.DENSE: (formats.DENSE,),
}
_TOWARDS_THE_STREAM = ("o", "down")


@dataclass(frozen=True)
class _Outline:
    sha256: str
    stages: tuple[Any, ...]


def adapter_of(base_sha256: str, parts: Mapping[int, tuple[formats.Header, bytes]]) -> Adapter:
    """From each adapted stage's header and blob. Raises ValueError if one is damaged."""
    stages = [SimpleNamespace(adapted=())] * (max(parts) + 1)
    targets: set[str] = set()
    for index, (header, blob) in parts.items():
        rank, adapted = header.check(blob), _ADAPTED[header.kind]
        targets |= {matrix for bit, matrix in enumerate(adapted) if not blob[7] >> bit & 1}
        weights = np.broadcast_to(0, (header.inner, header.dim))
        matrices = {
            name: SimpleNamespace(weights=weights.T if name in _TOWARDS_THE_STREAM else weights)
            for name in adapted
        }
        stages[index] = SimpleNamespace(name=f"stage {index}", header=header, adapted=adapted, **matrices)
    fresh = Adapter.fresh(_Outline(base_sha256, tuple(stages)), rank, 0, targets - {formats.DENSE} or TARGETS)
    return fresh.with_blobs({index: blob for index, (_, blob) in parts.items()})
