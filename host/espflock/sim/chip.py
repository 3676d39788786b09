"""One virtual board as its pool sees it: its flash, power, resets and the interpreter's process."""

import asyncio
import dataclasses
import json
import os
import random
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from espflock.errors import UserError
from espflock.files import replacing
from espflock.sim import hardware, pacing
from espflock.sim.cluster import ClusterSetup
from espflock.sim.console import BOARD_CODE, ConsoleInput, ConsoleOutput, Record
from espflock.sim.courier import Courier
from espflock.sim.faults import Quirks
from espflock.sim.interrupts import SIGNAL, Interrupts
from espflock.sim.peripherals import Peripherals
from espflock.sim.port import Port
from espflock.sim.registers import COUNTERS, LAYOUT, SIZE, Phase, Statistics, create_registers
from espflock.sim.timeline import Alarm, Timeline

_EXIT_CODES = {"soft": 70, "hard": 71, "brownout": 72, "power": 73}  # any other end is a panic
_BOOT_S = 0.05
_SLOW_BOOT_S = 2.0
_TICKS_WRAP_MS = 3000  # after a hard reset
# MicroPython writes this file when it formats a board's flash.
_STOCK_FILES = {
    "/boot.py": b"# This file is executed on every boot (including wake-boot from deepsleep)\n"
    b"#import esp\n#esp.osdebug(None)\n#import webrepl\n#webrepl.start()\n"
}


