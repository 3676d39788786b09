"""A task's clients, made ready for rounds where the user asked."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from espflock.cluster import restarts
from espflock.cluster.arrangement import arrange
from espflock.cluster.connection import connect, including_deployed
from espflock.cluster.where import Where
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.modes.federated.assignment import CHECKPOINT, EVALUATION, Assignment
from espflock.modes.federated.boards import DeployedBoards, OnBoards
from espflock.modes.federated.interface import Division, Federation
from espflock.modes.federated.reference import OnThePC
from espflock.tasks.task import Task


@contextlib.contextmanager
def open_federation(task: Task[Any], divide: Callable[[int], Division], where: Where) -> Iterator[Federation]:
    """`divide` gets the number of boards."""
    if where.hand_split:
        raise UserError(
            "--split is for a language model's pipeline. Here each board holds the whole model. Leave it out."
        )
    if where.reference:
        yield _on_the_pc(task, divide)
        return
    with connect(including_deployed(where) if task.is_deployed else where, task.observer) as (cluster, found):
        boards = task.choose_boards(cluster, found, where)
        with restarts.explained(cluster, found):
            linked = arrange(cluster, boards, where.baud, where.fast_radio)[0]
        clients, held_out = divide(len(boards))
        named = {CHECKPOINT: task.settings.checkpoint_board, EVALUATION: task.settings.evaluation_board}
        speeds = {board.key: task.unit_seconds(board.profile) for board in boards}
        assignment = Assignment(speeds, [*clients], named, fixed=task.is_deployed)
        kind = DeployedBoards if task.is_deployed else OnBoards
        federation = kind(cluster, linked, task, (clients, held_out), assignment, task.mode.alone, where)
        task.observer.note(f"Found {len(boards)} {federation.source} board(s) for {len(clients)} client(s).")
        yield federation


def _on_the_pc(task: Task[Any], divide: Callable[[int], Division]) -> Federation:
    """Unless it is told which boards it stands for, each client has one, and they are all alike."""
    if task.is_deployed:
        raise UserError(
            "The rows that `learn` gave a board never leave it. Give a table, or leave out --reference."
        )
    profiles = parse_boards(task.settings.boards) if task.settings.boards else []
    clients, held_out = divide(len(profiles))
    speeds = [task.unit_seconds(profile) for profile in profiles] or [1.0] * len(clients)
    assignment = Assignment({f"reference {at}": each for at, each in enumerate(speeds)}, [*clients], {})
    return OnThePC(task, (clients, held_out), assignment, task.mode.alone)
