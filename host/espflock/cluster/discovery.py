"""Finding the boards on the ports, and those that they hear."""

import json

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.gateway import Gateway
from espflock.errors import UserError
from flockcore import frames, lines, messages
from flockcore.barrier import Barrier

_QUIET_MS = 4 * messages.HEARTBEAT_MS  # with nobody new: any of three heartbeats may be lost
_PATIENCE_MS = 10_000  # some boards restart when their port opens
_NUDGE_MS = 1500
_DESCRIBE_MS = 8000
_LEAVE_RAW_REPL = b"\x02"
_SOFT_RESET = b"\x03\x04"


def discover(cluster: Cluster, expected: int | None = None) -> list[Board]:
    """Boards in the order of their MACs. Listening ends early once `expected` boards are heard."""
    cluster.observer.phase("Looking for boards")
    _listen(cluster, expected)
    gateways = cluster.gateways.values()
    if not any(gateway.mac for gateway in gateways):
        raise UserError(" ".join(_silence(gateway) for gateway in gateways))
    for gateway in gateways:
        if not gateway.mac:
            cluster.observer.note(_silence(gateway))
    _refuse_clashes(sorted(cluster.heard_through))
    boards = _describe(cluster)
    for gateway in gateways:
        gateway.relaying = any(board.gateway is gateway and not board.on_usb for board in boards)
    return boards


def _listen(cluster: Cluster, expected: int | None) -> None:
    gateways = cluster.gateways.values()
    started = changed_at = nudged_at = cluster.now
    heard = 0
    while True:
        cluster.pump()
        if len(cluster.heard_through) != heard:
            heard, changed_at = len(cluster.heard_through), cluster.now
        silent = [gateway for gateway in gateways if not gateway.mac and not gateway.lost]
        if silent or heard < (expected or 0):
            if cluster.now - max(started, changed_at) > _PATIENCE_MS:
                return
        elif expected or cluster.now - changed_at > _QUIET_MS:
            return
        if cluster.now - nudged_at > _NUDGE_MS:
            nudged_at = cluster.now
            for gateway in silent:
                _nudge(gateway)


def _nudge(gateway: Gateway) -> None:
    """mpremote and Thonny leave a board at a REPL. One that echoes our greeting runs no program."""
    at_prompt = bool(gateway.text) and lines.TO_BOARD.decode() in gateway.text[-1]
    gateway.console.write(_SOFT_RESET if at_prompt else _LEAVE_RAW_REPL)


def _silence(gateway: Gateway) -> str:
    said = [line for line in gateway.text if line.strip() and lines.TO_BOARD.decode() not in line]
    last_words = f" It last printed: {' / '.join(said[-4:])}" if said else ""
    return (
        f"No espflock firmware answers on {gateway.console.port}; `espflock flash` installs it.{last_words}"
    )


def _refuse_clashes(macs: list[bytes]) -> None:
    seen: dict[int, bytes] = {}
    for mac in macs:
        other = seen.setdefault(frames.address_of(mac), mac)
        if other != mac:
            raise UserError(
                f"Boards {other.hex(':')} and {mac.hex(':')} share an address, which comes from the end of "
                "the MAC. Switch one of them off."
            )


def _describe(cluster: Cluster) -> list[Board]:
    """A heartbeat can be a recording; an answer to a call cannot."""
    heard = [Board(mac, gateway, {}) for mac, gateway in sorted(cluster.heard_through.items())]
    barriers = [Barrier([cluster.ask(board, "describe")]) for board in heard]
    deadline = cluster.now + _DESCRIBE_MS
    while not all([cluster.collect(barrier) for barrier in barriers]) and cluster.now < deadline:
        cluster.pump()
    for board, barrier in zip(heard, barriers, strict=True):
        if barrier.missing:
            cluster.observer.note(f"Board {board.name} was heard, but does not answer.")
        else:
            board.about = json.loads(barrier.answers()[0])
    return [board for board in heard if board.about]


def usable(cluster: Cluster, boards: list[Board]) -> list[Board]:
    """Those that can serve together. The user hears of the others."""
    problems = [f"Board {board.name} cannot serve: {board.problem}." for board in boards if board.problem]
    good = [board for board in boards if not board.problem]
    if not good:
        raise UserError(" ".join(problems) or "No board answers. Check their power, then try again.")
    for problem in problems:
        cluster.observer.note(problem)
    if len({board.about["installed"]["network"] for board in good}) > 1:
        raise UserError(
            "These boards differ in key, channel or link, so they cannot hear one another. "
            "Run `espflock flash` once for all of them."
        )
    return good
