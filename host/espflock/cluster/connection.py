"""Opening the boards that a `Where` means, real or virtual."""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from espflock import defaults
from espflock.cluster import discovery, locating
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.where import Where
from espflock.devices import firmware, names
from espflock.devices.console import PortInUseError
from espflock.devices.known import known_ports, remember_port
from espflock.devices.network import Network, board_files
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.progress import Observer

if TYPE_CHECKING:
    from espflock.sim.cluster import VirtualCluster


@contextlib.contextmanager
def virtual_boards(
    where: Where | str, key: bytes | None = None, stored: Mapping[str, bytes] | None = None, **options: Any
) -> Iterator["VirtualCluster"]:
    """Running boards with the firmware and the files `stored`. `options` go to `VirtualCluster`."""
    # Imported late: real boards and the reference must work where there are no ptys.
    from espflock.sim.cluster import VirtualCluster
    from espflock.sim.faults import parse_faults
    from espflock.sim.hardware import late_code_bytes
    from espflock.sim.interpreter import find_interpreter

    where = Where(where) if isinstance(where, str) else where
    profiles = parse_boards(where.sim or "")
    options |= {"wiring": where.wires(), "faults": parse_faults(where.faults) if where.faults else None}
    interpreter = find_interpreter()
    options["paced"] = where.paced
    network = Network(
        key or secrets.token_bytes(16), link=where.link or "espnow", baud=where.baud or defaults.BAUD
    )
    files = [board_files(each, network, interpreter.architecture, turn) for turn, each in enumerate(profiles)]
    files = [{**each, **(stored or {})} for each in files]
    # A virtual board keeps its machine code outside the heap.
    profiles = [
        dataclasses.replace(p, heap=p.heap - firmware.machine_code_in_heap(p) + late_code_bytes(p))
        for p in profiles
    ]
    options.setdefault("extra_heap", firmware.extra_virtual_heap(interpreter.bits))
    with VirtualCluster(profiles, files, interpreter=interpreter, **options) as boards:
        yield boards


def demo_boards(sim: str, observer: Observer | None) -> Where:
    """Those virtual boards, or the reference on a PC that cannot run them."""
    # Imported late: no other work without virtual boards loads the simulator.
    from espflock.sim.interpreter import NoInterpreterError, find_interpreter

    try:
        find_interpreter()
    except NoInterpreterError as error:
        (observer or Observer()).note(
            f"{error.reason}\nSo this demo runs on the reference, which computes the same integers on the PC."
        )
        return Where(reference=True)
    return Where(sim)


def including_deployed(where: Where) -> Where:
    """For a command that is asked to use deployed boards. No other opens their ports."""
    if where.ports or locating.ports_of(where.only) or where.sim is not None or where.reference:
        return where
    return dataclasses.replace(where, ports=known_ports() + known_ports(deployed=True))


@contextlib.contextmanager
def open_ports(where: Where, observer: Observer) -> Iterator[list[str]]:
    """The ports that `where` means, with virtual boards behind them if it asks for those."""
    if where.paced:
        raise UserError("This command works in the PC's time. Leave --paced out.")
    if where.sim is not None:
        observer.phase("Starting virtual boards")
        with virtual_boards(where) as boards:
            allowed = (not where.only or mac.hex(":") in where.only for mac in boards.macs)
            yield [port for port in itertools.compress(boards.ports, allowed) if port]
    elif where.only:
        yield locating.ports_among(where.only, where.ports)
    else:
        yield _ports_on_usb(where)


def _ports_on_usb(where: Where) -> list[str]:
    if where.reference:
        raise UserError("--reference uses no boards. Give --port or --sim.")
    ports = locating.locate(where.ports) or _usual_ports(where)
    if not ports and (deployed := known_ports(deployed=True)):
        raise UserError(
            "Every board on USB runs a deployed model, and is left alone. "
            f"`espflock flash --port {deployed[0]}` makes one serve again. Or give --sim or --reference."
        )
    if not ports:
        raise UserError(
            "No board that this PC has set up is on USB. Run `espflock flash`, or give --port. "
            "With no boards, give --sim 6xesp32-s3 or --reference."
        )
    return ports


