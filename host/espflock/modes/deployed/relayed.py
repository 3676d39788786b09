"""Giving a deployed language model another adapter through its lead's port, by its own radio or wires.

Each file is named by its hash, so the new ones lie beside those in use. The lead's description lists them
for all boards, and so renaming that one file switches the whole cluster.
"""

import contextlib
from collections.abc import Iterator, Mapping

from espflock.cluster.arrangement import arrange
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.loading import upload
from espflock.cluster.recovery import Failure
from espflock.devices.flashing.deployment import DeployedFiles, Outline
from espflock.devices.flashing.ownership import DEPLOYED, MODEL_FOLDER, STAGES
from espflock.devices.names import shown
from espflock.devices.stored import File, key_of
from espflock.errors import RunError, UserError
from espflock.modes.deployed.serving import serving
from espflock.modes.deployed.update import uninterrupted
from espflock.modes.deployed.writer import Writer
from espflock.progress import Observer

_PIECE = 1024  # bytes a call, which any board has room for
_BY_CABLE = "give every one of its boards with --port"


@contextlib.contextmanager
def reaching(writer: Writer, observer: Observer) -> Iterator["Relayed"]:
    """Its lead is on USB, and some of its other boards are not."""
    if other := [each.visit.mac for each in writer.members if not each.visit.has_our_firmware]:
        raise _other_firmware(other)
    assert writer.lead
    visit = writer.lead.visit  # whose files cannot be read while it serves
    own = [MODEL_FOLDER + visit.about[name] for name in ("tokenizer", "lexicon") if name in visit.about]
    sound = set(filter(visit.holds, own))
    writer.words = visit.read(MODEL_FOLDER + visit.about.get("lexicon", ""))
    writer.lead.report("Looking for its other boards")
    with serving(writer.members, observer, writer.absent) as (cluster, found):
        yield Relayed(writer, cluster, found, sound)


def _other_firmware(macs: list[str]) -> UserError:
    return UserError(
        f"The firmware of {', '.join(map(shown, macs))} is from another version of espflock, and only a "
        f"cable brings this one. So {_BY_CABLE}."
    )


class Relayed:
    def __init__(self, writer: Writer, cluster: Cluster, found: Mapping[str, Board], sound: set[str]) -> None:
        """Refuses a cluster that is not whole. The lead has the `sound` files of the model's folder."""
        record, self._sound = writer.record, sound
        if silent := [mac for mac in record.boards if mac not in found]:
            raise UserError(
                f"This board leads {record.name}, and does not hear {', '.join(map(shown, silent))}. "
                f"Check the power and the link, or {_BY_CABLE}. To start again with other boards, "
                "run `espflock flash --port PORT` on the lead."
            )
        self._writer, self._cluster, self.boards = writer, cluster, {mac: found[mac] for mac in record.boards}
        if other := [mac for mac, board in self.boards.items() if not board.runs_our_firmware]:
            raise _other_firmware(other)
        for board in self.boards.values():
            if board.busy or (board.deployed or {}).get("model") != record.model:
                cause = (
                    "is busy for another run" if board.busy else f"no longer holds a part of {record.name}"
                )
                raise UserError(f"Board {board.name} {cause}. Wait and try again, or {_BY_CABLE}.")
        arrange(cluster, cluster.boards, None, True)
        cluster.call_all("release")
        self._stored = cluster.call_all("inventory")
        self._unread = sum(self._stored[self.boards[mac]].get(key or "", 0) for mac, *_, key in writer.held())

    def outlines(self) -> list[Outline]:
        return [
            Outline(b.profile, b.link, b.network, "ours", b.about["filesystem"], b.about["installed"]["baud"])
            for b in self.boards.values()
        ]

    def read(self, mac: str, key: str, count: int | None) -> bytes:
        """As `Visit.read`, of a stage's file."""
        board, cluster = self.boards[mac], self._cluster
        size = self._stored[board].get(key, 0)
        size = min(size, count or size)
        if self._unread:
            cluster.observer.phase("Saving the boards' adapter", self._unread, "bytes")
            self._unread = 0
        data = b""
        for at in range(0, size, 2 * _PIECE):
            starts = range(at, min(at + 2 * _PIECE, size), _PIECE)
            calls = [cluster.ask(board, "copy", key, start, min(_PIECE, size - start)) for start in starts]
            data += b"".join(cluster.replies(calls))
            cluster.observer.advance(0 if count else min(2 * _PIECE, size - at))
        return data

    def give(self, files: Mapping[str, DeployedFiles]) -> None:
        """`files` are by MAC, and the lead's come first."""
        cluster, lead = self._cluster, self._writer.lead
        assert lead
        descriptions = {mac: each.on_board()[DEPLOYED] for mac, each in files.items()}
        own = files[lead.visit.mac].uploaded()
        new = [file for path, file in own.items() if not (path.startswith(STAGES) or path in self._sound)]
        wanted: dict[Board, list[File]] = {
            self.boards[mac]: [*each.stages.values(), descriptions[mac]] for mac, each in files.items()
        }
        wanted[self.boards[lead.visit.mac]] += new
        in_use = {
            board: {path.removeprefix(STAGES) for path in lead.visit.stages_on(mac)}
            for mac, board in self.boards.items()
        }
        upload(cluster, wanted, kept=in_use)
        for file in new:
            cluster.call(self.boards[lead.visit.mac], "rename", key_of(file))

        record = files[lead.visit.mac].record.summary()

        def rename(macs: list[str]) -> None:
            cluster.boards = [self.boards[mac] for mac in macs]
            cluster.replies(
                [cluster.ask(self.boards[mac], "rename", key_of(descriptions[mac]), record) for mac in macs]
            )

        def switch() -> None:
            first, *others = self.boards
            try:
                rename([first])
            except Failure as failure:
                raise RunError(
                    f"{failure}\nThe cluster has the earlier adapter or the new one. Run this again."
                ) from None
            try:
                rename(others)  # theirs only say what they are part of
            except Failure as failure:
                cluster.observer.note(
                    f"{failure}\nThe cluster has switched, but that board may name the old adapter."
                )

        uninterrupted(switch, cluster.observer)
