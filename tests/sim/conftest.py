import ast
import contextlib
import textwrap
import time

import pytest
import serial
from mpremote.transport_serial import SerialTransport

from espflock.devices.profiles import parse_boards
from espflock.sim.cluster import VirtualCluster
from espflock.sim.interpreter import probe

RADIO_ON = """
import espnow, network
sta = network.WLAN(network.STA_IF)
sta.active(True)
e = espnow.ESPNow()
e.active(True)
"""


class Repl:
    """A board's raw REPL."""

    def __init__(self, port):
        self.transport = SerialTransport(port, timeout=10)
        self.serial = self.transport.serial
        self.transport.enter_raw_repl(soft_reset=False)

    def run(self, code):
        return self.transport.exec(textwrap.dedent(code)).decode().replace("\r\n", "\n")

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))"))

    def error(self, code):
        """The last line of the traceback."""
        _, traceback = self.transport.exec_raw(textwrap.dedent(code))
        return traceback.decode().strip().rpartition("\n")[2]

    def radio_on(self, *peers):
        self.run(RADIO_ON + "".join(f"e.add_peer({peer!r})\n" for peer in peers))


class Bench:
    """Starts boards and connects to them, and closes everything after the test."""

    def __init__(self, interpreter, cleanup):
        self.interpreter, self._cleanup = interpreter, cleanup

    def start(self, spec="esp32-s3", main=None, files=None, **options):
        profiles = parse_boards(spec)
        files = (files or {}) | ({"/main.py": textwrap.dedent(main).encode()} if main else {})
        cluster = VirtualCluster(profiles, [files] * len(profiles), interpreter=self.interpreter, **options)
        return self._cleanup.enter_context(cluster)

    def connect(self, port):
        repl = Repl(port)
        self._cleanup.callback(repl.serial.close)
        return repl

    def repls(self, spec="esp32-s3", **options):
        """The cluster, then a REPL for each board."""
        cluster = self.start(spec, **options)
        return cluster, *map(self.connect, cluster.ports)

    def open(self, port, timeout=10):
        return self._cleanup.enter_context(serial.Serial(port, 115200, timeout=timeout))

    def console(self, spec, main, **options):
        """The cluster and its first port, opened just as `main` starts."""
        cluster = self.start(spec, main="print('<main>')\n" + textwrap.dedent(main), **options)
        port = self.open(cluster.ports[0])
        cluster.reset(0)
        assert port.read_until(b"entry 0x403c88b8\r\n<main>\r\n").endswith(b"<main>\r\n")
        return cluster, port

    @staticmethod
    def until(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)


@pytest.fixture
def bench(micropython):
    """Runs the test on both interpreters."""
    with contextlib.ExitStack() as cleanup:
        yield Bench(probe(micropython), cleanup)


@pytest.fixture
def bench64(micropython64):
    """For slow tests of what only the pool does."""
    with contextlib.ExitStack() as cleanup:
        yield Bench(probe(micropython64), cleanup)
