"""Finding the boards on the ports, and those that they hear, clear of other hosts' boards."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.gateway import Gateway
from espflock.devices import leases
from espflock.devices.deployment import CLASSIFIER
from espflock.devices.firmware import OLDEST_MICROPYTHON
from espflock.devices.known import known_ports
from espflock.devices.names import shown
from espflock.errors import UserError
from espflock.units import size_text
from flockcore import frames, messages
from flockcore.wire import LEASE_MS

_QUIET_MS = 4 * messages.HEARTBEAT_MS  # with nobody new: any of three heartbeats may be lost
_PATIENCE_MS = 10_000  # some boards restart when their port opens
_RETURN_MS = 5000  # for a board to restart
_BOOT_MS = 20_000  # once its port has shown that it does: the test of PSRAM, imports, and its radio's turn
_NUDGE_MS = 1500
_DESCRIBE_MS = 8000  # since the last fragment of any answer
_LEAVE_RAW_REPL = b"\x02"
_SOFT_RESET = b"\x03\x04"
_HARD_RESET = b"\x03import machine; machine.reset()\r"
_DECLINES = re.compile(r"flock\.rounds: this board lacks (\d{1,9}) bytes")

_CHANNELS = range(1, 12)
_SEEK_MS = 3000
_SPARE_BEATS = 2  # to leave for a channel, and to take the beacon heard there
_GATHERING_MS = 6 * messages.HEARTBEAT_MS  # in which boards at home hear where the others went


def discover(cluster: Cluster, expected: int | None = None) -> list[Board]:
    """In the order of their ports, then the rest. Listening ends early once `expected` are heard."""
    cluster.observer.phase("Looking for boards")
    listen(cluster, expected)
    gateways = cluster.gateways.values()
    if not any(gateway.mac for gateway in gateways):
        raise UserError("\n".join(_silence(gateway) for gateway in gateways))
    for gateway in gateways:
        if not gateway.mac:
            cluster.observer.note(_silence(gateway))
    return identify(cluster)


def identify(cluster: Cluster) -> list[Board]:
    """The boards that `listen` has heard. What their ports have printed is then forgotten."""
    _refuse_clashes(sorted(cluster.heard_through))
    boards = describe(cluster, cluster.heard_through)
    if _outwait_dead_hosts(cluster, boards):
        boards = describe(cluster, cluster.heard_through)
    return _meet(cluster, boards)


def discover_again(
    cluster: Cluster, before: Iterable[Board], expected: int, left_out: Collection[bytes] = ()
) -> list[Board]:
    """After a failure, when a port may well stay silent. Boards left out are not among the `expected`."""
    cluster.start_afresh()
    if any(board.link == "uart" for board in before):
        cluster.pause(LEASE_MS + 2 * messages.HEARTBEAT_MS)  # a restarted board listens at the idle rate
    listen(cluster, expected, every_port=False, left_out=cluster.unavailable.union(left_out))
    return _meet(cluster, describe(cluster, cluster.heard_through))


def _meet(cluster: Cluster, boards: list[Board]) -> list[Board]:
    boards = _keep_clear(cluster, boards)
    for gateway in cluster.gateways.values():
        gateway.text.clear()
        gateway.relaying = any(board.gateway is gateway and not board.on_usb for board in boards)
        gateway.scouting = bool(boards) and gateway is boards[-1].gateway
    return boards


def listen(
    cluster: Cluster, expected: int | None, every_port: bool = True, left_out: Collection[bytes] = ()
) -> None:
    gateways = cluster.gateways.values()
    started = changed_at = nudged_at = cluster.now
    heard = 0
    restarts: Counter[Gateway] = Counter()
    while True:
        cluster.pump()
        if (count := len(cluster.heard_through.keys() - left_out)) != heard:
            heard, changed_at = count, cluster.now
        declining = [gateway for gateway in gateways if not gateway.mac and _lack_of(gateway)]
        silent = [gateway for gateway in gateways if not gateway.mac and gateway not in declining]
        booting = any(each.booting and not each.at_repl and each.lost is None for each in silent)
        if (silent and every_port) or booting or heard + len(declining) < (expected or 0):
            patience = _BOOT_MS if booting else _PATIENCE_MS if every_port else _RETURN_MS
            if cluster.now - max(started, changed_at) > patience:
                return
        elif expected or cluster.now - changed_at > _QUIET_MS:
            return
        if cluster.now - nudged_at > _NUDGE_MS:
            nudged_at = cluster.now
            for gateway in silent:
                _nudge(gateway, restarts)


def _nudge(gateway: Gateway, restarts: Counter[Gateway]) -> None:
    """mpremote and Thonny leave a board at a REPL, where no program runs that a restart could harm."""
    if gateway.lost is not None:
        gateway.reopen()  # native USB takes its port away during a reset
    elif gateway.console.port in known_ports(deployed=True):
        pass  # its owner's timers may run behind that prompt
    elif not gateway.at_repl:
        if not gateway.text:  # the raw REPL echoes nothing
            gateway.console.write(_LEAVE_RAW_REPL)
    elif not restarts[gateway]:
        restarts[gateway] += 1
        gateway.text.clear()
        gateway.console.write(_SOFT_RESET)
    elif restarts[gateway] == 1 and any("MemoryError" in line for line in gateway.text):
        # Wi-Fi outlives a soft reset, and may hold the executable RAM that the kernels need.
        restarts[gateway] += 1
        gateway.text.clear()
        gateway.console.write(_HARD_RESET)


def _outwait_dead_hosts(cluster: Cluster, boards: Sequence[Board]) -> bool:
    """Until each busy board's lease has run out, or shows that it is renewed. False if none is busy."""
    if not (busy := [board for board in boards if board.busy and _is_allowed(cluster, board)]):
        return False
    cluster.observer.phase("Asking whether another run still uses its boards")
    started, heard = cluster.now, cluster.health
    while busy and not leases.is_settled(1, cluster.now - started):
        cluster.pump()
        busy = [
            board
            for board in busy
            if not leases.is_settled(heard.latest[board.mac].lease, heard.heard_at[board.mac] - started)
        ]
    return True


