"""Why a board restarted in the middle of some work, and the cure."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from espflock.cluster.board import RESET_CURES, Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Failure, Kind
from flockcore import membership

BROWN_OUT_TEXT = "Brownout"  # the chip prints it, then reports a plain power-on
_PANIC_TEXT = "Guru Meditation"  # and after this, a hard reset
_PATIENCE_MS = 3000


def explain(cluster: Cluster, boards: Sequence[Board], failure: Failure) -> Failure:
    """A failure that follows from a restart names its cause. A brown-out lowers that board's power."""
    cluster.next_plan()  # so that further errors of the failed work are ignored
    causes = {}
    for board, about in _ask_each(cluster, boards, "describe").items():
        if board.runs_our_firmware and not about.get("busy") and about["boots"] > board.about["boots"]:
            board.about = about
            causes[board.mac] = _cause(cluster, board)
    return Failure(Kind.RESTART, "\n".join(causes.values()), *causes) if causes else failure


@contextlib.contextmanager
def explained(cluster: Cluster, boards: Sequence[Board]) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise explain(cluster, boards, failure) from None


def _cause(cluster: Cluster, board: Board) -> str:
    about = board.about
    said = board.gateway.last_words() if board.on_usb else ""
    is_lowered = board.has_radio and not board.deployed  # a call would take a writer's board from its lead
    if about["reset"] == "power-on" and BROWN_OUT_TEXT in said:
        about["reset"] = "brown-out"
        if is_lowered and (powers := _ask_each(cluster, [board], "limit", None)):
            about |= {"power": powers[board], "cause": "brown-out"}
    elif about["reset"] == "hard" and _PANIC_TEXT in said:
        about["reset"] = "panic"
    text = f"Lost board {board.name}: it restarted ({about['reset']}). {RESET_CURES[about['reset']]}"
    if about["reset"] == "brown-out" and is_lowered:
        return f"{text} It now sends at {about['power']:g} dBm, which may be enough."
    return text + said


def _ask_each(cluster: Cluster, boards: Sequence[Board], *call: object) -> dict[Board, Any]:
    """The answers of those that still give one."""
    tickets = [
        cluster.ask(board, *call)
        for board in boards
        if board.gateway.lost is None
        and not board.gateway.at_repl
        and cluster.health.state(board.mac, cluster.now) != membership.INACTIVE
    ]
    with contextlib.suppress(Failure):
        return cluster.answers_within(tickets, _PATIENCE_MS)
    return {}
