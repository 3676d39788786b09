"""The language models that some boards run already: their adapters, and what an update would break."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from espflock.cluster.loading import key_of
from espflock.devices.deployment import TEXT, Deployment
from espflock.devices.flashing.ownership import MODEL_FOLDER, STAGES
from espflock.devices.names import shown
from espflock.devices.private import make_private_dir, private_dir
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.lexicon import Lexicon
from espflock.models.model import Model, adapter_of
from espflock.modes.deployed.stopped import StoppedBoard
from espflock.modes.staying import Placement
from espflock.template import Template
from flockcore import formats

_HEADER_BYTES = 24  # of a stage file, with its checksum

Read = Callable[[str, str, int | None], bytes]  # so many bytes, or all, of the file with that MAC and key


@dataclass(eq=False)
class Writer:
    """The lead's plan decides what it is. Without the lead, only its other boards' record is known."""

    record: Deployment
    lead: StoppedBoard | None
    members: list[StoppedBoard]  # those of its boards that are on USB
    adapter: Adapter | None = None  # once `pull` has it
    words: bytes | None = None  # its lexicon's file, once that has been read

    def held(self) -> Iterator[tuple[str, int, str, str | None]]:
        for _, mac, held in self.lead.visit.about["boards"] if self.lead else ():
            for index, weights, adapter in held:
                yield mac, index, weights, adapter

    @property
    def has_adapter(self) -> bool:
        """Or may have: a board that the first release deployed does not know."""
        return bool(self.record.adapter or not self.record.boards or any(key for *_, key in self.held()))

    def files_on(self, board: StoppedBoard) -> set[str] | None:
        """The stage files that it needs there. None if that is not known."""
        return self.lead.visit.stages_on(board.visit.mac) if self.lead else None

    @property
    def absent(self) -> list[str]:
        """The MACs of its boards that are not on USB."""
        return [mac for mac in self.record.boards if all(mac != board.visit.mac for board in self.members)]

    def placement(self, model: Model) -> Placement:
        """Where its lead says that the stages are, each board's in the order of the ring."""
        count, parts = len(model.stages), self.lead.visit.about.get("parts", {}) if self.lead else {}
        starts = [part["first_token"] for part in parts.values() if "first_token" in part]
        held: dict[str, list[int]] = {}
        for mac, index, *_ in self.held():
            held.setdefault(mac, []).append(index)
        firsts = {
            mac: next((at for at in own if (at - 1) % count not in own), -1) for mac, own in held.items()
        }
        split = {
            mac: tuple((firsts[mac] + step) % count for step in range(len(own))) for mac, own in held.items()
        }
        return Placement(split, starts and [*starts, model.stages[0].header.inner])

    def pull(self, read: Read | None = None) -> bool:
        """Saves its adapter, once. False if a part of that is missing."""
        if self.has_adapter and not self.adapter and (adapter := self._read(read or self._read_on_usb)):
            (self.lead or self.members[0]).save(adapter, self.record.name)
            self.adapter = adapter
        return bool(self.adapter) or not self.has_adapter

    def pull_relayed(self, model: Model, read: Read) -> None:
        """Through the lead, a large adapter takes minutes, so the copy on this PC is the first choice."""
        assert self.lead
        if self.record.adapter:
            with contextlib.suppress(UserError):
                if (kept := Adapter.load(_kept(self.record.adapter), model)).sha256 == self.record.adapter:
                    self.lead.save(kept, self.record.name)
                    self.adapter = kept
        self.pull(read)

    def _read_on_usb(self, mac: str, key: str, count: int | None) -> bytes:
        return {board.visit.mac: board.visit for board in self.members}[mac].read(STAGES + key, count)

    def _read(self, read: Read) -> Adapter | None:
        parts = {}
        with contextlib.suppress(KeyError, ValueError):  # a board is absent, or a file is gone or damaged
            for mac, index, weights, adapter in self.held():
                if adapter:
                    start = io.BytesIO(read(mac, weights, _HEADER_BYTES))
                    parts[index] = formats.Reader(start.readinto).header, read(mac, adapter, None)
            about = self.lead.visit.about if self.lead else {}
            template = Template.of(about["template"]) if "template" in about else None
            whole = adapter_of(self.record.model, parts)
            return replace(whole, template=template, lexicon=self._lexicon(), base=about.get("base", {}))
        return None

    def _lexicon(self) -> Lexicon | None:
        """Raises ValueError if it is gone or damaged."""
        if not self.lead or not (key := self.lead.visit.about.get("lexicon")):
            return None
        if self.words is None:
            self.words = self.lead.visit.read(MODEL_FOLDER + key)
        if key_of(self.words) != key:
            raise ValueError("the lexicon has changed")
        return Lexicon(self.words.decode())

    def adapter_for(self, model: Model) -> Adapter | None:
        """From its boards, or else the copy that `deploy` kept on this PC."""
        if self.adapter:
            return replace(self.adapter, model=model)
        if not self.has_adapter:
            return None
        if self.record.adapter and _kept(self.record.adapter).exists():
            return Adapter.load(_kept(self.record.adapter), model)
        raise UserError(f"{self.missing} Or give --adapter with its file, or --bare to go without.")

    @property
    def missing(self) -> str:
        absent = self.absent
        what = f"A part of the adapter of {self.record.name} is"
        if absent or not self.lead:
            boards = ", ".join(map(shown, absent)) or "another board"
            return f"{what} on {boards}. Give every one of its boards with --port."
        return f"{what} missing from its boards."


def writers(members: list[StoppedBoard]) -> list[Writer]:
    """A board whose lead is on USB and no longer lists it belongs to none."""
    by_mac = {board.visit.mac: board for board in members}
    found = [
        Writer(record, board, [by_mac[mac] for mac in record.boards if mac in by_mac])
        for board in members
        if (record := board.visit.record) and "boards" in board.visit.about
    ]
    led = [board for writer in found for board in writer.members]
    rest: dict[Deployment, list[StoppedBoard]] = {}
    for board in members:
        record = board.visit.record
        if record and record.kind == TEXT and board not in led and not by_mac.keys() & record.boards[:1]:
            rest.setdefault(record, []).append(board)
    return found + [Writer(record, None, own) for record, own in rest.items()]


def keep_copy(adapter: Adapter) -> None:
    """An adapter lies in parts on several boards, and is lost with any one of them."""
    (make_private_dir() / "adapters").mkdir(exist_ok=True)
    adapter.save(_kept(adapter.sha256))


def _kept(sha256: str) -> Path:
    return private_dir() / "adapters" / f"{Path(sha256).name}.safetensors"