def _usual_ports(where: Where) -> list[str]:
    """Without --port. Under --only, other boards' ports stay free for other runs if they can."""
    return locating.ports_of(where.only) or known_ports()


@contextlib.contextmanager
def connect(
    where: Where, observer: Observer, stored: Mapping[str, bytes] | None = None, *, reserves: bool = True
) -> Iterator[tuple[Cluster, list[Board]]]:
    """Paced boards start with the files `stored` on their flash. `reserves` is the cluster's."""
    with contextlib.ExitStack() as stack:
        expected = None
        if where.sim is not None:
            observer.phase("Starting virtual boards")
            virtual = stack.enter_context(virtual_boards(where, stored=stored))
            expected = len(virtual.macs)

            def find_ports() -> list[str]:
                return [port for port in virtual.ports if port]

            if not (ports := find_ports()):
                raise UserError(
                    "--faults unplugs every board from the start. Name a later token, as in @500."
                )
            wait = virtual.wait if where.paced else None
            cluster = stack.enter_context(Cluster(ports, observer, wait, reserves=reserves))
            cluster.find_ports = find_ports
        else:
            cluster = stack.enter_context(Cluster([], observer, reserves=reserves))
            _open_each(cluster, _ports_on_usb(where), named=bool(where.ports))
            cluster.find_ports = lambda: (
                locating.ports_of(where.ports) if where.ports else _usual_ports(where)
            )
        cluster.only, cluster.fast_radio = where.only, where.fast_radio
        observer.clock(cluster.seconds)
        boards = discovery.discover(cluster, expected=expected)
        for board in boards:
            _check_link(where, board)
        _check_named(where, boards, observer)
        yield cluster, boards
        if where.sim:
            _note_unstruck(virtual, observer)


def mac_on(port: str, observer: Observer) -> str:
    try:
        with connect(Where(ports=[port]), observer, reserves=False) as (cluster, _):
            [(console, gateway)] = cluster.gateways.items()
    except UserError as error:
        raise UserError(
            f"{error}\nOr give the board's MAC, which `flash`, `deploy` and `pull` show."
        ) from None
    assert gateway.mac
    remember_port(mac := gateway.mac.hex(":"), console.device)
    return mac


def _open_each(cluster: Cluster, ports: Sequence[str], named: bool) -> None:
    """A port that another run has open is passed over, unless the user has named it or there is no other."""
    for port in ports:
        try:
            cluster.open(port)
        except PortInUseError:
            if named or (port == ports[-1] and not cluster.gateways):
                raise
            cluster.observer.note(f"Another program has {port} open, so that port is left out.")


def _check_named(where: Where, boards: Sequence[Board], observer: Observer) -> None:
    missing = [mac for mac in where.only if all(board.key != mac for board in boards)]
    text = " ".join(f"Board {names.shown(mac)} does not answer." for mac in missing)
    if missing and not boards:
        raise UserError(f"{text} `espflock discover` without --only lists those that do.")
    if missing:
        observer.note(text)


def _note_unstruck(virtual: "VirtualCluster", observer: Observer) -> None:
    """A run that a fault has missed proves nothing about it."""
    struck = dict(virtual.struck())
    for mishap in virtual.faults.mishaps:
        if mishap.text not in struck:
            cause = "the run ended before that token"
            if mishap.kind == "powercut":
                cause = "no flash write came after that token. Try @0, or --checkpoint-seconds 0"
            observer.note(f"The fault {mishap.text} never struck: {cause}.")


def _check_link(where: Where, board: Board) -> None:
    if where.link == "espnow" and not board.profile.radio:
        raise UserError(f"Board {board.name} is an {board.profile.chip}, with no radio. Leave --link out.")
    if where.link not in (None, board.link):
        raise UserError(
            f"Board {board.name} was set up with --link {board.link}. "
            f"Leave the option out, or run `espflock flash --link {where.link}`."
        )


def source_of(boards: Sequence[Board], paced: bool = False) -> str:
    if paced:
        return "virtual-paced"
    return "hardware" if all(board.is_hardware for board in boards) else "virtual"
