"""Experts with their router, and the file that ties them together.

The router is naive Bayes over hashed runs of up to three tokens. Its table has a row for each bucket, with a
byte for each expert: how much rarer that run is in its text than in the text where it is commonest, in
eighths of a bit. `flock.modes.experts` reads it alike.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.files import write_whole
from espflock.models.adapter import Adapter
from espflock.models.model import Model

FILE = "experts.safetensors"
MOST_EXPERTS = 32
BUCKETS = 8191

_FORMAT = "espflock-experts"
_VERSION = "1"
_HISTORY = 3
_POOLED = 0.1  # of each expert's shares comes from all texts, since its own lacks most runs
_STEPS_A_BIT = 8

Table = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Experts:
    experts: Mapping[str, Adapter]  # by name, in the order of the table's columns
    table: Table
    chosen: dict[int, str] = field(default_factory=dict)  # by a prompt's number, once a router has answered

    @property
    def adapters(self) -> list[Adapter]:
        return list(self.experts.values())

    def choose(self, number: int, expert: int) -> int:
        self.chosen[number] = list(self.experts)[expert]
        return expert

    def save(self, folder: Path, files: Mapping[str, Path]) -> None:
        """`files` holds each expert's adapter, somewhere in that folder."""
        listed = [[n, files[n].relative_to(folder).as_posix(), a.sha256] for n, a in self.experts.items()]
        metadata = {"format": _FORMAT, "version": _VERSION, "experts": json.dumps(listed)}
        metadata["sha256"] = _digest(metadata["experts"], self.table)
        write_whole(folder / FILE, safetensors.numpy.save({"router": self.table}, metadata))

    @classmethod
    def find(cls, path: Path | str | None, model: Model) -> "Experts | None":
        """In the folder of a run, if that trained experts."""
        if path is None:
            return None
        file = Path(path) if Path(path).name == FILE else Path(path, FILE)
        if not file.is_file():
            return None
        damaged = UserError(f"{file} is damaged. Copy the run's whole folder again, or train again.")
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                metadata = opened.metadata() or {}
                if metadata.get("format") == _FORMAT and metadata.get("version") != _VERSION:
                    raise UserError(f"{file} is in a newer format. Upgrade espflock.")
                table = opened.get_tensor("router")
        except (safetensors.SafetensorError, TypeError):
            raise damaged from None
        if metadata.get("sha256") != _digest(metadata.get("experts", ""), table):
            raise damaged
        experts = {}
        for name, place, sha256 in json.loads(metadata["experts"]):
            experts[name] = Adapter.load(file.parent / place, model)
            if experts[name].sha256 != sha256:
                raise UserError(f"{file.parent / place} is not the adapter of expert {name}. Put that back.")
        if table.shape != (BUCKETS, len(experts)):
            raise damaged
        return cls(experts, table)


def _digest(listed: str, table: Table) -> str:
    return hashlib.sha256(listed.encode() + table.tobytes()).hexdigest()


def _buckets(tokens: Sequence[int]) -> NDArray[np.int64]:
    """Of the runs that end at each token but the first."""
    ids, places, found = np.asarray(tokens, np.int64) + 1, np.zeros(len(tokens), np.int64), []
    for back in range(min(_HISTORY, len(ids))):
        places[back:] = (places[back:] * 1021 + ids[: len(ids) - back]) % 1048573
        found.append(places[max(back, 1) :] % BUCKETS)
    return np.concatenate(found)


def build_router(texts: Sequence[Iterable[Sequence[int]]]) -> Table:
    """From each expert's windows. A long text makes its expert no likelier than a short one."""
    counts = np.zeros((len(texts), BUCKETS))
    for own, windows in zip(counts, texts, strict=True):
        for tokens in windows:
            np.add.at(own, _buckets(tokens), 1)
    totals = counts.sum(axis=1, keepdims=True)
    pooled = ((counts + _POOLED) / (totals + _POOLED * BUCKETS)).mean(axis=0)
    shares = (1 - _POOLED) * counts / totals + _POOLED * pooled
    penalties = np.rint(_STEPS_A_BIT * np.log2(shares.max(axis=0) / shares))
    return np.ascontiguousarray(penalties.clip(0, 255).T, np.uint8)


def route(table: Table, tokens: Sequence[int]) -> int:
    """The first of equals."""
    return int(table[_buckets(tokens)].sum(axis=0).argmin())