def _keep_clear(cluster: Cluster, boards: Sequence[Board]) -> list[Board]:
    """Those that --only allows. None is then reached through a busy board, or else has an `obstacle`."""
    on_usb = [board for board in boards if board.on_usb]
    for board in on_usb:
        board.gateway.busy = board.busy
    relays = {board.gateway: board for board in on_usb}
    for board in boards:
        peers = [other for other in boards if other.network == board.network]
        if board.link == "uart" and any(peer.busy for peer in peers):
            board.obstacle = f"another run uses its wires. {leases.CURE}"
        elif board.gateway.busy and not board.on_usb:
            if free := next((peer for peer in peers if peer.on_usb and not peer.busy), None):
                board.gateway = cluster.heard_through[board.mac] = free.gateway
            elif relay := relays.get(board.gateway):
                board.obstacle = (
                    f"it is reached only through board {relay.name}, which is busy. "
                    "Give --port the port of a free board"
                )
    cluster.unavailable = {
        board.mac for board in boards if board.busy or board.obstacle or not _is_allowed(cluster, board)
    }
    return [board for board in boards if _is_allowed(cluster, board)]


def _is_allowed(cluster: Cluster, board: Board) -> bool:
    return not cluster.only or board.key in cluster.only


def _lack_of(gateway: Gateway) -> int:
    """The bytes for want of which a deployed board has said that it takes no part in rounds, or 0."""
    declined = _DECLINES.search("\n".join(gateway.text))
    return int(declined[1]) if declined else 0


def _silence(gateway: Gateway) -> str:
    port = gateway.console.port
    if gateway.lost is not None:
        return f"The port {port} went away after it was opened. Check the cable and the board's power."
    doctor = f"`espflock doctor --port {port}` shows"
    if lack := _lack_of(gateway):
        return (
            f"The board on {port} is left out: beside its deployed model, it lacks "
            f"{size_text(lack)} of memory for rounds. Deploy a smaller model, or use a board "
            "with more memory."
        )
    if port in known_ports(deployed=True):
        return (
            f"The board on {port} runs a deployed model, and does not answer. {doctor} how it is. To take "
            f"part in rounds, its main.py must call `poll` of `flock.rounds.Model`.{gateway.last_words()}"
        )
    return (
        f"No espflock firmware answers on {port}. {doctor} whether it runs a deployed model. "
        f"If it does not, `espflock flash` installs the firmware.{gateway.last_words()}"
    )


