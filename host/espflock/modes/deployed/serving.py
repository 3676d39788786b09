"""Stopped boards as a cluster for a while, so that `deploy` brings files as a run does."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.loading import upload
from espflock.cluster.recovery import Failure
from espflock.devices.stored import File
from espflock.errors import RunError, UserError
from espflock.modes.deployed.stopped import StoppedBoard
from espflock.progress import Observer

AGAIN = "The boards keep what they had. Run this again, and it goes on from where it stopped."


@contextlib.contextmanager
def serving(
    stopped: Sequence[StoppedBoard], observer: Observer, others: Collection[str] = ()
) -> Iterator[tuple[Cluster, dict[str, Board]]]:
    """The boards that answer, by MAC. To reach `others`, the stopped ones start their links."""
    with contextlib.ExitStack() as stack:
        ports = {each.port: stack.enter_context(each.visit.serving(linked=bool(others))) for each in stopped}
        cluster = stack.enter_context(Cluster([], observer))
        cluster.only = [*(each.visit.mac for each in stopped), *others]
        for name, connection in ports.items():
            cluster.open(name, connection)
        try:
            discovery.listen(cluster, len(cluster.only))
            found = {board.key: board for board in discovery.identify(cluster)}
            if silent := [each.port for each in stopped if each.visit.mac not in found]:
                said = "".join(gateway.last_words() for gateway in cluster.gateways.values())
                raise RunError(f"The firmware does not start on {', '.join(silent)}.{said}")
            cluster.boards = list(found.values())
            yield cluster, found
        except Failure as failure:
            raise RunError(f"{failure}\n{AGAIN}") from failure


def bring(
    files: Mapping[StoppedBoard, list[File]],
    in_use: Mapping[StoppedBoard, Collection[str]],
    observer: Observer,
) -> None:
    """To all at once. The files whose keys are `in_use` stay. A failure ends the work on its board."""
    if not (stopped := [board for board in files if files[board]]):
        return
    for board in stopped:
        board.report("Uploading")
    try:
        with serving(stopped, observer) as (cluster, found):
            boards = {found[each.visit.mac]: each for each in stopped}
            wanted = {board: files[each] for board, each in boards.items()}
            upload(cluster, wanted, kept={board: in_use[each] for board, each in boards.items()})
    except (RunError, UserError) as error:
        macs = [mac.hex(":") for mac in getattr(error.__cause__, "macs", ())]
        with next((board for board in stopped if board.visit.mac in macs), stopped[0]).attempt():
            raise
