"""A reader's terminal in the top folder of a clone, with virtual boards on USB.

`espflock` runs in this process, where it sees only the desk's ports. Bash expands its arguments, and runs
every other command.
"""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

from espflock import api
from espflock.cli import main
from espflock.devices.known import update_known
from espflock.devices.network import cluster_key
from espflock.devices.ports import port_named
from tests.desk import make_image, usb_entry
from tests.guides.pages import ROOT

_NATIVE_USB = (0x303A, 0x1001)


class Agreeing(io.StringIO):
    """The keyboard of a reader who says yes to every question."""

    def isatty(self):
        return True

    def readline(self, *_):
        return "y\n"


class Terminal:
    def __init__(self, desk, capfd, cleanup, shrink):
        self._desk, self._capfd, self._cleanup, self._shrink = desk, capfd, cleanup, shrink
        self._variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self._ports = []  # what /dev/ttyUSB0 and so on stand for
        self._sim = self.console = None
        self._printed = ""
        for name in ("host", "examples", "LICENSE"):
            Path(name).symlink_to(ROOT / name)

    def plug_in(self, boards):
        """`2xesp32` have only MicroPython, and `2xesp32, flashed` have espflock too.

        `a blank esp32-p4, whose image is p4.bin` has only the mock bootloader.
        """
        if blank := re.fullmatch(r"a blank (\S+), whose image is (\S+)", boards):
            chip = blank[1].replace("-", "")
            Path(blank[2]).write_bytes(make_image(chip, blank[1]))
            self._ports.append(self._desk.whole_board(chip).port)
            return
        kinds, flashed, _ = boards.partition(", flashed")
        if flashed:  # as `flash` leaves them, which would take a second of processor time for each
            ports = self._cleanup.enter_context(api.virtual_boards(kinds, cluster_key())).ports
        else:
            ports = self._desk.virtual(kinds).ports
        self._desk.other_usb += [usb_entry(port, _NATIVE_USB, f"serial of {port}") for port in ports]
        self._ports += ports
        if flashed:
            update_known(add=map(port_named, ports))

    def run(self, line):
        line = re.sub(r"/dev/ttyUSB(\d)", lambda found: self._ports[int(found[1])], line)
        # Otherwise they would open a developer's own devices.
        assert not re.search("/dev/tty|mpremote (?!connect)", line), line
        program = line.split()[0]
        if program in ("espflock", "./run.sh"):
            self._espflock(self._bash(f"printf '%s\\0' {line}").split("\0")[1:-1])
        elif program == "./test.sh":  # which is running now
            assert os.access(ROOT / program, os.X_OK)
        elif program == "export" or "=" in program:
            variables = self._bash(f"set -a\n{line}\nenv -0").split("\0")[:-1]
            self._variables = dict(each.split("=", 1) for each in variables)
        elif program == "mpremote" and line.endswith(" repl"):
            self._open_console(line.split())
        else:
            self._printed += self._bash(line)

    def type_into_sim(self, text):
        print(text, file=self._sim.stdin, flush=True)

    def printed(self):
        """Since the last `clear`, with the ports under the page's names."""
        self._printed += "".join(self._capfd.readouterr()[::-1])  # progress comes before the result
        while self.console and select.select([self.console], [], [], 0)[0]:
            self._printed += os.read(self.console, 4096).decode(errors="replace")
        names = {port.removeprefix("/dev/"): f"ttyUSB{number}" for number, port in enumerate(self._ports)}
        return re.sub(r"pts/\d+", lambda found: names.get(found[0], found[0]), self._printed)

    def clear(self):
        self.printed()
        self._printed = ""

    def _bash(self, script):
        command = ["bash", "-euc", script]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _espflock(self, arguments):
        if arguments[0] == "sim":
            command = [sys.executable, "-m", "espflock", *arguments]
            self._sim = self._keep_running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            assert self._sim.stdout.readline(), self.printed()  # a port, once the boards run
            return
        arguments = self._shrink(arguments)
        assert main(arguments) == 0, f"espflock {' '.join(arguments)}\n{self.printed()}"

    def _open_console(self, command):
        self.console, screen = pty.openpty()
        for descriptor in (self.console, screen):
            self._cleanup.callback(os.close, descriptor)
        self._keep_running(command, signal.SIGTERM, stdin=screen, stdout=screen)
        assert b"Connected" in os.read(self.console, 4096)

    def _keep_running(self, command, ending=signal.SIGINT, **options):
        process = self._cleanup.enter_context(subprocess.Popen(command, env=self._variables, **options))
        self._cleanup.callback(process.send_signal, ending)
        return process
