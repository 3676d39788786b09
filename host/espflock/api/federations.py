"""A study made ready to run where the user asked."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from espflock.api.boards import Where, connect, source_of
from espflock.api.studies import Shares, Study
from espflock.cluster import discovery, restarts
from espflock.cluster.arrangement import arrange
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.modes.federated.boards import OnBoards
from espflock.modes.federated.interface import Federation
from espflock.modes.federated.reference import OnThePC
from espflock.modes.federated.roster import Roster, fitting
from espflock.modes.federated.seating import CHECKPOINT, EVALUATION, Seating
from espflock.modes.supervision import Terms
from espflock.progress import Observer

_SLACK_MS = 1000
_SLACK_MS_ON_A_PC = 5000  # where plain virtual boards wait for a core


@dataclass(frozen=True)
class Assembly:
    federation: Federation
    clients: Shares
    held_out: Shares
    source: str
    samples: Sequence[dict[str, Any]] = ()


@contextlib.contextmanager
def assemble(study: Study, where: Where, observer: Observer) -> Iterator[Assembly]:
    if where.reference:
        yield _on_the_pc(study)
        return
    model, inputs = study.model, study.inputs
    with connect(where, observer) as (cluster, found):
        boards = fitting(model, discovery.usable(cluster, found), observer.note)
        with restarts.explained(cluster, found):
            linked = arrange(cluster, boards, where.baud, where.fast_radio)[0]
        clients, held_out = study.divide(len(boards))
        named = {CHECKPOINT: inputs.checkpoint_board, EVALUATION: inputs.evaluation_board}
        seating = Seating(
            {board.name: model.unit_seconds(board.profile) for board in boards}, [*clients], named
        )
        terms = Terms(where.retries, where.wait, where.baud, where.fast_radio)
        roster = Roster(cluster, linked, model, (clients, held_out), seating, inputs.mode == "local", terms)
        source = source_of(boards, where.paced)
        observer.note(f"Found {len(boards)} {source} board(s) for {len(clients)} client(s).")
        cluster.statistics.sampling = where.samples
        federation = OnBoards(roster, model, _SLACK_MS_ON_A_PC if source == "virtual" else _SLACK_MS)
        yield Assembly(federation, clients, held_out, source, cluster.statistics.samples)


def _on_the_pc(study: Study) -> Assembly:
    """Unless it is told which boards it stands for, each client has one, and they are all alike."""
    model, inputs = study.model, study.inputs
    if inputs.data is None:
        raise UserError(
            "The rows that `learn` gave a board never leave it. Give a table, or leave out --reference."
        )
    profiles = parse_boards(inputs.boards) if inputs.boards else []
    clients, held_out = study.divide(len(profiles))
    speeds = [model.unit_seconds(profile) for profile in profiles] or [1.0] * len(clients)
    seating = Seating({f"reference {number}": each for number, each in enumerate(speeds)}, [*clients], {})
    federation = OnThePC(model, clients, held_out, seating, inputs.mode == "local")
    return Assembly(federation, clients, held_out, "reference")
