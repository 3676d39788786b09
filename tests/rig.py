"""Virtual boards with the real firmware and something wrong, and small jobs to give them."""

import contextlib
import functools
import textwrap
import time
from unittest import mock

from espflock import api
from espflock.api import Where
from espflock.cluster import discovery
from espflock.cluster.loading import key_of
from espflock.devices import firmware
from espflock.devices.network import board_files
from espflock.devices.profiles import profile
from espflock.models.language import open_language_model
from espflock.progress import Observer
from espflock.sim.interpreter import find_interpreter

MODEL = "fables-mini"
CONTEXT = 128  # at which it needs two plain ESP32s to generate, with the fixture `weights_in_the_heap`


class Script(Observer):
    """Calls `actions[name]` as each phase begins, and keeps the notes."""

    def __init__(self, actions=None):
        self.actions, self.notes = actions or {}, []

    def phase(self, name, *_):
        self.actions.get(name, lambda: None)()

    def note(self, text):
        self.notes.append(text)


class Uploads(Observer):
    """Adds up the bytes that uploads set out to send."""

    total = 0

    def phase(self, name, total=None, unit=""):
        self.total += total if name == "Uploading" else 0


def boot_py(source):
    """A change to a board's files: `source` runs before the firmware."""
    return lambda files: files | {"/boot.py": textwrap.dedent(source).encode()}


def main_py(source):
    return lambda files: files | {"/main.py": textwrap.dedent(source).encode()}


def with_modules(change):
    """A change to a board's files: `change` maps the compiled modules, by their paths from `flock`."""
    return lambda files: (
        files | firmware.installed_form(change(firmware.modules(find_interpreter().architecture)))
    )


def in_mid_run(action):
    """Runs one line of code inside the firmware's loop, once the board has sent some vectors."""
    heap = profile("esp32").heap + firmware.extra_virtual_heap(find_interpreter().bits)
    return boot_py(f"""
        import esp32, espnow, gc, machine, uctypes
        vectors, send, hoard = 0, espnow.ESPNow.send, None
        def crash():
            uctypes.bytearray_at(8, 1)[0] = 0
        def leak():
            held = None
            while True:
                held = held, bytearray(100)
        def system():
            return [area[1] for area in esp32.idf_heap_info(esp32.HEAP_DATA)]
        def burst(beyond):  # until the heap holds that much more than an ESP32's profile allows
            global hoard
            while gc.collect() or gc.mem_alloc() < {heap} + beyond:
                hoard = hoard, [bytearray(40) for _ in range(12)]
        def starve():
            global hoard
            while machine.reset_cause() == machine.PWRON_RESET and sum(system()) > 4000:
                hoard = hoard, bytearray(500)
        def counting(self, mac, packet, wait):
            global vectors
            vectors += 90 < len(packet) < 240  # up to a chunk of three
            if vectors == 20:
                vectors += 1
                {action}
            return send(self, mac, packet, wait)
        espnow.ESPNow.send = counting
    """)


@contextlib.contextmanager
def boards_with(where, changes=None, expected=None, **options):
    """`changes` holds a function of its files for some boards. Discovery ends once all boards are heard."""

    def files(profile, network, architecture, turn):
        return (changes or {}).get(turn, dict)(board_files(profile, network, architecture, turn))

    with contextlib.ExitStack() as stack:
        with mock.patch("espflock.cluster.connection.board_files", files):
            boards = stack.enter_context(api.virtual_boards(where, **options))
        discover, count = discovery.discover, expected or len(boards.macs)
        stack.enter_context(mock.patch.object(discovery, "discover", lambda on, **_: discover(on, count)))
        yield boards


def stage_files(model):
    """The flash as an earlier run leaves it, which spares the upload."""
    blobs = [stage.blob() for stage in open_language_model(model).stages]
    return {f"/espflock/stages/{key_of(blob)}": blob for blob in blobs}


def name_of(boards, index):
    return boards.macs[index].hex(":")


def write(ports, observer=None, tokens=30, retries=0):
    """A short text, from the boards on `ports` or from the reference."""
    where = Where(ports=ports, reference=not ports, retries=retries)
    return api.generate(MODEL, "Once upon", where=where, tokens=tokens, context=CONTEXT, observer=observer)


@functools.cache
def reference_tokens():
    return write(())["tokens"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
