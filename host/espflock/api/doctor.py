"""Checking the PC's ports, each board, and the links between boards."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from espflock.api import doctor_file
from espflock.cluster import (
    checkup,
    discovery,
    findings,
    gadgets,
    locating,
    measurements,
    port_checks,
    restarts,
    timings,
)
from espflock.cluster.arrangement import survey
from espflock.cluster.arrivals import PacedWait
from espflock.cluster.board import SUPPLY_CURE, Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import open_ports, source_of, virtual_boards
from espflock.cluster.findings import FAULT, WARNING, Finding
from espflock.cluster.gateway import Gateway
from espflock.cluster.recovery import Failure, Kind
from espflock.cluster.visits import KeepingCluster
from espflock.cluster.where import Where
from espflock.devices import firmware
from espflock.devices.known import known_ports
from espflock.devices.names import given_name, shown
from espflock.devices.ports import candidate_ports
from espflock.devices.profiles import parse_boards
from espflock.errors import RunError, UserError, check_range
from espflock.progress import Observer
from espflock.training.acceptance import Acceptance

_POWERS_DBM = (2, 20)  # what the chips take


@dataclass
class _Results:
    paced: bool
    findings: list[Finding] = field(default_factory=list)
    boards: list[Board] = field(default_factory=list)
    timed: dict[Board, timings.Timings] = field(default_factory=dict)
    links: list[checkup.Probed] = field(default_factory=list)
    measured: bool = False  # to the end
    gadgets: list[dict[str, Any]] = field(default_factory=list)

    def fault(self, code: str, subject: str, problem: str, cure: str) -> None:
        self.findings.append(Finding(FAULT, code, subject, problem, cure))

    def stopped(self, error: Exception) -> None:
        self.findings.append(findings.of_error(error, self.boards))

    def has_chip_time(self, board: Board) -> bool:
        return self.paced or board.is_hardware


def doctor(
    where: Where | None = None,
    *,
    power: float | None = None,
    full: bool = False,
    output: str | Path | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`power` first sets the highest transmit power of every board, in dBm.

    `full` adds the acceptance suite, and writes a new file to attach to a report: `output`, if given.
    """
    where, observer = where or Where(), observer or Observer()
    if power is not None:
        check_range("--power", power, *_POWERS_DBM)
    if not full:
        if output is not None:
            raise UserError("--output names the file of --full. Add --full, or use --json.")
        return _examine(where, power, False, observer)
    if power is not None:
        raise UserError("--full leaves the boards as they are. Run `espflock doctor --power` first.")
    with doctor_file.reserved(output) as write:
        report = _examine(where, None, True, observer)
        return report | {"file": write(report)}


def _examine(where: Where, power: float | None, full: bool, observer: Observer) -> dict[str, Any]:
    results = _Results(where.paced)
    with _ports(where, observer, results) as (ports, wait):
        with _open(ports, wait, results) as cluster:
            report = _examine_boards(cluster, where, power, full, results, observer)
        if where.ports or where.only:  # since it restarts a program that is not ours
            _examine_gadgets(results, observer)
    seen = report["boards"] + results.gadgets
    results.findings += findings.of_deployments({each["mac"]: each["deployed"] for each in seen})
    report |= {"gadgets": results.gadgets} | _summed_up(results.findings)
    if full:
        is_run = all(finding.code != "not-run" for finding in results.findings)
        report["verdict"] = "not run" if not is_run else "passed" if report["ok"] else "failed"
    return report


def _examine_gadgets(results: _Results, observer: Observer) -> None:
    for silence in [finding for finding in results.findings if finding.code in gadgets.SILENT]:
        observer.phase("Looking for a deployed model")
        if gadget := gadgets.examine(silence):
            results.findings.remove(silence)
            results.findings += [gadget.finding] if gadget.finding else []
            deployed = gadget.record and gadget.record.summary() | {"rows": gadget.rows}
            place = {"port": silence.subject, "mac": gadget.mac, "name": given_name(gadget.mac)}
            results.gadgets.append(place | {"deployed": deployed})
        elif gadgets.is_known(silence.subject):
            cure = f"Press RESET, and run this again. {findings.WATCH_IT}"
            results.findings[results.findings.index(silence)] = dataclasses.replace(silence, cure=cure)


