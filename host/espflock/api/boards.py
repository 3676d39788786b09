"""Where the work runs."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.devices import firmware
from espflock.devices.profiles import parse_boards
from espflock.devices.settings import Network, board_files
from espflock.errors import UserError
from espflock.progress import Observer

if TYPE_CHECKING:
    from espflock.sim.cluster import VirtualCluster


@dataclass(frozen=True)
class Where:
    """One of: virtual boards such as `6xesp32-s3`, serial ports, or the reference on the PC."""

    sim: str | None = None
    ports: Sequence[str] = ()
    reference: bool = False
    faults: str | None = None

    def __post_init__(self) -> None:
        if (self.sim is not None) + bool(self.ports) + self.reference > 1:
            raise UserError("--sim, --port and --reference exclude one another. Give one of them.")
        if self.faults and not self.sim:
            raise UserError("--faults works only on virtual boards. Add --sim, such as --sim 6xesp32-s3.")


@contextlib.contextmanager
def virtual_boards(spec: str, faults: str | None = None) -> Iterator["VirtualCluster"]:
    """Running boards with the firmware installed, and a key that lasts as long as they do."""
    # Imported late: real boards and the reference must work where there are no ptys.
    from espflock.sim.cluster import VirtualCluster
    from espflock.sim.faults import parse_faults
    from espflock.sim.interpreter import find_interpreter

    profiles = parse_boards(spec)
    parsed_faults = parse_faults(faults) if faults else None
    interpreter = find_interpreter()
    network = Network(secrets.token_bytes(16))
    files = [board_files(profile, network, interpreter.architecture) for profile in profiles]
    # Wider pointers must not cost a virtual board capacity, and its machine code, kept elsewhere, must.
    wider = firmware.HEAP_BYTES[interpreter.bits] - firmware.HEAP_BYTES[32]
    profiles = [dataclasses.replace(p, heap=p.heap - firmware.machine_code_in_heap(p)) for p in profiles]
    with VirtualCluster(
        profiles, files, interpreter=interpreter, extra_heap=wider, faults=parsed_faults
    ) as boards:
        yield boards


@contextlib.contextmanager
def connect(where: Where, observer: Observer) -> Iterator[tuple[Cluster, list[Board]]]:
    with contextlib.ExitStack() as stack:
        ports, expected = list(dict.fromkeys(where.ports)), None
        if where.sim is not None:
            observer.phase("Starting virtual boards")
            ports = stack.enter_context(virtual_boards(where.sim, where.faults)).ports
            expected = len(ports)
        elif not ports:
            raise UserError(
                "No boards are named. Give --port for a board on USB, --sim 6xesp32-s3 for virtual boards, "
                "or --reference to use the PC."
            )
        cluster = stack.enter_context(Cluster(ports, observer))
        yield cluster, discovery.discover(cluster, expected)


def source_of(boards: Sequence[Board]) -> str:
    return "hardware" if all(board.is_hardware for board in boards) else "virtual"


def discover(where: Where, observer: Observer | None = None) -> dict[str, Any]:
    if where.reference:
        raise UserError("--reference uses no boards, so there are none to discover. Give --port or --sim.")
    with connect(where, observer or Observer()) as (_, boards):
        return {"boards": [board.summary() for board in boards], "source": source_of(boards)}
