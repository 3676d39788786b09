"""Checking the PC's ports, each board, and the links between boards."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from espflock.api.boards import Where, open_ports, source_of
from espflock.cluster import checkup, discovery, findings, measurements, port_checks, restarts
from espflock.cluster.arrangement import survey
from espflock.cluster.board import SUPPLY_CURE, Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.findings import FAULT, WARNING, Finding
from espflock.cluster.gateway import Gateway
from espflock.devices import firmware
from espflock.devices.known import known_ports
from espflock.devices.ports import candidate_ports
from espflock.errors import RunError, UserError, check_range
from espflock.progress import Observer

_POWERS_DBM = (2, 20)  # what the chips take
_KEY = re.compile("[0-9a-fA-F]{32,}")  # a board may print anything, and the report is for sending on


@dataclass
class _Results:
    findings: list[Finding] = field(default_factory=list)
    boards: list[Board] = field(default_factory=list)
    kernels: dict[Board, checkup.Kernels] = field(default_factory=dict)
    links: list[checkup.Probed] = field(default_factory=list)

    def fault(self, subject: str, problem: str, cure: str) -> None:
        self.findings.append(Finding(FAULT, subject, problem, cure))

    def stopped(self, error: Exception) -> None:
        cure = "Run `espflock doctor` again. If it stops again, send us this output."
        self.fault("boards", f"The checks stopped. {error}", cure)


def doctor(
    where: Where | None = None, *, power: float | None = None, observer: Observer | None = None
) -> dict[str, Any]:
    """`power` first sets the highest transmit power of every board, in dBm."""
    where, observer = where or Where(), observer or Observer()
    if power is not None:
        check_range("--power", power, *_POWERS_DBM)
    results = _Results()
    with _ports(where, observer, results) as ports, _open(ports, results) as cluster:
        if cluster.gateways:
            observer.phase("Looking for boards")
            _find_boards(cluster, len(ports) if where.sim else None, results)
            cluster.observer = observer
            try:
                with restarts.explained(cluster, results.boards):
                    _measure(cluster, power, results)
            except RunError as error:
                results.stopped(error)
    for board in results.boards:
        results.findings += findings.of_board(board, _expected_capacity(board))
    results.findings += findings.of_speeds(results.kernels)
    return _report(results, _store(results))


@contextlib.contextmanager
def _ports(where: Where, observer: Observer, results: _Results) -> Iterator[list[str]]:
    if where.sim is not None or where.ports or where.reference:
        with open_ports(where, observer) as ports:
            yield ports
        return
    try:
        ports, deployed = known_ports(), known_ports(deployed=True)
    except UserError as error:
        ports, deployed = [], []
        results.fault("PC", "The list of boards that are set up cannot be read.", str(error))
    strangers = [port for port in candidate_ports() if port not in ports + deployed]
    for port in deployed:
        cure = f"`espflock doctor --port {port}` asks how it is, if its main.py takes part in rounds."
        results.findings.append(Finding(WARNING, port, "It runs a deployed model. It was not opened.", cure))
    for port in strangers:
        problem = "This may be an ESP32 that `flash` has not set up. It was not opened."
        cure = f"If it is one, run `espflock flash`, or check it with `espflock doctor --port {port}`."
        results.findings.append(Finding(WARNING if ports else FAULT, port, problem, cure))
        if finding := port_checks.inspect(port):
            results.findings.append(dataclasses.replace(finding, level=WARNING))
    if not ports and not strangers and not deployed:
        cure = (
            "Plug one in, with a cable that carries data. Windows and macOS may need the driver for its "
            "CP210x or CH340 chip. With no board, try `espflock doctor --sim 2xesp32-s3`."
        )
        results.fault("PC", "No ESP32 board is on USB.", cure)
    yield ports


def _open(ports: Sequence[str], results: _Results) -> Cluster:
    """Opens each port only once if it can, since that resets some boards."""
    failures = {port: port_checks.inspect(port) for port in ports}
    try:
        cluster = Cluster([port for port in ports if not failures[port]], Observer())
    except UserError:
        failures = {port: failures[port] or port_checks.try_opening(port) for port in ports}
        cluster = Cluster([port for port in ports if not failures[port]], Observer())
    results.findings += filter(None, failures.values())
    return cluster


class _LastWords(Observer):
    """Discovery notes each silent port, and then clears what was printed on it."""

    def __init__(self, cluster: Cluster) -> None:
        self._gateways = cluster.gateways.values()
        self.of: dict[Gateway, str] = {}

    def note(self, text: str) -> None:
        self.of = self.of or {gateway: gateway.last_words() for gateway in self._gateways}


def _find_boards(cluster: Cluster, expected: int | None, results: _Results) -> None:
    gateways = cluster.gateways.values()
    cluster.observer = last_words = _LastWords(cluster)
    try:
        results.boards = discovery.discover(cluster, expected=expected)
    except (UserError, RunError) as error:
        if any(gateway.mac for gateway in gateways):
            results.stopped(error)
            return
    for gateway in gateways:
        if gateway.lost is not None:
            results.fault(gateway.console.port, "The port vanished.", SUPPLY_CURE)
        elif not gateway.mac:
            said = last_words.of.get(gateway) or gateway.last_words()
            results.findings.append(findings.of_silence(gateway.console.port, said))
    for mac in sorted(cluster.heard_through.keys() - {board.mac for board in results.boards}):
        cure = "Move it closer to a board on USB, or plug it in and run `espflock doctor` again."
        results.fault(mac.hex(":"), "It is heard, but does not answer.", cure)


def _measure(cluster: Cluster, power: float | None, results: _Results) -> None:
    if checkup.at_work(cluster, [board for board in results.boards if not board.deployed]):
        problem = "They are working for another program, so speeds and links were not measured."
        results.fault("boards", problem, "Run `espflock doctor` again once that run has ended.")
        return
    cluster.boards = [board for board in results.boards if board.runs_our_firmware and not board.deployed]
    cluster.call_all("release")
    if power is not None:
        cluster.replies([cluster.ask(board, "limit", power) for board in cluster.boards if board.has_radio])
    cluster.observer.phase("Checking kernels", len(cluster.boards), "boards")
    for board in cluster.boards:
        results.kernels[board] = checkup.time_kernels(cluster, board)
        cluster.observer.advance(1)

    networks: dict[str, list[Board]] = {}
    for board in cluster.boards:
        if not board.about["link_error"]:
            networks.setdefault(board.about["installed"]["network"], []).append(board)
    if len(networks) > 1:
        groups = "; ".join(", ".join(board.name for board in group) for group in networks.values())
        problem = f"These groups differ in key, channel or link, so they cannot hear one another: {groups}."
        results.fault("boards", problem, "Run `espflock flash` once for all of them.")
    for group in networks.values():
        cluster.observer.phase("Listening for neighbours")
        found = survey(cluster, group)
        pairs = [
            (sender, hearer) for sender in group for hearer in group if (sender, hearer) in found.hearing
        ]
        probed = list(checkup.probe_links(cluster, group, pairs))
        results.links += probed
        results.findings += findings.of_links(group[0].about["installed"]["link"], found.apart, probed)
    for board, about in zip(cluster.boards, cluster.call_all("describe"), strict=True):
        if about["boots"] > board.about["boots"]:
            raise RunError(f"Board {board.name} restarted.")
        board.about = about  # its power may have changed


def _expected_capacity(board: Board) -> int:
    return firmware.expected_capacity(board.profile, board.about["installed"]["link"] == "uart")


def _store(results: _Results) -> bool:
    measured = {
        board.mac.hex(":"): measurements.Measurement(
            board.profile.name,
            board.about["installed"]["link"],
            board.capacity,
            kernels.slowness,
            {each.hearer.mac.hex(":"): each.loss for each in results.links if each.sender is board},
        )
        for board, kernels in results.kernels.items()
        if kernels.slowness and not board.problem
    }
    try:
        if measured:
            measurements.store(measured)
    except OSError as error:
        cure = "Make that folder writable, or name another in ESPFLOCK_HOME."
        results.findings.append(Finding(WARNING, "PC", f"The figures were not stored: {error}.", cure))
        return False
    return bool(measured)


def _report(results: _Results, stored: bool) -> dict[str, Any]:
    ordered = sorted(results.findings, key=lambda finding: finding.level != FAULT)
    return {
        "pc": {
            "espflock": importlib.metadata.version("espflock"),
            "firmware": firmware.firmware_id(),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        },
        "boards": [_board_row(board, results.kernels.get(board)) for board in results.boards],
        "links": [
            {
                "from": each.sender.mac.hex(":"),
                "to": each.hearer.mac.hex(":"),
                **{name: getattr(each, name) for name in ("sent", "arrived", "loss", "round_trip_ms")},
                "source": source_of([each.sender, each.hearer]),
            }
            for each in results.links
        ],
        "findings": [
            dataclasses.asdict(each) | {"problem": _KEY.sub("(hidden)", each.problem)} for each in ordered
        ],
        "ok": all(finding.level != FAULT for finding in ordered),
        "stored": stored,
        "source": source_of(results.boards) if results.boards else None,
    }


def _board_row(board: Board, kernels: checkup.Kernels | None) -> dict[str, Any]:
    return board.summary() | {
        "name": board.name,
        "firmware": board.about["installed"]["firmware"],
        "link": board.about["installed"]["link"],
        "boots": board.about["boots"],
        "estimated_capacity": _expected_capacity(board),
        "failed_kernels": board.about["failed_kernels"],
        "macs_per_s": kernels and kernels.macs_per_s,
        "slowness": kernels and kernels.slowness,
        "source": source_of([board]),
    }
