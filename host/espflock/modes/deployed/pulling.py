"""Saving the adapters that deployed boards have, of either kind of model."""

from typing import Any

from espflock.errors import UserError
from espflock.modes.deployed import classifier
from espflock.modes.deployed.stopped import StoppedBoards
from espflock.modes.deployed.writer import writers


def pull_adapters(boards: StoppedBoards) -> dict[str, Any]:
    for writer in writers(boards.open):
        for board in writer.members:
            board.summary["deployed"] = writer.record.summary()
        with boards.attempt(writer.lead or writer.members[0]):
            if not writer.pull(boards):
                raise UserError(writer.missing)
    for board in boards.open:
        with boards.attempt(board):
            if not board.visit.record:
                cause = "Its model's description is damaged" if board.visit.is_damaged else "It has no model"
                raise UserError(f"{cause}. `espflock deploy MODEL` leaves one on it.")
            classifier.pull(boards, board)
            boards.end([board], "pulled")
    return {"boards": [board.summary for board in boards.all]}
