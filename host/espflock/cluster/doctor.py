"""Checking the PC's ports, each board, and the links between boards."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from espflock.cluster import checkup, discovery, findings, locating, measurements, port_checks, supervisor
from espflock.cluster.arrangement import survey
from espflock.cluster.board import SUPPLY_CURE, Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import open_ports, source_of, virtual_boards
from espflock.cluster.findings import FAULT, WARNING, Finding
from espflock.cluster.recovery import Failure, Kind
from espflock.cluster.where import Where
from espflock.devices import firmware
from espflock.devices.console import PacedWait
from espflock.devices.known import known_ports
from espflock.devices.names import shown
from espflock.devices.profiles import parse_boards
from espflock.errors import RunError, UserError
from espflock.progress import Observer

# Tests boards that were measured to the end. Gives its checks, as the report has them, and its findings.
Suite = Callable[[Cluster, Sequence[Board], Where], tuple[list[dict[str, Any]], list[Finding]]]


class Doctor:
    def __init__(self, where: Where, observer: Observer) -> None:
        self._where, self._observer = where, observer
        self._findings: list[Finding] = []
        self._boards: list[Board] = []
        self._timed: dict[Board, checkup.Timings] = {}
        self._links: list[checkup.Probed] = []

    def examine(self, power: float | None = None, suite: Suite | None = None) -> dict[str, Any]:
        where = self._where
        with self._ports() as (ports, wait):
            with Cluster([], Observer(), wait) as cluster:
                self._open(cluster, ports)
                is_measured = self._examine_boards(cluster, power)
                report = self._report(self._store())
                if suite:
                    if where.sim is None:  # a board may return on another port
                        named = where.ports or where.only
                        cluster.find_ports = lambda: locating.ports_of(named) if named else known_ports()
                    report["checks"], more = suite(cluster, self._boards if is_measured else [], where)
                    self._findings += more
            # Only on request, since it restarts a program that is not ours.
            report["gadgets"] = list(self._examine_gadgets()) if where.ports or where.only else []
        seen = report["boards"] + report["gadgets"]
        self._findings += findings.of_deployments({each["mac"]: each["deployed"] for each in seen})
        ordered = sorted(self._findings, key=lambda finding: finding.level != FAULT)
        report["findings"] = [dataclasses.asdict(finding) for finding in ordered]
        report["ok"] = all(finding.level != FAULT for finding in ordered)
        if suite:
            is_run = all(finding.code != findings.NOT_RUN.code for finding in ordered)
            report["verdict"] = "not run" if not is_run else "passed" if report["ok"] else "failed"
        return report

    def _add(self, level: str, code: str, subject: str, problem: str, cure: str) -> None:
        self._findings.append(Finding(level, code, subject, problem, cure))

    def _has_chip_time(self, board: Board) -> bool:
        return self._where.paced or board.is_hardware

    @contextlib.contextmanager
    def _ports(self) -> Iterator[tuple[list[str], PacedWait | None]]:
        where, observer = self._where, self._observer
        if where.paced:
            observer.phase("Starting virtual boards")
            with virtual_boards(where) as virtual:
                yield [port for port in virtual.ports if port], virtual.wait
        elif where.sim is not None or where.ports or where.only or where.reference:
            with open_ports(where, observer) as ports:
                yield ports, None
        else:
            ports, found = port_checks.survey()
            self._findings += found
            yield ports, None

    def _open(self, cluster: Cluster, ports: Sequence[str]) -> None:
        # All are inspected first, or this process would be found to hold a port that has two names.
        for port, finding in {port: port_checks.inspect(port) for port in ports}.items():
            if finding:
                self._findings.append(finding)
                continue
            try:
                cluster.open(port)
            except UserError as error:
                self._findings.append(port_checks.of_refusal(port, error))

    def _examine_boards(self, cluster: Cluster, power: float | None) -> bool:
        """True if they were measured to the end."""
        cluster.only, is_measured = self._where.only, False
        if cluster.gateways:
            self._observer.phase("Looking for boards")
            self._find_boards(cluster)
            cluster.observer = _ProgressOnly(self._observer)
            try:
                with supervisor.explained(cluster, self._boards):
                    is_measured = self._measure(cluster, power)
            except RunError as error:
                self._findings.append(findings.of_error(error, self._boards))
        for board in self._boards:
            self._findings += findings.of_board(board, _expected_capacity(board))
        comparable = {board: each for board, each in self._timed.items() if self._has_chip_time(board)}
        self._findings += findings.of_speeds(comparable)
        return is_measured

    def _find_boards(self, cluster: Cluster) -> None:
        expected = len(parse_boards(self._where.sim)) if self._where.sim else None
        gateways = cluster.gateways.values()
        last_words = {}
        try:
            discovery.listen(cluster, expected)
            last_words = {gateway: gateway.last_words() for gateway in gateways}
            self._boards = discovery.identify(cluster)
        except (UserError, RunError) as error:
            if any(gateway.mac for gateway in gateways):
                self._findings.append(findings.of_error(error, self._boards))
                return
        for gateway in gateways:
            if gateway.lost is not None:
                self._add(FAULT, "port-vanished", gateway.console.port, "The port vanished.", SUPPLY_CURE)
            elif not gateway.mac:
                said = last_words.get(gateway) or gateway.last_words()
                self._findings.append(findings.of_silence(gateway.console.port, said))
        for mac in sorted(cluster.heard_through.keys() - {board.mac for board in self._boards}):
            cure = "Move it closer to a board on USB, or plug it in and run `espflock doctor` again."
            self._add(FAULT, "no-answer", shown(mac), "It is heard, but does not answer.", cure)

    def _measure(self, cluster: Cluster, power: float | None) -> bool:
        if any(board.busy or board.obstacle for board in self._boards):
            problem = "They are working for another program, so speeds and links were not measured."
            cure = "Run this again once that run has ended, or give --only the others."
            self._add(FAULT, "at-work", "boards", problem, cure)
            return False
        cluster.boards = [board for board in self._boards if board.runs_our_firmware and not board.deployed]
        cluster.call_all("release")
        if power is not None:
            cluster.call_all("limit", power, boards=[board for board in cluster.boards if board.has_radio])
        cluster.observer.phase("Checking kernels")
        for board, failed in cluster.call_all("kernels").items():
            board.about["failed_kernels"] = failed

        networks = discovery.by_network(board for board in cluster.boards if not board.about["link_error"])
        self._findings += findings.of_networks(networks)
        neighbours: dict[Board, Board] = {}
        for group in networks:
            cluster.observer.phase("Listening for neighbours")
            found = survey(cluster, group)
            probed = list(checkup.probe_links(cluster, group, found.hearing))
            neighbours |= {each.sender: each.hearer for each in probed}
            self._links += probed
            self._findings += findings.of_links(group[0].link, found.apart, probed)
        cluster.observer.phase("Timing the boards", len(cluster.boards), "boards")
        for board in cluster.boards:
            self._timed[board] = checkup.time_board(cluster, board, neighbours.get(board))
            cluster.observer.advance(1)
        for board, about in cluster.call_all("describe").items():
            if about["boots"] > board.about["boots"]:
                raise Failure(Kind.RESTART, f"Board {board.name} restarted.", board.mac)
            board.about = about  # its power may have changed
        return True

    def _examine_gadgets(self) -> Iterator[dict[str, Any]]:
        for silence in [finding for finding in self._findings if finding.code in port_checks.GADGET_CODES]:
            self._observer.phase("Looking for a deployed model")
            summary, finding = port_checks.examine_gadget(silence)
            if summary:
                self._findings.remove(silence)
                self._findings += [finding] if finding else []
                yield summary
            elif finding:
                self._findings[self._findings.index(silence)] = finding

    def _store(self) -> bool:
        measured = {
            board.key: measurements.Measurement(
                board.profile.name,
                board.link,
                board.capacity,
                board.about.get("filesystem"),
                timed.slowness,
                {each.hearer.key: each.loss for each in self._links if each.sender is board},
            )
            for board, timed in self._timed.items()
            if board.is_hardware and not board.problem
        }
        try:
            if measured:
                measurements.store(measured)
        except OSError as error:
            cure = "Make espflock's state folder writable, or name another in ESPFLOCK_HOME."
            self._add(WARNING, "not-stored", "PC", f"The figures were not stored: {error.strerror}.", cure)
            return False
        return bool(measured)

    def _report(self, stored: bool) -> dict[str, Any]:
        return {
            "pc": {
                "espflock": importlib.metadata.version("espflock"),
                "firmware": firmware.firmware_id(),
                "python": platform.python_version(),
                "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            },
            "boards": [self._board_row(board) for board in self._boards],
            "links": [
                {
                    "from": each.sender.key,
                    "to": each.hearer.key,
                    **{name: getattr(each, name) for name in ("sent", "arrived", "loss", "round_trip_ms")},
                    "source": source_of([each.sender, each.hearer], self._where.paced),
                }
                for each in self._links
            ],
            "stored": stored,
            "source": source_of(self._boards, self._where.paced) if self._boards else None,
        }

    def _board_row(self, board: Board) -> dict[str, Any]:
        timed, comparable = self._timed.get(board), self._has_chip_time(board)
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
            "source": source_of([board], self._where.paced),
        }


def _expected_capacity(board: Board) -> int:
    tier = board.about.get("tier") if board.is_hardware else None  # a virtual board counts its chip's
    return firmware.expected_capacity(board.profile, board.link == "uart", tier)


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
