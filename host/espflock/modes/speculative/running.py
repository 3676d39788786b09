"""On the host it is the pipeline, with a table for the lead board."""

from typing import Any

from espflock.cluster.board import Board
from espflock.cluster.upload import key_of
from espflock.modes.pipeline import Pipeline


class Speculative(Pipeline):
    def _extras(self, board: Board) -> tuple[list[bytes], list[object]]:
        table: bytes = self._plan.details.table
        return ([table], ["speculative", key_of(table)]) if board is self._owners[0] else ([], [])

    def report(self) -> dict[str, Any]:
        (counts,) = self._cluster.answers([self._cluster.ask(self._owners[0], "guesses")])
        counted = dict(zip(("checked", "right", "drafted"), counts, strict=True))
        return super().report() | {"speculation": counted | {"table_bytes": self._plan.details.size}}
