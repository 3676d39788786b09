"""A study made ready to run where the user asked."""

import contextlib
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from espflock.api.studies import RowsStudy, Shares, Study
from espflock.cluster import discovery, restarts
from espflock.cluster.arrangement import arrange
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import connect, including_deployed
from espflock.cluster.fixed_boards import find_deployed
from espflock.cluster.where import Where
from espflock.devices.names import shown
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.modes.federated.assignment import CHECKPOINT, EVALUATION, Assignment
from espflock.modes.federated.boards import OnBoards
from espflock.modes.federated.clients import fitting
from espflock.modes.federated.deployed import DeployedBoards
from espflock.modes.federated.interface import Federation
from espflock.modes.federated.reference import OnThePC
from espflock.progress import Observer


@dataclass(frozen=True)
class Assembly:
    federation: Federation
    clients: Shares
    held_out: Shares
    source: str
    samples: Sequence[dict[str, Any]] = ()


@contextlib.contextmanager
def assemble(study: Study, where: Where, observer: Observer) -> Iterator[Assembly]:
    if where.hand_split:
        raise UserError(
            "--split is for a language model's pipeline. Here each board holds the whole model. Leave it out."
        )
    if where.reference:
        yield _on_the_pc(study)
        return
    inputs = study.inputs
    on_own_rows = inputs.data is None
    with connect(including_deployed(where) if on_own_rows else where, observer) as (cluster, found):
        if on_own_rows and isinstance(study, RowsStudy):
            usable = _taking_part(study, cluster, _deployed(study, cluster, found, where))
        else:
            usable = discovery.usable(cluster, found)
        model = study.model
        boards = fitting(model, usable, observer.note)
        with restarts.explained(cluster, found):
            linked = arrange(cluster, boards, where.baud, where.fast_radio)[0]
        if on_own_rows and isinstance(study, RowsStudy):
            clients, held_out = study.divide_learned({b.key: _rows(b) for b in boards if any(_rows(b))})
        else:
            clients, held_out = study.divide(len(boards))
        named = {CHECKPOINT: inputs.checkpoint_board, EVALUATION: inputs.evaluation_board}
        speeds = {board.key: model.unit_seconds(board.profile) for board in boards}
        assignment = Assignment(speeds, [*clients], named, fixed=on_own_rows)
        kind = DeployedBoards if on_own_rows else OnBoards
        federation = kind(cluster, linked, model, (clients, held_out), assignment, inputs.is_alone, where)
        observer.note(f"Found {len(boards)} {federation.source} board(s) for {len(clients)} client(s).")
        yield Assembly(federation, clients, held_out, federation.source, federation.samples)


def _deployed(study: RowsStudy, cluster: Cluster, found: Sequence[Board], where: Where) -> list[Board]:
    """Those that run the study's model. With --port, no other that they hear."""
    boards = []
    for board in find_deployed(cluster, found):
        if not board.deployed:
            continue
        if where.ports and not (board.on_usb or board.key in [*where.ports, *where.only]):
            cluster.observer.note(f"Board {board.name} is left alone: --port does not name it.")
        elif board.deployed["model"] != study.quantised.sha256:
            cluster.observer.note(f"Board {board.name} is left out: it runs another model.")
        else:
            boards.append(board)
    if not boards:
        raise UserError(
            f"No board that runs {study.model.name} answers. Deploy it, and call `poll` of "
            "`flock.rounds.Model` in main.py. Or give a table to train on."
        )
    return discovery.usable(cluster, boards, deployed=True)


def _rows(board: Board) -> list[int]:
    return list(board.about["deployed"]["rows"])


def _taking_part(study: RowsStudy, cluster: Cluster, boards: list[Board]) -> list[Board]:
    """Those with rows, and with adapters of the run's rank, which by default is the commonest."""
    ranks = {board: board.about["deployed"]["rank"] for board in boards}
    if not study.has_rank:
        study.take_rank(statistics.mode(ranks[b] for b in [b for b in boards if any(_rows(b))] or boards))
    rank, began = study.recipe.rank, study.inputs.learned_rows
    if rank not in ranks.values():
        raise UserError(
            f"Board {boards[0].name} has an adapter of rank {ranks[boards[0]]}, and this run's is {rank}. "
            "Train anew, without --rank and --adapter."
        )
    taking_part = []
    for board in boards:
        if ranks[board] != rank:
            reason = f"its adapter has rank {ranks[board]}, and this run's is {rank}"
        elif began and any(map(operator.lt, _rows(board), began.get(board.key, ()))):
            raise UserError(f"Board {board.name} no longer has all the rows that this run used. Train anew.")
        elif board.key in began if began else any(_rows(board)):
            taking_part.append(board)
            continue
        else:
            reason = "it had no part in this run" if began else "it has learned no rows"
        cluster.observer.note(f"Board {board.name} keeps its adapter: {reason}.")
    if began and not taking_part:
        raise UserError(f"No board of this run answers. It had {', '.join(map(shown, began))}.")
    if taking_part and boards[0].has_radio:
        return taking_part
    return [board for board in boards if ranks[board] == rank]  # on wires, the others pass frames on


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
    assignment = Assignment(
        {f"reference {number}": each for number, each in enumerate(speeds)}, [*clients], {}
    )
    federation = OnThePC(model, clients, held_out, assignment, inputs.is_alone)
    return Assembly(federation, clients, held_out, "reference")