def _examine_boards(
    cluster: KeepingCluster,
    where: Where,
    power: float | None,
    full: bool,
    results: _Results,
    observer: Observer,
) -> dict[str, Any]:
    cluster.only = where.only
    if cluster.gateways:
        observer.phase("Looking for boards")
        _find_boards(cluster, len(parse_boards(where.sim)) if where.sim else None, results)
        cluster.observer = _ProgressOnly(observer)
        try:
            with restarts.explained(cluster, results.boards):
                _measure(cluster, power, results)
        except RunError as error:
            results.stopped(error)
    for board in results.boards:
        results.findings += findings.of_board(board, _expected_capacity(board))
    comparable = {board: each for board, each in results.timed.items() if results.has_chip_time(board)}
    results.findings += findings.of_speeds(comparable)
    report = _report(results, _store(results))
    if not full:
        return report
    if where.sim is None:  # a board may return on another port
        named = where.ports or where.only
        cluster.find_ports = lambda: locating.ports_of(named) if named else known_ports()
    suite = Acceptance(cluster, results.boards if results.measured else [], where)
    suite.run()
    if not suite.boards:
        cure = "Mend what else was found, and plug in a board that runs no deployed model."
        results.fault("not-run", "boards", "No board could be tested in full.", cure)
    results.findings += suite.findings
    return report | {"checks": [dataclasses.asdict(check) for check in suite.checks]}


