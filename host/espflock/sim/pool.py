"""The process that owns a cluster's boards and files, and ends them when the tool ends, however it does.

Its standard input is a socket to the tool. It receives a ClusterSetup, then calls of a method of
`ChipPool`, or of `Chip` for one board, and answers each with a value or an exception.
"""

import asyncio
import contextlib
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
from espflock.sim.courier import Courier
from espflock.sim.medium import Medium
from espflock.sim.mishaps import Mishaps
from espflock.sim.pacing import Pacing
from espflock.sim.setup import ClusterSetup

_SURGE_S = 0.1  # how long a starting radio loads the supply


class ChipPool:
    _mishaps: Mishaps

    def __init__(self, setup: ClusterSetup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self.chips: list[Chip] = []
        self._radio_starts: dict[Chip, float] = {}
        self._pacing: Pacing | None = None

    async def start(self) -> Path:
        """Gives the temporary folder once every board is about to run boot.py."""
        medium = Medium(self._setup.medium or self._folder)
        faults, loop = self._setup.faults, asyncio.get_running_loop()
        pacing = self._pacing = Pacing(medium, faults) if self._setup.paced else None
        courier = pacing.courier if pacing else Courier(medium, faults, loop)
        for board in self._setup.boards:
            self.chips.append(
                Chip(board, self._setup, self._folder, medium, self._radio_started, pacing, courier)
            )
        for sender, tx, receiver, rx in self._setup.wiring:
            output, source = os.pipe()
            os.set_blocking(output, False)
            os.set_blocking(source, False)
            self.chips[sender].wires_out.append((tx, source))
            self.chips[receiver].wires_in.append((rx, output))
            self.chips[receiver].wire_ends.append(source)
            if pacing and (pace := self.chips[receiver].pace):
                pacing.receivers[source] = pace
        self._mishaps = Mishaps(faults, self.chips, pacing.timeline if pacing else loop)
        for chip in self.chips:
            chip.power_on()
        for chip in self.chips:
            while not chip.has_booted:
                if not chip.has_power:
                    raise self._did_not_start(chip)
                await asyncio.sleep(0.002)
        self._mishaps.strike_due()
        return self._folder

    def _did_not_start(self, chip: Chip) -> RunError:
        index, kept = chip.board.index, self._setup.kept
        cure = f"\nIf {kept}/flash-{index} is damaged, move it away, and the board starts as new." * bool(
            kept
        )
        return RunError(f"Virtual board {index} did not start: {chip.failure}{cure}")

    def stop(self) -> None:
        for chip in self.chips:
            chip.unplug()  # or its link would soon lead to another program's terminal

    def _radio_started(self, chip: Chip) -> None:
        loop = asyncio.get_running_loop()
        now = self._radio_starts[chip] = (self._pacing.timeline if self._pacing else loop).time()
        surging = sum(now - start < _SURGE_S for start in self._radio_starts.values())
        if chip.board.quirks.weak_supply and surging > 1:
            loop.call_soon(chip.reset, "brownout")

    def wait(self, seconds: float, answer: Callable[[object], None]) -> None:
        """Lets paced time pass, once all that the host has written is on its way."""
        assert self._pacing
        for chip in self.chips:
            chip.port.look()
        asyncio.get_running_loop().call_soon(self._pacing.timeline.wait, seconds, answer)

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

    def answer_later(value: object) -> None:
        with contextlib.suppress(ConnectionError):  # the next read finds that the tool is gone
            tool.send(value)

    def answer() -> None:
        try:
            index, method, arguments = tool.recv()
            if method == "wait":
                pool.wait(arguments[0], answer_later)
            else:
                tool.send(attrgetter(method)(pool if index is None else pool.chips[index])(*arguments))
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
    with (
        contextlib.suppress(EOFError, ConnectionError),
        # select() is the one call that watches a pty on every system.
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner,
    ):
        runner.run(_serve(Connection(0)))


if __name__ == "__main__":
    main()
