"""Setting real boards up, and putting back what they held."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.locating import locate
from espflock.devices import names, profiles
from espflock.devices.flashing import images, network
from espflock.devices.flashing.jobs import Job, Restore, SetUp, Wishes
from espflock.devices.flashing.repl import TRANSPORTS
from espflock.devices.flashing.reporting import FlashObserver
from espflock.devices.flashing.target import BOOT_S, Target
from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import Port, candidate_ports, find_again, port_named
from espflock.devices.settings import DEFAULT_CLUSTER
from espflock.devices.whereabouts import check_board, remember_port
from espflock.errors import RunError, UserError
from espflock.progress import Observer

_CTRL_C_S = 0.2  # Windows cannot interrupt a wait that has no timeout


class _InterruptedError(BaseException):
    pass


class _Flashing:
    """One board's job and how it has gone."""

    def __init__(self, port: Port, kind: type[Job], wishes: Wishes, transport: str, observer: FlashObserver):
        self.name, self._observer = port.name, observer
        self.target = Target(port, transport, self._report)
        self.job = kind(self.target, wishes)
        self.interrupted = threading.Event()
        self.question: str | None = None
        self.status: str | None = None
        self.error: str | None = None
        self.board: Board | None = None

    @property
    def description(self) -> str:
        return ", ".join(filter(None, (names.given_name(self.target.mac or ""), self.target.chip)))

    def _report(self, step: str, share: float | None = None) -> None:
        if self.interrupted.is_set():
            raise _InterruptedError
        self._observer.step(self.name, step, share)

    def attempt(self, work: Callable[["_Flashing"], None]) -> None:
        try:
            work(self)
        except (UserError, RunError, OSError) as error:
            self.error = str(error)
            self.end("refused" if isinstance(error, UserError) and not self.job.began else "failed")

    def survey(self, asked_for: Sequence[str]) -> None:
        own = [port for port in asked_for if port_named(port) == self.target.port]
        self.question = self.job.survey()
        for port in own:
            check_board(port, self.target.mac or "")
        self._report("Waiting for the others", 0)

    def work(self) -> None:
        self.job.run()
        self.target.release()
        if isinstance(self.job, SetUp):
            self.board = _await_heartbeat(self.target)
            if self.board.problem:
                raise RunError(f"It cannot serve: {self.board.problem}.")
        self.end("ready" if self.board else "restored")

    def end(self, status: str) -> None:
        self.target.release()
        self.status = status
        self._report(status.capitalize(), float(status in ("ready", "restored")))

    def summary(self) -> dict[str, Any]:
        target, backups = self.target, self.job.backups
        return {
            "port": target.port.name,
            "status": self.status,
            "mac": target.mac,
            "name": names.given_name(target.mac or ""),
            "cluster": self.job.wishes.network.cluster if self.status == "ready" else None,
            "chip": target.chip,
            "profile": self.board and self.board.profile.name,
            "capacity": self.board and self.board.capacity,
            "micropython": target.interpreter and target.interpreter.release,
            "erased": self.job.erased,
            "copies": [str(path) for path in backups.saved] if backups else [],
            "error": self.error,
        }


def _await_heartbeat(target: Target) -> Board:
    said = ""
    for step in target.waiting("its heartbeat"):
        # A port that is going or coming does not open, or is lost at once.
        with (
            contextlib.suppress(UserError),
            Cluster([target.port.name], Observer(), reserves=False) as cluster,
        ):
            [gateway] = cluster.gateways.values()
            booted_by = time.monotonic() + BOOT_S  # with the port kept open, as opening it may begin a boot
            while time.monotonic() < booted_by and not gateway.lost:
                target.report(step)
                with contextlib.suppress(UserError):
                    for board in discovery.discover(cluster, expected=1):
                        if board.on_usb and board.key == target.mac:
                            return board
            said = gateway.last_words()
            if said and not gateway.lost:
                break
    if not said:
        raise RunError("The firmware is installed, but the board stays silent. Press its RESET button.")
    raise RunError(
        "The firmware is installed, but sends no heartbeat. Check that your boot.py ends without an error "
        f"and that the power supply holds up, or give --erase.{said}"
    )


def _together(boards: Sequence[_Flashing], work: Callable[[_Flashing], None]) -> None:
    boards = [board for board in boards if board.status is None]
    with ThreadPoolExecutor(len(boards) or 1) as pool:
        futures = [pool.submit(board.attempt, work) for board in boards]
        try:
            while wait(futures, _CTRL_C_S).not_done:
                pass
        except BaseException:
            for board in boards:
                board.interrupted.set()
            raise
    for future in futures:
        future.result()


