"""Reading adapters from boards a piece at a time, beside other work."""

from collections import Counter
from collections.abc import Mapping

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.gateway import Gateway
from espflock.cluster.recovery import Failure, Kind
from espflock.devices import speeds
from espflock.models.adapter import Adapter
from espflock.modes.interface import CHECKPOINT_S, Checkpoints

MASTERS, IMPORTANCE, SAVED = 0, 2, None  # two blobs in a board's memory, and the checkpoint on its flash

_PIECE = 655  # bytes read in one call: three full frames
_ROUND_TRIPS = 1.5  # by which asking for each piece lengthens a copy
_PAUSE_TO_COPYING = 30  # a board stands still while it writes to its console, so copying must be rare


class AdapterCopy:
    def __init__(
        self, cluster: Cluster, owners: Mapping[int, Board], like: Adapter, source: int | None
    ) -> None:
        self._cluster, self._owners, self._like, self._source = cluster, owners, like, source
        self._sizes = {stage: len(blob) for stage in owners if (blob := like.blob(stage))}
        self._blobs = dict.fromkeys(self._sizes, b"")
        # One piece a console: more would wait at a relay until their senders repeat them.
        self._asked: dict[Gateway, tuple[int, int]] = {}  # the stage, and the ticket
        self.started_at = cluster.now

    def advance(self) -> bool:
        """True once every stage's part is here."""
        for gateway, (stage, ticket) in list(self._asked.items()):
            if self._cluster.is_answered(ticket):
                del self._asked[gateway]
                piece = self._cluster.take(ticket)
                self._blobs[stage] += piece
                if not piece:
                    raise self._damaged(stage)
        for stage, blob in self._blobs.items():
            board = self._owners[stage]
            if len(blob) < self._sizes[stage] and board.gateway not in self._asked:
                ticket = self._cluster.ask(board, "adapter", stage, len(blob), _PIECE, self._source)
                self._asked[board.gateway] = (stage, ticket)
        return not self._asked

    def adapter(self) -> Adapter:
        adapter = self._like
        for stage, blob in self._blobs.items():
            try:
                adapter = adapter.with_blobs({stage: blob})
            except ValueError:
                raise self._damaged(stage) from None
        return adapter

    def _damaged(self, stage: int) -> Failure:
        board = self._owners[stage]
        return Failure(Kind.COMPUTATION, f"Board {board.name} handed back a damaged adapter.", board.mac)


class Checkpointing:
    """One at a time: boards write their adapters to flash, and the host copies them beside training."""

    def __init__(
        self, cluster: Cluster, owners: Mapping[int, Board], like: Adapter, checkpoints: Checkpoints
    ) -> None:
        self._cluster, self._checkpoints = cluster, checkpoints
        self._owners, self._like = owners, like
        self._step: int | None = None
        self._copy: AdapterCopy | None = None
        sizes: Counter[Gateway] = Counter()
        for stage, board in owners.items():
            sizes[board.gateway] += len(like.blob(stage) or b"")
        expected_ms = int(1000 * _ROUND_TRIPS * max(sizes.values()) / speeds.CONSOLE_BYTES_PER_S)
        self._pause(0 if checkpoints.after_failure else expected_ms)

    def _pause(self, copying_ms: int) -> None:
        every_s = self._checkpoints.every_s
        pause_ms = (
            max(1000 * CHECKPOINT_S, _PAUSE_TO_COPYING * copying_ms) if every_s is None else 1000 * every_s
        )
        self._due_at = self._cluster.now + pause_ms

    def wanted(self, step: int) -> int:
        """1 if this step, about to be sent, is to end in a checkpoint."""
        if self._step is None and self._cluster.now >= self._due_at:
            self._step = step
        return int(self._step == step)

    def finished(self, step: int) -> None:
        if step == self._step:
            self._copy = AdapterCopy(self._cluster, self._owners, self._like, SAVED)

    def advance(self) -> None:
        if self._copy and self._step and self._copy.advance():
            self._checkpoints.save(self._step, self._copy.adapter())
            self._pause(self._cluster.now - self._copy.started_at)
            self._step = self._copy = None
