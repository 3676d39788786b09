"""Setting real boards up, and putting back what they held."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.locating import locate
from espflock.devices import names, network, profiles
from espflock.devices.flashing import images
from espflock.devices.flashing.jobs import Job, Restore, SetUp, Wishes
from espflock.devices.flashing.repl import TRANSPORTS
from espflock.devices.flashing.target import BOOT_S, Target
from espflock.devices.known import check_board, known_ports, remember_port, update_known
from espflock.devices.ports import Port, candidate_ports, find_again, port_named
from espflock.errors import RunError, UserError
from espflock.progress import Observer

_CTRL_C_S = 0.2  # Windows cannot interrupt a wait that has no timeout
_Result = TypeVar("_Result")


def _survey(job: Job, asked_for: Sequence[str]) -> str | None:
    own = [port for port in asked_for if port_named(port) == job.target.port]
    question = job.survey()
    for port in own:
        check_board(port, job.target.mac or "")
    job.report("Waiting for the others", 0)
    return question


def _carry_out(job: Job) -> Board | None:
    """Gives the board as it answers, if it was set up."""
    job.run()
    job.target.release()
    board = _await_heartbeat(job.target) if isinstance(job, SetUp) else None
    if board and board.problem:
        job.error = f"It cannot serve: {board.problem}."
    job.end("failed" if job.error else "ready" if board else "restored")
    return board


def _summary(job: Job, board: Board | None) -> dict[str, Any]:
    target = job.target
    return {
        "port": target.port.name,
        "status": job.status,
        "mac": target.mac,
        "name": names.given_name(target.mac or ""),
        "cluster": job.wishes.network.cluster if job.status == "ready" else None,
        "chip": target.chip,
        "profile": board and board.profile.name,
        "capacity": board and board.capacity,
        "micropython": target.interpreter and target.interpreter.release,
        "erased": job.erased,
        "copies": [str(path) for path in job.copies],
        "error": job.error,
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


def _together(jobs: Sequence[Job], work: Callable[[Job], _Result | None]) -> dict[Job, _Result]:
    """For the jobs that have not ended. Gives the results that there are."""

    def attempt(job: Job) -> _Result | None:
        with job.attempt():
            return work(job)
        return None

    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = {job: pool.submit(attempt, job) for job in jobs if not job.status}
        try:
            while wait(futures.values(), _CTRL_C_S).not_done:
                pass
        except BaseException:
            for job in jobs:
                job.interrupted.set()
            raise
    return {job: result for job, future in futures.items() if (result := future.result())}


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


def _ask_all(questions: dict[Job, str], ask: Callable[[str], bool] | None) -> None:
    for job in questions:
        about = filter(None, (names.given_name(job.target.mac or ""), job.target.chip))
        questions[job] = f"{job.port} ({', '.join(about)}): {questions[job]}"
    if questions and not ask:
        lines = [*questions.values(), "There is no terminal to ask on, so nothing was changed. Give --yes."]
        raise UserError("\n".join(lines))
    for job in [job for job, question in questions.items() if ask and not ask(question)]:
        job.end("skipped")


def _refuse_second_ports(jobs: Sequence[Job]) -> None:
    """Many boards have two USB sockets, and both may be plugged in."""
    by_mac: dict[str | None, Job] = {}
    for job in jobs:
        if not job.status and (first := by_mac.setdefault(job.target.mac, job)) is not job:
            raise UserError(f"{first.port} and {job.port} are the same board. Unplug one of them.")


def _remember(jobs: Sequence[Job]) -> None:
    """A board that runs its owner's program again must be left alone by other commands."""
    ours = (job for job in jobs if job.status == "ready" or (job.status == "failed" and job.began))
    update_known(
        add=filter(None, (find_again(job.target.port) for job in ours)),
        remove=(job.target.port for job in jobs if job.status == "restored"),
    )
    for job in jobs:
        if job.target.mac and (port := find_again(job.target.port)):
            remember_port(job.target.mac, port)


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
    observer: Observer | None = None,
) -> dict[str, Any]:
    """One board's failure raises nothing: see each board's `status` and `error`.

    `yes` agrees to erase and to replace, but only `ports` or `ask` can say that a device is a board.
    Boards join the `cluster` of that name. Without it, each stays in its own.
    """
    observer = observer or Observer()
    if transport not in TRANSPORTS:
        raise UserError(f"--transport is {' or '.join(TRANSPORTS)}.")
    if restore and (image_files or profile or erase or cluster or channel or link or baud):
        raise UserError("--restore installs nothing. Leave out the options that say what to install.")
    given = [images.read_image(Path(file)) for file in image_files]
    if len({image.chip for image in given}) < len(given):
        raise UserError("Two images are for the same chip. Flash those boards in two runs, with --port.")
    cluster = None if cluster is None else network.cluster_named(cluster)
    chosen = network.choose_network(channel, link, baud, cluster or network.DEFAULT_CLUSTER)
    wanted = profiles.profile(profile) if profile else None
    objection = network.objection_to_wires(link, chosen.cluster)
    wishes = Wishes(chosen, given, wanted, erase, backup, objection, transport)
    ports = locate(ports)
    kind: type[Job] = Restore if restore else SetUp
    jobs = [kind(port, wishes, observer) for port in _choose_ports(ports, ask)]
    try:
        questions = _together(jobs, lambda job: _survey(job, ports))
        _refuse_second_ports(jobs)
        _ask_all(questions, (lambda question: True) if yes else ask)
        clusters: dict[str, list[Job]] = {}
        for job in jobs:
            if job.status != "skipped":
                clusters.setdefault(cluster or network.cluster_of(job.target.mac), []).append(job)
        behind: set[str] = set()
        for name, members in clusters.items():
            chosen = network.choose_network(channel, link, baud, name)
            behind.update(network.left_behind(chosen))
            chips = [job.target.chip for job in members]
            if not (restore or network.objection_to_wires(link, name) or all(map(profiles.has_radio, chips))):
                chosen = chosen.on_wires()
            for job in members:
                job.wishes = dataclasses.replace(wishes, network=chosen)
        boards = _together(jobs, _carry_out)
    finally:
        for job in jobs:
            job.interrupted.clear()
            job.target.release()
    _remember(jobs)
    ready = {job.target.mac for job in jobs if job.status == "ready"}
    if ready and (behind := behind - ready):
        listed = ", ".join(sorted(map(names.shown, behind)))
        observer.note(f"These boards keep the old link until you flash them too: {listed}")
    summaries = [_summary(job, boards.get(job)) for job in jobs]
    return {"boards": summaries, "link": chosen.link, "channel": chosen.channel, "baud": chosen.baud}
