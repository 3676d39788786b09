"""Starts virtual boards, and lets its caller work their power, cables, pins and sensors."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from espflock.devices.profiles import Profile
from espflock.errors import RunError, UserError, check_range
from espflock.sim import hardware
from espflock.sim.faults import Faults, Quirks
from espflock.sim.interpreter import Interpreter, find_interpreter
from espflock.sim.medium import Medium
from espflock.sim.peripherals import Output, Recording
from espflock.sim.registers import Statistics

_STOP_S = 10


@dataclass(frozen=True)
class ClusterSetup:
    """What a cluster asks its pool to build."""

    profiles: Sequence[Profile]
    files: Sequence[Mapping[str, bytes]]  # for each board, the contents of its flash by absolute path
    macs: Sequence[bytes]
    medium: Path | None  # None: one of its own
    seed: int
    interpreter: Interpreter = field(default_factory=find_interpreter)
    extra_heap: int = 0
    faults: Faults = field(default_factory=Faults)
    wiring: Sequence[tuple[int, int, int, int]] = ()  # a board and its tx pin, a board and its rx pin
    quirks: Mapping[int, Quirks] = field(default_factory=dict)  # these three are by board index
    sensors: Mapping[int, Recording] = field(default_factory=dict)
    inputs: Mapping[int, Mapping[int, int]] = field(default_factory=dict)  # levels by pin
    paced: bool = False
    kept: Path | None = None  # that of `kept.keep_boards`, in which flash and port names outlast the cluster


class VirtualCluster:
    """A context manager. `ClusterSetup` describes the `files` and the `options`; None means the default.

    Clusters that share a `medium` need different seeds, which set their MACs.
    """

    medium: Medium

    def __init__(
        self,
        profiles: Sequence[Profile],
        files: Sequence[Mapping[str, bytes]],
        *,
        macs: Sequence[bytes] | None = None,
        medium: Medium | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.profiles = list(profiles)
        self.macs = list(macs or (hardware.mac_address(index, seed) for index in range(len(profiles))))
        files = [dict(flash) for _, flash in zip(profiles, files, strict=True)]
        given = {name: value for name, value in options.items() if value is not None}
        air = medium.folder if medium else None
        setup = ClusterSetup(self.profiles, files, self.macs, air, seed, **given)
        self._setup, self.interpreter, self.faults = setup, setup.interpreter, setup.faults
        for index in (*setup.quirks, *setup.sensors, *(end for wire in setup.wiring for end in wire[::2])):
            self._check(index)
        for index, levels in setup.inputs.items():
            for pin in levels:
                self._pin(index, pin)
        self.faults.check(len(profiles))
        if len({(target, rx) for _, _, target, rx in setup.wiring}) < len(setup.wiring):
            raise UserError("Two wires end at the same rx pin. Give each wire its own.")
        self._lock = threading.Lock()
        self._unanswered = False
        self._folder: Path | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            ours, theirs = socket.socketpair()
            with theirs:
                # Its own group keeps a terminal's Ctrl-C from the boards. Not a session: Linux gives each
                # of those one share of a busy processor, and many boards would then miss their heartbeats.
                self._pool = subprocess.Popen(
                    [sys.executable, "-P", "-m", "espflock.sim.pool"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    process_group=0,
                )
            self._connection = Connection(os.dup(ours.fileno()))
            cleanup.callback(self._stop, ours)
            self._folder = folder = self._ask(self._setup)
            medium = Medium(self._setup.medium or folder)
            self.medium = cleanup.enter_context(contextlib.closing(medium))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def ports(self) -> list[str]:
        """The pty of each board that has a cable; empty while it is unplugged."""
        return list(self._call(None, "ports"))

    def statistics(self) -> list[Statistics]:
        return self._each("statistics")

    def outputs(self, index: int) -> dict[int, Output]:
        """The pins that the board's program has made outputs, by number."""
        return dict(self._call(index, "peripherals.outputs"))

    def states(self) -> list[str]:
        """For each board: "on", "off", or "asleep" in deep sleep."""
        return self._each("state")

    def boot_button(self, index: int) -> int:
        return hardware.CHIPS[self.profiles[self._check(index)].chip].boot_button

    def drive(self, index: int, pin: int, level: int | None) -> None:
        """Holds an input at 0 or 1, or with None lets go of it."""
        self._call(index, "peripherals.drive", self._pin(index, pin), level and 1)

    def play(self, index: int, recording: Recording, pin: int | None = None) -> None:
        """Repeats one of `recordings.read_motion` on an MPU-6050, or one of voltages on a pin's ADC."""
        if recording.is_motion != (pin is None):
            raise UserError("A recording of voltages needs a pin, and one of motion takes none.")
        self._call(index, "peripherals.play", recording, None if pin is None else self._pin(index, pin))

    def struck(self) -> list[tuple[str, float]]:
        """The mishaps so far, each with its time: that of `wait` if paced, or else the monotonic clock's."""
        return list(self._call(None, "struck"))

    def wait(self, seconds: float) -> tuple[float, int]:
        """Lets paced boards run that long, or until a port has output. Gives their time, and those bytes.

        From the first call on, they run only inside it.
        """
        if not self._setup.paced:
            raise UserError("These boards keep the PC's time. Start them with paced=True.")
        now, count = self._call(None, "wait", seconds)
        return now, count

    def reset(self, index: int, cause: str = "hard") -> None:
        """The causes: power, brownout, hard, panic, watchdog and soft. It also revives a killed board."""
        if cause not in hardware.RESETS:
            raise UserError(f"There is no reset cause {cause!r}. Choose from: {', '.join(hardware.RESETS)}.")
        self._call(index, "reset", cause)

    def kill(self, index: int) -> None:
        """The board stops. Its port stays, silent."""
        self._call(index, "power_off")

    def access_point(self, channel: int) -> None:
        """Starts or moves the access point that any `connect` reaches. 0 switches it off."""
        self._each("hear_access_point", channel)

    def cut_power(self, index: int, writes: int) -> None:
        """Halfway through that write or erase of its flash from now, counted from 1. It then restarts."""
        self._call(index, "cut_power", writes, False)

    def power_off(self, index: int, writes: int = 0) -> None:
        """Until `power_on`. It goes at once, or as in `cut_power`."""
        check_range("The number of writes", writes, 0, 2**30)
        if writes:
            self._call(index, "cut_power", writes, True)
        else:
            self.kill(index)

    def power_on(self, index: int) -> None:
        """Also calls off a cut that has not come yet."""
        self._call(index, "restore_power")

    def unplug(self, index: int, *, keeps_power: bool = False) -> None:
        self._call(index, "unplug", keeps_power)

    def plug(self, index: int) -> str:
        """Gives the port's new name."""
        self._call(index, "plug")
        return self.ports[index]

    def _check(self, index: int) -> int:
        if not 0 <= index < len(self.macs):
            raise UserError(f"There is no board {index}. The boards are 0 to {len(self.macs) - 1}.")
        return index

    def _pin(self, index: int, pin: int) -> int:
        profile = self.profiles[self._check(index)]
        if pin not in hardware.CHIPS[profile.chip].pins:
            raise UserError(
                f"Board {index} is an {profile.name}, which has no pin {pin}. Give a GPIO number."
            )
        return pin

    def _call(self, index: int | None, method: str, *arguments: object) -> Any:
        """Calls a method of that board's `Chip`, or with None, of the pool."""
        return self._ask((None if index is None else self._check(index), method, arguments))

    def _each(self, method: str, *arguments: object) -> list[Any]:
        return [self._call(index, method, *arguments) for index in range(len(self.macs))]

    def _ask(self, request: object) -> Any:
        with self._lock:
            try:
                self._receive()  # what a Ctrl-C left unread
                self._connection.send(request)
                self._unanswered = True
                answer = self._receive()
            except (EOFError, OSError) as error:
                raise RunError("The virtual boards have stopped.") from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _receive(self) -> Any:
        answer = self._connection.recv() if self._unanswered else None
        self._unanswered = False
        return answer

    def _stop(self, ours: socket.socket) -> None:
        with ours, self._connection, contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        try:
            self._pool.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._pool.pid, signal.SIGKILL)
            self._pool.wait()
        if self._folder:  # a pool that was killed leaves it
            shutil.rmtree(self._folder, ignore_errors=True)
