"""One board on USB, followed through its resets, its bootloader and its changes of port."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from espflock.devices.flashing.bootloader import Bootloader, BootloaderError
from espflock.devices.flashing.filesystem import Filesystem, parse
from espflock.devices.flashing.interpreter import IS_REVISION_3, SURVEY, Interpreter
from espflock.devices.flashing.repl import Repl
from espflock.devices.ports import Port, find_again
from espflock.errors import RunError, UserError
from espflock.progress import Observer, Report, unreported

GREETING_S = 4.0  # for a chip that says it has no program, or that may be held in reset
BOOT_S = 20.0  # for any other: a boot can take 15 s, and some boards begin one when their port opens
RESET_BUTTON_S = 30.0
_USB_S = 3.0  # for a device to go and another to come
_LOOK_S = 0.2
_TRIES = 3
_Connection = TypeVar("_Connection")


class Target:
    """At any time it is at the REPL, in the bootloader, or left to run."""

    def __init__(self, port: Port, transport: str = "mpremote", report: Report = unreported) -> None:
        self.port, self.report = port, report
        self.mac: str | None = None
        self.chip: str | None = None
        self.interpreter: Interpreter | None = None
        self.has_no_program = False  # its ROM said so at the last greeting
        self._transport = transport
        self._repl: Repl | None = None
        self._bootloader: Bootloader | None = None

    def greet(self, step: str = "Looking for MicroPython") -> bool:
        """Whether MicroPython answers, with a filesystem. The board then stays at its REPL."""
        self.report(step)
        self._drop_repl()
        self._repl = repl = self._open(lambda: Repl(self.port, self._transport, BOOT_S))
        if self.mac is None:  # later, it is we who have stopped it
            try:
                repl.refuse_busy()
            except UserError:
                self._drop_repl()  # or `release` would restart it
                raise
        answer = None
        for _ in range(_TRIES):
            if not repl.enter(GREETING_S, self.report, step):
                self.has_no_program = repl.has_no_program
                self._drop_repl()
                return False
            with contextlib.suppress(RunError):
                answer = parse(repl.run(SURVEY))
                break
        if isinstance(answer, str):
            raise UserError(f"This board runs MicroPython for {answer}, and is no ESP32. Leave its port out.")
        if answer is None:
            return False
        interpreter = Interpreter(*answer)
        if interpreter.chip == "ESP32" and interpreter.has_psram:
            interpreter = dataclasses.replace(
                interpreter, has_faulty_psram=not parse(repl.run(IS_REVISION_3))
            )
        self._recognise(interpreter.mac, interpreter.chip)
        self.interpreter, self._bootloader = interpreter, None
        return True

    def filesystem(self) -> Filesystem:
        def reconnect() -> Repl:
            self.await_micropython()
            assert self._repl
            return self._repl

        assert self._repl
        return Filesystem(self._repl, reconnect)

    def waiting(self, what: str) -> Iterator[str]:
        """Yields what to report, whenever the board has a port. Asks for RESET when it takes too long."""
        started = time.monotonic()
        while (waited := time.monotonic() - started) < BOOT_S + RESET_BUTTON_S:
            step = f"Waiting for {what}" if waited < BOOT_S else "Press RESET on this board"
            self.report(step)
            if port := find_again(self.port):
                self.port = port
                yield step
            time.sleep(_LOOK_S)

    def await_micropython(self) -> Interpreter:
        self._drop_repl()
        for step in self.waiting("MicroPython"):
            with contextlib.suppress(UserError):  # a port that is going or coming does not open
                if self.greet(step):
                    assert self.interpreter
                    return self.interpreter
        raise RunError(
            "MicroPython does not answer. Press the board's RESET button or plug it in again, "
            "then run this again."
        )

    def bootloader(self) -> Bootloader:
        """Identifies the chip anew each time, since boards can be swapped while a question waits."""
        if self._repl and self.port.changes_in_bootloader:
            self._repl.run_last("import machine; machine.bootloader()")
            self._follow_port()
        self._drop_repl()
        self._bootloader = self._open(
            lambda: Bootloader(self.port.name, self.report, self.port.is_serial_jtag)
        )
        self._recognise(self._bootloader.chip.mac, self._bootloader.chip.name)
        return self._bootloader

    def overwrite(self, offset: int, data: bytes, what: str) -> None:
        bootloader, interpreter = self._bootloader, self.interpreter
        self._bootloader = self.interpreter = None
        assert bootloader
        try:
            bootloader.erase_and_write(offset, data, what)
        except UserError:
            self._bootloader, self.interpreter = bootloader, interpreter
            raise

    def release(self) -> None:
        """Lets the board run whatever it holds."""
        if self._repl:
            self._repl.restart()
        elif self._bootloader:
            with contextlib.suppress(BootloaderError):
                self._bootloader.leave()
        self._repl = self._bootloader = None

    def _open(self, connect: Callable[[], _Connection]) -> _Connection:
        """Native USB comes and goes: a blank chip keeps restarting, and a reset changes the device."""
        for _ in range(_TRIES - 1 if self.port.is_native else 0):
            with contextlib.suppress(UserError, BootloaderError):
                return connect()
            self._follow_port()
        return connect()

    def _follow_port(self) -> None:
        deadline = time.monotonic() + _USB_S
        while time.monotonic() < deadline:
            self.report("Waiting for its port")
            time.sleep(_LOOK_S)
            port = find_again(self.port)
            if port and port != self.port:
                time.sleep(_LOOK_S)  # its permissions come a moment later
                self.port = port
                return

    def _drop_repl(self) -> None:
        if self._repl:
            self._repl.close()
            self._repl = None

    def _recognise(self, mac: str, chip: str) -> None:
        if self.mac not in (None, mac):
            raise RunError(f"Another board, {mac}, is on this port now. Run this again.")
        self.mac, self.chip = mac, chip


class _InterruptedError(BaseException):
    pass


class BoardWork:
    """Flashing, deploying or pulling, on the board that was on `port`. With a `status`, it has ended."""

    status: str | None = None
    error: str | None = None
    began = False  # to change the board, so that a refusal now counts as a failure

    def __init__(self, port: str, observer: Observer) -> None:
        self.port, self.observer = port, observer
        self.interrupted = threading.Event()

    def report(self, step: str, share: float | None = None) -> None:
        if self.interrupted.is_set():
            raise _InterruptedError
        self.observer.step(self.port, step, share)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An error ends the work on this board alone."""
        try:
            yield
        except (UserError, RunError, OSError) as error:
            self.error = str(error)
            self.end("refused" if isinstance(error, UserError) and not self.began else "failed")

    def end(self, status: str) -> None:
        if not self.status:
            self.status = status
            self.report(status.capitalize(), float(not self.error and status != "skipped"))
