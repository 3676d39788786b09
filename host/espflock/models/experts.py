"""Experts with their router, and the file that ties them together."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy

from espflock.errors import UserError
from espflock.files import write_whole
from espflock.models.adapter import Adapter
from espflock.models.model import Model
from espflock.models.router import BUCKETS, Table

FILE = "experts.safetensors"
MOST_EXPERTS = 32

_FORMAT = "espflock-experts"
_VERSION = "1"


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