def _choose_ports(named: Sequence[str], ask: Callable[[str], bool] | None) -> list[Port]:
    if named:
        return list(dict.fromkeys(map(port_named, named)))
    chosen = [port_named(name) for name in known_ports()]
    deployed = [port_named(name) for name in known_ports(deployed=True)]
    new = [port for port in map(port_named, candidate_ports()) if port not in chosen + deployed]
    if deployed and not chosen and not new:
        raise UserError(
            "Every board on USB runs a deployed model. `espflock deploy` updates its firmware, and "
            f"`espflock flash --port {deployed[0].name}` makes it serve again."
        )
    if not chosen and not new:
        raise UserError(
            "No ESP32 board is on USB. Use a cable that carries data, and on Windows install the CP210x or "
            "CH340 driver. If a board still does not show, hold BOOT while you plug it in, or give --port."
        )
    if new and not ask:
        options = " ".join(f"--port {port.name}" for port in chosen + new)
        devices = ", ".join(f"{port.name} ({port.description})" for port in new)
        raise UserError(
            f"{devices} may be any device, and there is no terminal to ask on. Name the boards: {options}"
        )
    chosen += [port for port in new if ask and ask(f"Is {port.name} ({port.description}) a board to use?")]
    if not chosen:
        raise UserError("No board was chosen. Answer y for each of your boards, or give --port.")
    return chosen


def _ask_all(boards: Sequence[_Flashing], ask: Callable[[str], bool] | None) -> None:
    questions = {
        board: f"{board.name} ({board.description}): {board.question}" for board in boards if board.question
    }
    if questions and not ask:
        lines = [*questions.values(), "There is no terminal to ask on, so nothing was changed. Give --yes."]
        raise UserError("\n".join(lines))
    for board in [board for board, question in questions.items() if ask and not ask(question)]:
        board.end("skipped")


def _refuse_second_ports(boards: Sequence[_Flashing]) -> None:
    """Many boards have two USB sockets, and both may be plugged in."""
    first: dict[str | None, _Flashing] = {}
    for board in boards:
        if board.status is None and first.setdefault(board.target.mac, board) is not board:
            raise UserError(
                f"{first[board.target.mac].name} and {board.name} are the same board. Unplug one of them."
            )


def _remember(boards: Sequence[_Flashing]) -> None:
    """A board that runs its owner's program again must be left alone by other commands."""
    ours = (
        board for board in boards if board.status == "ready" or (board.status == "failed" and board.job.began)
    )
    update_known(
        add=filter(None, (find_again(board.target.port) for board in ours)),
        remove=(board.target.port for board in boards if board.status == "restored"),
    )
    for target in (board.target for board in boards):
        if target.mac and (port := find_again(target.port)):
            remember_port(target.mac, port)


def flash(
    ports: Sequence[str] = (),
    *,
    restore: bool = False,
    image_files: Sequence[str | os.PathLike[str]] = (),
    profile: str | None = None,
    transport: str = "mpremote",
    cluster: str | None = None,
    channel: int | None = None,
    link: str | None = None,
    baud: int | None = None,
    erase: bool = False,
    backup: bool = True,
    yes: bool = False,
    ask: Callable[[str], bool] | None = None,
    observer: FlashObserver | None = None,
) -> dict[str, Any]:
    """One board's failure raises nothing: see each board's `status` and `error`.

    `yes` agrees to erase and to replace, but only `ports` or `ask` can say that a device is a board.
    Boards join the `cluster` of that name. Without it, each stays in its own.
    """
    observer = observer or FlashObserver()
    if transport not in TRANSPORTS:
        raise UserError(f"--transport is {' or '.join(TRANSPORTS)}.")
    if restore and (image_files or profile or erase or cluster or channel or link or baud):
        raise UserError("--restore installs nothing. Leave out the options that say what to install.")
    given = [images.read_image(Path(file)) for file in image_files]
    if len({image.chip for image in given}) < len(given):
        raise UserError("Two images are for the same chip. Flash those boards in two runs, with --port.")
    cluster = None if cluster is None else network.cluster_named(cluster)
    chosen = network.choose_network(channel, link, baud, cluster or DEFAULT_CLUSTER)
    wanted = profiles.profile(profile) if profile else None
    wishes = Wishes(chosen, given, wanted, erase, backup, network.objection_to_wires(link, chosen.cluster))
    kind = Restore if restore else SetUp
    ports = locate(ports)
    boards = [_Flashing(port, kind, wishes, transport, observer) for port in _choose_ports(ports, ask)]
    try:
        _together(boards, lambda board: board.survey(ports))
        _refuse_second_ports(boards)
        _ask_all(boards, (lambda question: True) if yes else ask)
        clusters: dict[str, list[_Flashing]] = {}
        for board in boards:
            if board.status != "skipped":
                clusters.setdefault(cluster or network.cluster_of(board.target.mac), []).append(board)
        behind: set[str] = set()
        for name, members in clusters.items():
            chosen = network.choose_network(channel, link, baud, name)
            behind.update(network.left_behind(chosen))
            chips = [board.target.chip for board in members]
            if not (restore or network.objection_to_wires(link, name) or all(map(profiles.has_radio, chips))):
                chosen = chosen.on_wires()
            for board in members:
                board.job.wishes = dataclasses.replace(wishes, network=chosen)
        _together(boards, _Flashing.work)
    finally:
        for board in boards:
            board.interrupted.clear()
            board.target.release()
    _remember(boards)
    ready = {board.target.mac for board in boards if board.status == "ready"}
    if ready and (behind := behind - ready):
        listed = ", ".join(sorted(map(names.shown, behind)))
        observer.note(f"These boards keep the old link until you flash them too: {listed}")
    return {
        "boards": [board.summary() for board in boards],
        "link": chosen.link,
        "channel": chosen.channel,
        "baud": chosen.baud,
    }