class _ProgressOnly(Observer):
    """Passes on no note, since one about a failure quotes the board's console."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def phase(self, name: str, total: int | None = None, unit: str = "tokens") -> None:
        self._observer.phase(name, total, unit)

    def advance(self, count: int, loss: float | None = None) -> None:
        self._observer.advance(count, loss)

    def interlude(self) -> contextlib.AbstractContextManager[None]:
        return self._observer.interlude()


@contextlib.contextmanager
def _ports(
    where: Where, observer: Observer, results: _Results
) -> Iterator[tuple[list[str], PacedWait | None]]:
    if where.paced:
        observer.phase("Starting virtual boards")
        with virtual_boards(where) as virtual:
            yield [port for port in virtual.ports if port], virtual.wait
        return
    if where.sim is not None or where.ports or where.only or where.reference:
        with open_ports(where, observer) as ports:
            yield ports, None
        return
    try:
        ports, deployed = known_ports(), known_ports(deployed=True)
    except UserError as error:
        ports, deployed = [], []
        results.fault("port-list", "PC", "The list of boards that are set up cannot be read.", str(error))
    strangers = [port for port in candidate_ports() if port not in ports + deployed]
    for port in deployed:
        cure = f"`espflock doctor --port {port}` checks its model, and may restart it."
        results.findings.append(
            Finding(WARNING, "deployed", port, "It runs a deployed model. It was not opened.", cure)
        )
    for port in strangers:
        problem = "This may be an ESP32 that `flash` has not set up. It was not opened."
        cure = f"If it is one, run `espflock flash`, or check it with `espflock doctor --port {port}`."
        results.findings.append(Finding(WARNING if ports else FAULT, "not-set-up", port, problem, cure))
        if finding := port_checks.inspect(port):
            results.findings.append(dataclasses.replace(finding, level=WARNING))
    if not ports and not strangers and not deployed:
        cure = (
            "Plug one in, with a cable that carries data. Windows and macOS may need the driver for its "
            "CP210x or CH340 chip. With no board, try `espflock doctor --sim 2xesp32-s3`."
        )
        results.fault("no-board", "PC", "No ESP32 board is on USB.", cure)
    yield ports, None


def _open(ports: Sequence[str], wait: PacedWait | None, results: _Results) -> KeepingCluster:
    """Opens each port only once if it can, since that resets some boards."""
    failures = {port: port_checks.inspect(port) for port in ports}
    try:
        cluster = KeepingCluster([port for port in ports if not failures[port]], Observer(), wait)
    except UserError:
        failures = {port: failures[port] or port_checks.try_opening(port) for port in ports}
        cluster = KeepingCluster([port for port in ports if not failures[port]], Observer(), wait)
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
            results.fault("port-vanished", gateway.console.port, "The port vanished.", SUPPLY_CURE)
        elif not gateway.mac:
            said = last_words.of.get(gateway) or gateway.last_words()
            results.findings.append(findings.of_silence(gateway.console.port, said))
    for mac in sorted(cluster.heard_through.keys() - {board.mac for board in results.boards}):
        cure = "Move it closer to a board on USB, or plug it in and run `espflock doctor` again."
        results.fault("no-answer", shown(mac), "It is heard, but does not answer.", cure)


def _measure(cluster: Cluster, power: float | None, results: _Results) -> None:
    if any(board.busy or board.obstacle for board in results.boards):
        problem = "They are working for another program, so speeds and links were not measured."
        results.fault(
            "at-work", "boards", problem, "Run this again once that run has ended, or give --only the others."
        )
        return
    cluster.boards = [board for board in results.boards if board.runs_our_firmware and not board.deployed]
    cluster.call_all("release")
    if power is not None:
        cluster.replies([cluster.ask(board, "limit", power) for board in cluster.boards if board.has_radio])
    cluster.observer.phase("Checking kernels")
    checkup.check_kernels(cluster, cluster.boards)

    networks: dict[str, list[Board]] = {}
    for board in cluster.boards:
        if not board.about["link_error"]:
            networks.setdefault(board.network, []).append(board)
    if len(networks) > 1:
        groups = "; ".join(", ".join(board.name for board in group) for group in networks.values())
        problem = f"These groups differ in key, channel or link, so they cannot hear one another: {groups}."
        cure = "If they are to be one cluster, run `espflock flash --cluster default` once for all of them."
        results.findings.append(Finding(WARNING, "networks", "boards", problem, cure))
    neighbours: dict[Board, Board] = {}
    for group in networks.values():
        cluster.observer.phase("Listening for neighbours")
        found = survey(cluster, group)
        probed = list(checkup.probe_links(cluster, group, found.hearing))
        neighbours |= {each.sender: each.hearer for each in probed}
        results.links += probed
        results.findings += findings.of_links(group[0].link, found.apart, probed)
    cluster.observer.phase("Timing the boards", len(cluster.boards), "boards")
    for board in cluster.boards:
        results.timed[board] = timings.of_board(cluster, board, neighbours.get(board))
        cluster.observer.advance(1)
    for board, about in zip(cluster.boards, cluster.call_all("describe"), strict=True):
        if about["boots"] > board.about["boots"]:
            raise Failure(Kind.RESTART, f"Board {board.name} restarted.", board.mac)
        board.about = about  # its power may have changed
    results.measured = True


def _expected_capacity(board: Board) -> int:
    is_wired = board.link == "uart"
    tier = board.about.get("tier") if board.is_hardware else None  # a virtual board counts its chip's
    return firmware.expected_capacity(board.profile, is_wired, tier)


def _store(results: _Results) -> bool:
    measured = {
        board.key: measurements.Measurement(
            board.profile.name,
            board.link,
            board.capacity,
            board.about.get("filesystem"),
            timed.slowness,
            {each.hearer.key: each.loss for each in results.links if each.sender is board},
        )
        for board, timed in results.timed.items()
        if board.is_hardware and not board.problem
    }
    try:
        if measured:
            measurements.store(measured)
    except OSError as error:
        cure = "Make espflock's state folder writable, or name another in ESPFLOCK_HOME."
        results.findings.append(
            Finding(WARNING, "not-stored", "PC", f"The figures were not stored: {error.strerror}.", cure)
        )
        return False
    return bool(measured)


def _report(results: _Results, stored: bool) -> dict[str, Any]:
    return {
        "pc": {
            "espflock": importlib.metadata.version("espflock"),
            "firmware": firmware.firmware_id(),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        },
        "boards": [_board_row(board, results) for board in results.boards],
        "links": [
            {
                "from": each.sender.key,
                "to": each.hearer.key,
                **{name: getattr(each, name) for name in ("sent", "arrived", "loss", "round_trip_ms")},
                "source": source_of([each.sender, each.hearer], results.paced),
            }
            for each in results.links
        ],
        "stored": stored,
        "source": source_of(results.boards, results.paced) if results.boards else None,
    }


def _summed_up(found: Sequence[Finding]) -> dict[str, Any]:
    ordered = sorted(found, key=lambda finding: finding.level != FAULT)
    ok = all(finding.level != FAULT for finding in ordered)
    return {"findings": [dataclasses.asdict(finding) for finding in ordered], "ok": ok}


def _board_row(board: Board, results: _Results) -> dict[str, Any]:
    timed, comparable = results.timed.get(board), results.has_chip_time(board)
    by_work = {
        work: dataclasses.asdict(timing) | {"slowness": timing.slowness if comparable else None}
        for work, timing in (timed.by_work if timed else {}).items()
    }
    return board.summary() | {
        "firmware": board.about["installed"]["firmware"],
        "link": board.link,
        "boots": board.about["boots"],
        "estimated_capacity": _expected_capacity(board),
        "failed_kernels": board.about["failed_kernels"],
        "tier": board.about.get("tier"),
        "filesystem": board.about.get("filesystem"),
        "macs_per_s": timed and timed.macs_per_s,
        "slowness": timed.product.slowness if timed and comparable else None,
        "timings": {work: by_work.get(work) for work in measurements.WORKS},
        "source": source_of([board], results.paced),
    }
