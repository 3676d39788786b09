"""How `doctor --full` uses boards without changing them: at their REPLs, and evicting no file."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Failure
from espflock.devices.firmware import TIER_MARKER
from espflock.devices.flashing.ownership import STAGES
from espflock.devices.flashing.repl import TRANSPORTS, Repl, ReplError
from espflock.devices.flashing.target import BOOT_S, GREETING_S
from espflock.devices.ports import port_named
from espflock.devices.stored import PART
from espflock.errors import RunError, UserError
from espflock.progress import unreported

Result = TypeVar("Result")

_RETRY_S = 0.1
_BOOTS = "/espflock/boots"
_STATE = (TIER_MARKER, "/espflock/power.json")  # a boot may rewrite these
_ANSWER = re.compile(rb"<doctor>(.*)</doctor>")  # the owner's timers may print too

_PRELUDE = f"""
import json, machine, os
def sizes():
    found = {{}}
    for folder in ('/espflock/', {STAGES!r}):
        if folder == '/espflock/' or folder[:-1] in found:
            for entry in os.ilistdir(folder[:-1]):
                found[folder + entry[0]] = entry[3] if entry[1] == 0x8000 else 0
    return found
def read(path):
    with open(path, 'rb') as file:
        return file.read().hex()
def write(path, contents):
    with open(path, 'wb') as file:
        file.write(bytes.fromhex(contents))
def viper():
    try:
        import flock.selftest
        return flock.selftest.failures()
    except MemoryError:
        return None
"""


def confine(cluster: Cluster, boards: Sequence[Board]) -> None:
    """From now on no recovery recruits other boards, and no upload evicts a file that a board first had.

    Each of `boards` is on USB. The other ports are closed for good.
    """
    macs = {board.mac for board in boards}
    cluster.only, cluster.boards, cluster.kept_files = [board.key for board in boards], [], {}
    others = [console for console, gateway in cluster.gateways.items() if gateway.mac not in macs]
    for console in others:
        console.close()
    cluster.pump()  # what they have read
    for console in others:
        del cluster.gateways[console]
    for mac in cluster.heard_through.keys() - macs:
        del cluster.heard_through[mac]
    find_ports, closed = cluster.find_ports, {console.port for console in others}
    cluster.find_ports = lambda: [port for port in find_ports() if port not in closed]


def lend_ports(
    cluster: Cluster, boards: Sequence[Board], work: Callable[[bytes, str], Result]
) -> dict[bytes, Result | UserError | RunError]:
    """Calls `work` with each board's MAC and port, all at once. Ctrl-C waits for those calls to end."""

    def attempt(board: Board) -> Result | UserError | RunError:
        board.gateway.console.close()
        try:
            return work(board.mac, board.gateway.console.port)
        except (UserError, RunError) as error:
            return error

    cluster.boards = []
    cluster.next_plan()
    try:
        for board in boards:
            board.gateway.lost = "lent"
        with ThreadPoolExecutor(len(boards)) as pool:
            return dict(zip((board.mac for board in boards), pool.map(attempt, boards), strict=True))
    finally:
        cluster.pump()  # heartbeats from before would pass for those of a board that is back
        for board in boards:
            with contextlib.suppress(UserError):  # a search opens it once it is back
                board.gateway.console.open()
                board.gateway.lost, board.gateway.at_repl = None, False


def meet_again(cluster: Cluster, boards: Sequence[Board], wait_s: float) -> list[Board]:
    """Those of `boards` that answer on their own ports within `wait_s`, or in the first search."""
    macs = {board.mac for board in boards}
    deadline = cluster.now + 1000 * wait_s
    while True:
        found = []
        with contextlib.suppress(Failure):
            found = discovery.discover_again(cluster, boards, len(macs))
        found = [board for board in found if board.mac in macs and board.on_usb]
        if len(found) == len(macs) or cluster.now > deadline:
            return found


@dataclass(frozen=True)
class Snapshot:
    """Of espflock's own folder. Nothing else on a board is written to."""

    chip: str
    sizes: dict[str, int]  # by path
    state: dict[str, str]  # contents in hex, by path


@contextlib.contextmanager
def stopped(port: str) -> Iterator[Repl]:
    """Afterwards the board has a hard reset, which starts its firmware."""
    deadline = time.monotonic() + BOOT_S
    while True:
        try:
            repl = Repl(port_named(port), TRANSPORTS[0], BOOT_S)
            break
        except UserError:  # native USB takes its port away during a reset
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_S)
    try:
        if not repl.enter(GREETING_S, unreported, ""):
            raise ReplError("Its REPL does not answer.")
        repl.run(_PRELUDE)
        yield repl
    finally:
        repl.restart()


def _evaluate(repl: Repl, expression: str) -> Any:
    answer = _ANSWER.search(repl.run(f"print('<doctor>' + json.dumps({expression}) + '</doctor>')"))
    with contextlib.suppress(ValueError):
        if answer:
            return json.loads(answer[1])
    raise ReplError("Its REPL's answer was damaged.")


def _snapshot(repl: Repl) -> Snapshot:
    chip, sizes = _evaluate(repl, "[machine.unique_id().hex(), sizes()]")
    state = {path: _evaluate(repl, f"read({path!r})") for path in _STATE if path in sizes}
    return Snapshot(chip, {path: size for path, size in sizes.items() if path != _BOOTS}, state)


def inspect(snapshots: dict[bytes, Snapshot], mac: bytes, port: str) -> list[str] | None:
    """Adds the board to `snapshots` before it changes anything, and gives the viper kernels that fail.

    None if Wi-Fi, which outlives a soft reset, has left too little executable memory.
    """
    with stopped(port) as repl:
        snapshots[mac] = _snapshot(repl)
        failed: list[str] | None = _evaluate(repl, "viper()")
    if failed is None:  # after that hard reset, the board can be stopped before it starts Wi-Fi
        with stopped(port) as repl:
            failed = _evaluate(repl, "viper()")
    return failed


def restore(snapshots: Mapping[bytes, Snapshot], mac: bytes, port: str) -> bool:
    """Removes only what an upload or a boot makes. Tells whether the folder is then as it was."""
    before = snapshots[mac]
    with stopped(port) as repl:
        now = _snapshot(repl)
        if now.chip != before.chip:
            raise ReplError("Another board is now on its port.")
        for path in sorted(now.sizes.keys() - before.sizes.keys(), reverse=True):
            if path == STAGES.rstrip("/"):
                repl.run(f"os.rmdir({path!r})")
            elif path.startswith(STAGES) or path in _STATE:
                repl.run(f"os.remove({path!r})")
        for path, contents in before.state.items():
            if now.state.get(path) != contents:
                repl.run(f"write({path!r}, {contents!r})")
        now = _snapshot(repl)
        # An earlier upload of the doctor's own model may have been left unfinished, and is now gone.
        kept = {
            path: size for path, size in before.sizes.items() if path in now.sizes or not path.endswith(PART)
        }
        return now == replace(before, sizes=kept)
