"""Finding deployed boards, which may be on their access point's channel. flock.channels does the rest."""

from collections.abc import Sequence

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.devices.deployment import CLASSIFIER
from flockcore.messages import HEARTBEAT_MS

_CHANNELS = range(1, 12)
_ANSWER_MS = 3000
_SPARE_BEATS = 2  # to leave for a channel, and to take the beacon heard there
_GATHERING_MS = 6 * HEARTBEAT_MS  # in which boards at home hear where the others went


def find_deployed(cluster: Cluster, found: Sequence[Board]) -> list[Board]:
    """Brings the cluster to the channel of an access point that holds a deployed board, if there is one.

    Returns every board that is heard then, as `discover` does.
    """
    seekers = [board for board in found if _may_seek(board)]
    channels = _seek(cluster, {board: () for board in seekers})
    if all(channels.values()):
        return list(found)
    if not any(channels.values()):
        cluster.observer.phase("Looking for boards on other channels")
        channels = _visit(cluster, {board: _CHANNELS[i :: len(seekers)] for i, board in enumerate(seekers)})
    if channel := next(filter(None, channels.values()), 0):
        cluster.observer.note(f"An access point holds a board on channel {channel}. The cluster follows it.")
        _visit(cluster, {board: [channel] * _SPARE_BEATS for board in seekers if not channels.get(board)})
        cluster.pause(_GATHERING_MS)
    cluster.start_afresh()
    return discovery.discover(cluster)


def _may_seek(board: Board) -> bool:
    """One that left its channel would be missed by the run that it is busy for, or by its writer."""
    in_a_writer = board.deployed and board.deployed.get("kind") != CLASSIFIER
    return board.on_usb and board.has_radio and board.runs_our_firmware and not (board.busy or in_a_writer)


def _seek(cluster: Cluster, visits: dict[Board, Sequence[int]]) -> dict[Board, int]:
    tickets = [cluster.ask(board, "seek", *channels) for board, channels in visits.items()]
    return dict.fromkeys(visits, 0) | cluster.answers_within(tickets, _ANSWER_MS)


def _visit(cluster: Cluster, visits: dict[Board, Sequence[int]]) -> dict[Board, int]:
    """Until one of them has found a fixed board, or all have been everywhere."""
    channels = _seek(cluster, visits)
    for _ in range(max(map(len, visits.values()), default=0) + _SPARE_BEATS):
        if any(channels.values()) or not visits:
            break
        cluster.pause(HEARTBEAT_MS)
        channels = _seek(cluster, dict.fromkeys(visits, ()))
    return channels
