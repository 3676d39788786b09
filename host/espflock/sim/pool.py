"""The process that owns a cluster's boards and files, and ends them when the tool ends, however it does.

Its standard input is a socket to the tool. It receives a ClusterSetup, then calls of a method of
`ChipPool`, or of `Chip` for one board, and answers each with a value or an exception.
"""

import asyncio
import contextlib
import functools
import gc
import os
import selectors
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from typing import Any

from espflock.errors import RunError, UserError
from espflock.sim.chip import Chip
from espflock.sim.cluster import ClusterSetup
from espflock.sim.console import Record
from espflock.sim.courier import Courier
from espflock.sim.medium import Medium
from espflock.sim.mishaps import Mishaps
from espflock.sim.timeline import Clock, Timeline

_SURGE_S = 0.1  # how long a starting radio loads the supply


class ChipPool:
    _mishaps: Mishaps

    def __init__(self, setup: ClusterSetup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self.chips: list[Chip] = []
        self._radio_starts: dict[Chip, float] = {}
        self._loop = asyncio.get_running_loop()
        self._clock: Clock = Timeline() if setup.paced else self._loop

    async def start(self) -> Path:
        """Gives the temporary folder once every board is about to run boot.py."""
        setup = self._setup
        courier = Courier(Medium(setup.medium or self._folder), setup.faults, self._clock)
        for index in range(len(setup.profiles)):
            self.chips.append(Chip(index, setup, self._folder, courier))
        for sender, tx, receiver, rx in setup.wiring:
            output, source = os.pipe()
            os.set_blocking(output, False)
            os.set_blocking(source, False)
            self.chips[sender].wires_out.append((tx, source))
            self.chips[receiver].wires_in.append((rx, output))
            self.chips[receiver].targets.append(source)
        self._mishaps = Mishaps(setup.faults, self.chips, self._clock)
        for chip in self.chips:
            chip.on_record[Record.RADIO_STARTS] = functools.partial(self._radio_started, chip)
            if chip.pace:
                courier.on_arrival |= dict.fromkeys(chip.targets, chip.pace.wake)
            chip.power_on()
        for chip in self.chips:
            while not chip.has_booted:
                if not chip.has_power:
                    raise self._did_not_start(chip)
                await asyncio.sleep(0.002)
        self._mishaps.strike_due()
        return self._folder

    def _did_not_start(self, chip: Chip) -> RunError:
        said = f"Virtual board {chip.index} did not start: {chip.failure}"
        if kept := self._setup.kept:
            said += f"\nIf {kept}/flash-{chip.index} is damaged, move it away, and the board starts as new."
        return RunError(said)

    def stop(self) -> None:
        for chip in self.chips:
            chip.unplug()  # or its link would soon lead to another program's terminal

    def _radio_started(self, chip: Chip, _: bytes) -> None:
        now = self._radio_starts[chip] = self._clock.time()
        surging = sum(now - start < _SURGE_S for start in self._radio_starts.values())
        if chip.quirks.weak_supply and surging > 1:
            self._loop.call_soon(chip.reset, "brownout")

    def wait(self, seconds: float, answer: Callable[[object], None]) -> None:
        """Lets paced time pass, once all that the host has written is on its way."""
        assert isinstance(self._clock, Timeline)
        for chip in self.chips:
            chip.port.look()
        self._loop.call_soon(self._clock.wait, seconds, answer)

    def ports(self) -> list[str]:
        ports = [chip.port for chip in self.chips[: self._setup.faults.usb]]
        return [str(port.link or port.name) if port.name else "" for port in ports]

    def struck(self) -> list[tuple[str, float]]:
        return self._mishaps.struck


async def _serve(tool: Connection) -> None:
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    parent = os.getppid()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        loop.add_signal_handler(number, ended.set)

    def fail(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        loop.default_exception_handler(context)
        ended.set()

    def send(value: object) -> None:
        with contextlib.suppress(ConnectionError):  # the next read finds that the tool is gone
            tool.send(value)

    def answer() -> None:
        try:
            index, method, arguments = tool.recv()
            if method == "wait":
                pool.wait(arguments[0], send)
            else:
                send(attrgetter(method)(pool if index is None else pool.chips[index])(*arguments))
        except (EOFError, ConnectionError):
            ended.set()

    loop.set_exception_handler(fail)
    with tempfile.TemporaryDirectory(prefix="espflock-sim-") as folder:
        pool = ChipPool(tool.recv(), Path(folder))
        try:
            tool.send(await pool.start())
            loop.add_reader(tool.fileno(), answer)
            # A fork of the tool can hold the socket open after the tool is killed.
            while not ended.is_set() and os.getppid() == parent:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), 0.5)
        except (UserError, RunError) as error:
            tool.send(error)
        finally:
            pool.stop()


def main() -> None:
    gc.freeze()  # or collecting the modules at exit would take a tenth of a short run's processor time
    with (
        contextlib.suppress(EOFError, ConnectionError),
        # select() is the one call that watches a pty on every system.
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner,
    ):
        runner.run(_serve(Connection(0)))


if __name__ == "__main__":
    main()
