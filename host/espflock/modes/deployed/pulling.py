"""Saving the adapters that deployed boards have, of either kind of model."""

from typing import Any

from espflock.errors import UserError
from espflock.modes.deployed import classifier
from espflock.modes.deployed.stopped import StoppedBoard, still_open
from espflock.modes.deployed.writer import writers


def pull_adapters(boards: list[StoppedBoard]) -> dict[str, Any]:
    for writer in writers(still_open(boards)):
        for board in writer.members:
            board.facts["deployed"] = writer.record.summary()
        with (writer.lead or writer.members[0]).attempt():
            if not writer.pull():
                raise UserError(writer.missing)
    for board in still_open(boards):
        with board.attempt():
            if not board.visit.record:
                cause = "Its model's description is damaged" if board.visit.is_damaged else "It has no model"
                raise UserError(f"{cause}. `espflock deploy MODEL` leaves one on it.")
            classifier.pull(board)
            board.end("pulled")
    return {"boards": [board.summary() for board in boards]}