def _refuse_clashes(macs: list[bytes]) -> None:
    seen: dict[int, bytes] = {}
    for mac in macs:
        other = seen.setdefault(frames.address_of(mac), mac)
        if other != mac:
            raise UserError(
                f"Boards {shown(other)} and {shown(mac)} share an address, which comes from the end of "
                "the MAC. Switch one of them off."
            )


def describe(cluster: Cluster, macs: Iterable[bytes]) -> list[Board]:
    """A heartbeat can be a recording; an answer to a call cannot."""
    ports = list(cluster.gateways.values())
    heard = [Board(mac, cluster.heard_through[mac], {}) for mac in macs]
    heard.sort(key=lambda board: (ports.index(board.gateway) if board.on_usb else len(ports), board.mac))
    answers = cluster.answers_within([cluster.ask(board, "describe") for board in heard], _DESCRIBE_MS)
    for board in heard:
        board.about = answers.get(board, {})
        if board.on_usb:
            board.gateway.about = board.about
        if not board.about:
            cluster.observer.note(f"Board {board.name} was heard, but does not answer.")
    return [board for board in heard if board.about]


def unfit(board: Board, deployed: bool = False) -> str | None:
    """Why it cannot serve. A deployed board takes part only in work that is for `deployed` ones."""
    if board.busy:
        return f"it is busy for another run. {leases.CURE}"
    if board.obstacle:
        return board.obstacle
    if board.deployed and not deployed:
        return "it runs a deployed model. `espflock flash --port PORT` makes it serve again"
    return board.problem or ((age := too_old(board)) and f"its {age}. Run `espflock flash`")


def too_old(board: Board) -> str | None:
    release = board.about["micropython"]
    if tuple(map(int, re.findall("[0-9]+", release)[:2])) >= OLDEST_MICROPYTHON:
        return None
    oldest = ".".join(map(str, OLDEST_MICROPYTHON))
    return f"MicroPython {release} is older than {oldest}, and may compute wrongly"


def usable(cluster: Cluster, boards: list[Board], deployed: bool = False) -> list[Board]:
    """Those that can serve together, with their leases. The user hears of the others."""
    groups = by_network(board for board in boards if not unfit(board, deployed))
    if len(groups) > 1:
        choices = " or ".join(f"--only {','.join(board.name for board in group)}" for group in groups)
        raise UserError(
            "These boards differ in key, channel or link, so they cannot hear one another. "
            f"Give {choices}, or run `espflock flash --cluster default` once for all of them."
        )
    cluster.lease(groups[0] if groups else [])
    reasons = {board: unfit(board, deployed) for board in boards}
    problems = [f"Board {board.name} cannot serve: {reason}." for board, reason in reasons.items() if reason]
    good = [board for board in boards if not reasons[board]]
    if not good:
        raise UserError(" ".join(problems) or "No board answers. Check their power, then try again.")
    for problem in problems:
        cluster.observer.note(problem)
    return good


def by_network(boards: Iterable[Board]) -> list[list[Board]]:
    groups: dict[str, list[Board]] = {}
    for board in boards:
        groups.setdefault(board.network, []).append(board)
    return list(groups.values())


def find_deployed(cluster: Cluster, found: Sequence[Board]) -> list[Board]:
    """Brings the cluster to the channel of an access point that holds a deployed board, if there is one.

    Returns every board that is heard then, as `discover` does. `flock.channels` is the boards' side.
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
    return discover(cluster)


def _may_seek(board: Board) -> bool:
    """One that left its channel would be missed by the run that it is busy for, or by its writer."""
    in_a_writer = board.deployed and board.deployed.get("kind") != CLASSIFIER
    return board.on_usb and board.has_radio and board.runs_our_firmware and not (board.busy or in_a_writer)


def _seek(cluster: Cluster, visits: dict[Board, Sequence[int]]) -> dict[Board, int]:
    tickets = [cluster.ask(board, "seek", *channels) for board, channels in visits.items()]
    return dict.fromkeys(visits, 0) | cluster.answers_within(tickets, _SEEK_MS)


def _visit(cluster: Cluster, visits: dict[Board, Sequence[int]]) -> dict[Board, int]:
    """Until one of them has found a fixed board, or all have been everywhere."""
    channels = _seek(cluster, visits)
    for _ in range(max(map(len, visits.values()), default=0) + _SPARE_BEATS):
        if any(channels.values()) or not visits:
            break
        cluster.pause(messages.HEARTBEAT_MS)
        channels = _seek(cluster, dict.fromkeys(visits, ()))
    return channels