class Chip:
    def __init__(self, index: int, cluster: ClusterSetup, folder: Path, courier: Courier) -> None:
        medium, clock = courier.medium, courier.clock
        self.index, self.profile = index, cluster.profiles[index]
        self.quirks = cluster.quirks.get(index, Quirks())
        self.resets: list[str] = []
        self.stays_off = False  # after a power cut in mid-write
        self.failure = ""  # what the interpreter said, if it ended before its first boot
        self.on_power_cut: Callable[[Chip], None] = lambda chip: None
        self._cluster, self._medium, self._clock = cluster, medium, clock
        self._loop = asyncio.get_running_loop()
        self._rng = random.Random(f"{cluster.seed + cluster.faults.seed} {index}")
        self._image = (cluster.kept or folder) / f"flash-{index}"
        if not self._image.exists():
            self._create_image()

        self.registers, self._registers_fd = create_registers(folder / f"registers-{index}")
        self.peripherals = Peripherals(self.registers, hardware.CHIPS[self.profile.chip].boot_button, clock)
        self._interrupts = Interrupts(
            self.peripherals, clock, attend=self._attend, power_down=self.power_off, reset=self.reset
        )
        if index in cluster.sensors:
            self.peripherals.play(cluster.sensors[index], None)
        for pin, level in cluster.inputs.get(index, {}).items():
            self.peripherals.drive(pin, bool(level))

        self._station = medium.join(cluster.macs[index])
        self._inbox = medium.open_inbox(self._station)
        self.wires_in: list[tuple[int, int]] = []  # pin, descriptor
        self.wires_out: list[tuple[int, int]] = []
        self.targets = [-1 - self._station]  # what others send to, to reach this board; wires add theirs

        self.port = Port(self._hear, self._port_opened, self._watch_output)
        unplugs = any(each.kind == "unplug" and index in each.boards for each in cluster.faults.mishaps)
        if cluster.kept or unplugs:
            self.port.link = (cluster.kept or folder) / f"port-{index}"
        kind = self.profile.console
        self._input: ConsoleInput = ConsoleInput(kind, self.registers, self.port, self._send_sigint)
        self._output = ConsoleOutput(
            kind, self.registers, self.quirks.console_loss, self._rng.getrandbits(30)
        )
        self.on_record = self._output.on_record
        self.on_record |= {Record.REQUEST: self._interrupts.request, Record.DELIVERY: courier.post}
        self.pace = (
            pacing.Pace(clock, courier, self.registers, self.profile) if isinstance(clock, Timeline) else None
        )
        if self.pace:
            self.on_record |= {Record.PAUSE: self.pace.pause, Record.DELIVERY: self.pace.post}

        self._process: subprocess.Popen[bytes] | None = None
        self._output_fd = -1
        self._booting = Alarm(clock)
        self._powered_at = 0.0

    @property
    def has_booted(self) -> bool:
        return self.registers.boots > 0 or self.quirks.never_answers

    @property
    def has_power(self) -> bool:
        return bool(self._process or self._booting.call or self._interrupts.in_deep_sleep)

    def state(self) -> str:
        return "asleep" if self._interrupts.in_deep_sleep else "on" if self.has_power else "off"

    def power_on(self) -> None:
        self.port.plug()
        self._boot("power")

    def plug(self) -> None:
        self.port.plug()
        if not self.has_power:
            self.resets.append("power")
            self.power_on()

    def restore_power(self) -> None:
        self.cut_power(0, stays_off=False)
        if not self.has_power:
            self.reset("power")

    def cut_power(self, writes: int, stays_off: bool) -> None:
        self.registers.cut_at_write, self.stays_off = writes, stays_off

    def hear_access_point(self, channel: int) -> None:
        self.registers.access_point = channel

    def unplug(self, keeps_power: bool = False) -> None:
        self.port.unplug()
        if not keeps_power:
            self.power_off()

    def power_off(self) -> None:
        self._stop_process()
        self._medium.switch_off(self._station)
        self.registers.reset()
        self._interrupts.reset(soft=False)
        self._input.ignoring = True

    def reset(self, cause: str) -> None:
        self.resets.append(cause)
        if cause == "soft":
            self._stop_process()
            self._interrupts.reset(soft=True)
            self.registers.phase = Phase.BOOTING
            self.registers.interrupt = 0
            self._start_process(cause)
            return
        self.power_off()
        self._say(hardware.RESETS[cause].last_words.replace("\n", "\r\n").encode())
        if self.quirks.port_moves_on_reset and self.port.name:
            self.port.unplug()
            self.port.plug()
        self._input.ignoring = False  # input waits out so short a boot, so that a busy PC loses none
        self._booting.set(_BOOT_S, self._boot, cause)

    def statistics(self) -> Statistics:
        counts = {name: getattr(self.registers, name) & 0xFFFFFFFF for name in COUNTERS}
        return Statistics(resets=tuple(self.resets), tx_power_dbm=self.registers.tx_power / 4, **counts)

    def _create_image(self) -> None:
        """Only its owner may read it, since it holds the cluster's key. It gets its name once it is whole."""
        files, size = {**_STOCK_FILES, **self._cluster.files[self.index]}, self.profile.filesystem
        listing = b"".join(
            json.dumps([name, len(data)]).encode() + b"\n" + data for name, data in files.items()
        )
        with replacing(self._image, private=True) as partial:
            with partial.open("r+b") as image:
                image.truncate(size)
            command = [self._cluster.interpreter.path, BOARD_CODE / "install.py", partial]
            done = subprocess.run(command, input=listing, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if done.returncode:
                reason = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
                raise UserError(
                    f"Cannot put {sum(map(len, files.values())):,} bytes of files into the {size:,} bytes "
                    f"of flash of board {self.index} ({reason}). Give it less, or choose a larger profile."
                )

    def _attend(self, signal_number: int) -> None:
        """A paced board gets no signal, whose moment would depend on the PC."""
        if self.pace:
            self.pace.wake()
        elif self._process and signal_number:
            self._process.send_signal(signal_number)

    def _port_opened(self) -> None:
        if self.quirks.resets_on_open and self.has_power:
            self.resets.append("power")
            self.power_off()
            self._booting.set(_SLOW_BOOT_S, self._boot, "power")

    def _boot(self, cause: str) -> None:
        self.power_off()
        if cause == "power":
            self.peripherals.power_on()
        if cause != "deep sleep":
            self.registers.wake_reason = 0
        if not self.quirks.never_answers:
            self._powered_at = self._clock.time()
            self._say(hardware.boot_noise(self.profile, cause))
            self._start_process(cause)

    def _say(self, data: bytes) -> None:
        self._write(self._output.emit(data))

    def _write(self, data: bytes) -> None:
        if not self.pace:
            self.port.write(data)
        elif data:
            self.pace.to_host(data, self.port.write)

    def _hear(self, data: bytes) -> None:
        if self.pace:
            self.pace.from_host(data, self._input.take)
        else:
            self._input.take(data)

    def _start_process(self, cause: str) -> None:
        interpreter = self._cluster.interpreter
        heap = hardware.interpreter_heap(self.profile, self._cluster.extra_heap, interpreter.bits)
        settings = json.dumps(self._settings(cause))
        wires = [descriptor for _, descriptor in self.wires_in + self.wires_out]
        self._interrupts.restart()
        if self.pace:
            wires.append(self.pace.turns)
            self.pace.start()
        pages = [self._registers_fd, self._medium.stations_fd]
        self._output_fd, output = os.pipe()
        self._process = subprocess.Popen(
            [interpreter.path, "-X", f"heapsize={heap}", BOARD_CODE / "start.py"],
            env=os.environ | {"ESPFLOCK_BOARD": settings},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[*pages, self._input.bell, self._interrupts.line, self._inbox, *wires],
        )
        os.close(output)
        self._input.ignoring = False
        self._output.restart()
        self._watch_output()

    def _settings(self, cause: str) -> dict[str, object]:
        """What board/outside.py reads."""
        profile, quirks, faults = self.profile, self.quirks, self._cluster.faults
        return hardware.settings(profile, self._cluster.extra_heap) | {
            "registers": (self._registers_fd, SIZE, LAYOUT),
            "interrupt_line": self._interrupts.line,
            "interrupt_signal": int(SIGNAL),
            "bell_fd": self._input.bell,
            "exit_codes": _EXIT_CODES,
            "image": str(self._image),
            "medium": str(self._medium.folder),
            "stations_fd": self._medium.stations_fd,
            "station": self._station,
            "inbox_fd": self._inbox,
            "inbox_flags": os.O_RDWR | os.O_NONBLOCK,
            "max_data_len": quirks.max_data_len or (250 if self.index % 2 and not profile.psram else 1470),
            "wires_in": self.wires_in,
            "wires_out": self.wires_out,
            "reset_cause": hardware.RESETS[cause].number,
            "ticks_ms": round(1000 * (self._clock.time() - self._powered_at)) - _TICKS_WRAP_MS,
            "seed": self._rng.getrandbits(29),
            "faults": {
                "loss": faults.loss,
                "corrupt": faults.corrupt,
                "disturbs_timing": faults.disturbs_timing,
                "has_mishaps": bool(faults.mishaps),
            },
            "quirks": dataclasses.asdict(quirks),
            "turns_fd": self.pace and self.pace.turns,
            "costs": self.pace and pacing.charges(profile),
            "meters": pacing.meters(profile) if self.pace else {},
        }

    def _watch_output(self) -> None:
        """While the host is slow to read, the board blocks in its writes."""
        if self._process and self.port.blocked:
            self._loop.remove_reader(self._output_fd)
        elif self._process:
            self._loop.add_reader(self._output_fd, self._read_output)

    def _read_output(self) -> None:
        assert self._process
        data = os.read(self._output_fd, 65536)
        if data:
            if not self.has_booted:
                self.failure += data.decode(errors="replace")
            self._write(self._output.decode(data))
            if self.port.blocked:
                self._watch_output()
            return
        code = self._process.wait()
        if code == _EXIT_CODES["power"]:
            self.on_power_cut(self)
        if code == _EXIT_CODES["power"] and self.stays_off:
            self.power_off()
        elif self.has_booted:
            self.reset(next((cause for cause in _EXIT_CODES if _EXIT_CODES[cause] == code), "panic"))
        else:
            self.failure += f"(exit code {code})"
            self.power_off()

    def _send_sigint(self) -> None:
        if self._process and (not self.pace or self.pace.has_turn):
            self._process.send_signal(signal.SIGINT)

    def _stop_process(self) -> None:
        self._booting.cancel()
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            self._loop.remove_reader(self._output_fd)
            os.close(self._output_fd)
            if self.pace:
                self.pace.stop()
