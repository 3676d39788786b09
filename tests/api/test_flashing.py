"""`flash` from end to end, as a user runs it."""

import functools
import hashlib
import http.server
import json
import random
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from esp32_mock_bootloader import registers
from mpremote.transport_serial import SerialTransport

from espflock import api
from espflock.demo import SHIP_LOG
from espflock.devices.flashing import repl
from espflock.devices.flashing.bootloader import Chip
from espflock.devices.flashing.images import stock_choices
from espflock.devices.flashing.install import Installation
from espflock.devices.known import known_ports
from espflock.devices.network import cluster_key
from espflock.devices.profiles import profile, profiles
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from espflock.sim.faults import Quirks
from espflock.sim.interpreter import probe
from tests.desk import files_on, make_image, on_board, usb_entry

pytest_plugins = ["tests.desk"]

OWNERS = {
    "/main.py": b"print('mine')\r\n",
    "/boot.py": b"import gc\n",
    "/data/all bytes.bin": bytes(range(256)) * 13,
    "/data/empty": b"",
    "/data/it's \u00e9t\u00e9:?.txt": b"\x03\x04",
    "/lib/Sensor.py": b"A = 1",
    "/lib/sensor.py": b"a = 1",
}
OWNERS_FOLDERS = {"/data": None, "/lib": None}


def statuses(outcome):
    return [board["error"] or board["status"] for board in outcome.boards]


def saved_files(path):
    with zipfile.ZipFile(path) as archive:
        return {name[5:]: archive.read(name) for name in archive.namelist() if name.startswith("files/")}


@pytest.mark.parametrize("transport", ["mpremote", "ampy"])
def test_blank_boards_are_discovered_and_train(desk, transport):
    boards = desk.virtual("esp32,esp32-c6")
    flashed = desk.flash(boards.ports, "--transport", transport)
    assert statuses(flashed) == ["ready", "ready"]

    found = desk.espflock("discover", "--json", "--port", boards.ports[0]).boards
    assert {b["mac"]: b["profile"] for b in found} == {
        mac.hex(":"): name for mac, name in zip(boards.macs, ("esp32", "esp32-c6"), strict=True)
    }
    (desk.folder / "log.txt").write_text(SHIP_LOG.read_text()[:600])
    train = ("train", "fables-mini", "log.txt", "--tokens", 32, "--context", 16, "--json")
    trained, reference = desk.espflock(*train), desk.espflock(*train, "--reference")  # no --port is needed
    assert json.loads(trained.out)["source"] == "virtual"
    assert json.loads(trained.out)["adapter_sha256"] == json.loads(reference.out)["adapter_sha256"]

    records = [path.read_text("latin-1") for path in (desk.folder / "runs").rglob("*.*")]
    assert cluster_key().hex() not in "".join([flashed.out, flashed.err, trained.out, trained.err, *records])


def test_the_firmware_is_compiled_for_what_the_board_reports(desk, micropython32):
    boards = desk.virtual("esp32-s3-psram", interpreter=probe(micropython32))
    [board] = desk.flash(boards.ports).boards
    assert (board["status"], board["profile"]) == ("ready", "esp32-s3-psram")


def test_an_owners_files_come_back_after_an_erase_and_a_restore(desk):
    board = desk.whole_board("esp32c3")
    old = b"import sys\nsys.implementation = type(sys.implementation)('micropython', (1, 22, 2), '', 0, '')\n"
    owners = OWNERS | {"/boot.py": old}
    board.run_micropython("esp32-c3", owners)
    on_board(board.port, "import os; os.mkdir('/data/empty folder')")
    image = desk.image("esp32c3", "esp32-c3")

    unasked = desk.flash([board.port], "--image", image)
    assert unasked.code == 2 and "1.22.2 is older" in unasked.err and "Give --yes" in unasked.err
    assert board.erases == 0

    assert statuses(desk.flash([board.port], "--image", image, "--yes")) == ["ready"]
    assert board.erases == 1 and "/data" not in board.files
    assert statuses(desk.flash([board.port], "--restore")) == ["restored"]
    assert board.files == owners | OWNERS_FOLDERS | {"/data/empty folder": None}


def test_another_program_is_copied_whole_and_put_back(desk, impatient, small_flash):
    board = desk.whole_board("esp32")
    board.flash.data[:] = sketch = random.Random(0).randbytes(1024) * (len(board.flash.data) // 1024)
    image = desk.image("esp32", "esp32")

    class PullTheCable(Observer):
        def step(self, port, text, share):
            if text == "Waiting for MicroPython":
                raise OSError("pulled")

    # The first image does not start, so the second run finds a flash that is neither blank nor the owner's.
    dud = desk.image("esp32")
    [cut] = api.flash([board.port], image_files=[dud], yes=True, observer=PullTheCable())["boards"]
    assert cut["status"] == "failed" and board.erases == 1
    assert statuses(desk.flash([board.port], "--image", image, "--yes")) == ["ready"]
    assert statuses(desk.flash([board.port], "--restore", "--yes")) == ["restored"]
    assert board.flash.data == sketch
    private = desk.folder / "home" / "private"
    assert not any(path.stat().st_mode & 0o077 for path in [private, *private.rglob("*.*")])


def test_a_native_board_is_sent_to_its_bootloader_and_followed(desk):
    board = desk.whole_board("esp32s3")
    board.usb_id, board.serial = (0x303A, 0x4001), board.mac.hex() + "0000"
    board.run_micropython("esp32-s3")

    class Usb(Observer):
        def step(self, port, text, share):
            if text == "Waiting for its port":
                board.usb_id, board.serial = (0x303A, 0x1001), board.mac.hex(":").upper()
                board.forced_to_bootloader = not board.erases
                board.move()

    image = desk.image("esp32s3", "esp32-s3")
    [result] = api.flash([board.port], image_files=[image], erase=True, yes=True, observer=Usb())["boards"]
    assert (result["status"], board.erases, known_ports()) == ("ready", 1, [board.port])


def test_nothing_is_erased_without_a_copy_unless_told(desk, impatient, small_flash):
    board = desk.whole_board("esp32c3")
    board.flash.data[:4] = b"mine"
    read = board.flash.read
    board.flash.read = lambda offset, length: read(offset, length).replace(b"mine", b"mime")
    options = ("--image", desk.image("esp32c3", "esp32-c3"), "--yes")

    refused = desk.flash([board.port], *options)
    assert refused.code == 1 and "copy differs" in refused.err and "--no-backup" in refused.err
    assert board.erases == 0
    [result] = desk.flash([board.port], *options, "--no-backup").boards
    assert (result["status"], result["copies"]) == ("ready", [])


@pytest.fixture
def stock(desk, monkeypatch):
    """Serves an image as a profile's stock one. Gives the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=desk.folder)) as site:

        def serve(name, image, sha256=None):
            sha256 = sha256 or hashlib.sha256(image.read_bytes()).hexdigest()
            url = f"http://127.0.0.1:{site.server_port}/{image.name}"
            monkeypatch.setitem(
                profiles(), name, replace(profiles()[name], image_url=url, image_sha256=sha256)
            )
            return asked

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        yield serve
        site.shutdown()


def test_a_download_with_the_wrong_hash_is_refused_before_the_erase(desk, impatient, stock):
    board = desk.whole_board("esp32c6")
    board.flash.data[:4] = b"mine"
    stock("esp32-c6", desk.image("esp32c6"), sha256="0" * 64)
    outcome = desk.flash([board.port], "--yes", "--no-backup")
    assert outcome.code == 2 and "wrong hash" in outcome.err
    assert (board.erases, board.flash.data[:4]) == (0, b"mine")


def test_the_first_esp32_keeps_the_psram_image_only_if_that_finds_psram(desk, impatient, stock, monkeypatch):
    board = desk.whole_board("esp32")
    for address, bit in {0x3FF5A00C: 15, 0x3FF5A014: 20, 0x3FF6607C: 31}.items():  # revision 3
        monkeypatch.setitem(registers.rom_profile("esp32"), address, 1 << bit)
    spiram, plain = desk.folder / "spiram.bin", desk.image("esp32", "esp32")
    spiram.write_bytes(make_image("esp32", " esp32"))
    stock("esp32-psram", spiram)
    asked = stock("esp32", plain)
    [result] = desk.flash([board.port]).boards
    assert (result["profile"], board.erases) == ("esp32", 2)
    assert board.flash.data[0x1000:].startswith(plain.read_bytes())

    stock("esp32-psram", desk.image("esp32", "esp32-psram"))
    [result] = desk.flash([board.port], "--erase", "--yes").boards
    assert (result["profile"], board.erases) == ("esp32-psram", 3)
    assert asked.count(f"/{plain.name}") == 1


def test_an_early_esp32_is_not_run_with_its_faulty_psram(desk):
    [port] = desk.virtual("esp32-psram", quirks={0: Quirks(early_revision=True)}).ports
    questions = []
    assert api.flash([port], ask=questions.append)["boards"][0]["status"] == "skipped"
    assert "can compute wrongly in PSRAM" in questions[0] and "Erase it?" in questions[0]
    with pytest.raises(UserError, match=r"wrongly in PSRAM\. Run `espflock flash`"):
        api.deploy("fables-mini", where=api.Where(ports=[port]))
    chip = Chip("ESP32", "", "Embedded PSRAM", 4 << 20, 1)
    assert stock_choices(chip, None) == [profile("esp32")]
    with pytest.raises(UserError, match="Leave out --profile"):
        stock_choices(chip, profile("esp32-psram"))


def test_a_suitable_board_keeps_its_files_and_loses_only_what_is_in_the_way(desk):
    in_the_way = {"/main.py": OWNERS["/main.py"], "/lib/flock/archive.py": b"1", "/flock/a.txt": b"2"}
    owners = OWNERS | in_the_way | {"/lib/flock/birds.py": b"3"}
    [port] = desk.virtual("esp32-s3-psram-quad", [owners]).ports
    before = files_on(port)

    [declined] = api.flash([port], ask=lambda question: False)["boards"]
    assert declined["status"] == "skipped" and files_on(port) == before and known_ports() == []

    [board] = desk.flash([port], "--yes").boards
    assert (board["status"], board["profile"], board["erased"]) == ("ready", "esp32-s3-psram-quad", False)
    assert saved_files(*board["copies"]) == in_the_way and known_ports() == [port]
    assert files_on(port).items() >= owners.items() - in_the_way.items()

    on_board(port, "with open('/main.py', 'a') as file: file.write('# edited')")
    assert desk.flash([port], "--restore").code == 2
    [board] = desk.flash([port], "--restore", "--yes").boards
    assert saved_files(*board["copies"])["/main.py"].endswith(b"# edited")
    assert files_on(port) == before and known_ports() == []


def test_an_install_cut_short_is_cured_and_the_copy_survives(desk):
    boards = desk.virtual("esp32-c3", [OWNERS])

    class CutAt(Observer):
        def __init__(self, share):
            self.share = share

        def step(self, port, text, share):
            if text == "Installing" and share > self.share:
                raise KeyboardInterrupt

    for share in (0.01, 0.5):
        with pytest.raises(KeyboardInterrupt):
            api.flash(boards.ports, yes=True, observer=CutAt(share))
    assert OWNERS.items() <= files_on(boards.ports[0]).items()
    with mock.patch.object(Installation, "switch", side_effect=RunError("The cable is out.")):
        assert api.flash(boards.ports, yes=True)["boards"][0]["status"] == "failed"
    assert statuses(desk.flash(boards.ports)) == ["ready"]
    assert len(list((desk.folder / "home").rglob("*.zip"))) == 1
    assert statuses(desk.flash(boards.ports, "--restore")) == ["restored"]
    assert files_on(boards.ports[0]) == OWNERS | OWNERS_FOLDERS


def test_a_board_that_restarts_during_the_install_is_finished(desk, monkeypatch):
    monkeypatch.setattr(SerialTransport.read_until, "__defaults__", (1, None, None))  # 10 s of silence
    monkeypatch.setattr(repl, "_SILENCE_S", 1)
    boards = desk.virtual("esp32")

    class Brownout(Observer):
        def step(self, port, text, share):
            if text == "Installing" and share > 0.5 and "brownout" not in boards.statistics()[0].resets:
                boards.reset(0, "brownout")

    assert api.flash(boards.ports, observer=Brownout())["boards"][0]["status"] == "ready"


def test_an_upgrade_removes_our_stale_files_without_asking(desk):
    stale = {"/lib/flock/node.py": b"old", "/lib/flock/gone/old.mpy": b"old", "/main.py": b"pass"}
    hashes = {path: [hashlib.sha256(data).hexdigest()] for path, data in stale.items()}
    manifest = json.dumps({"version": 1, "firmware_files": hashes}).encode()
    [port] = desk.virtual("esp32", [stale | {"/espflock/installed.json": manifest}]).ports
    [board] = desk.flash([port]).boards
    assert (board["status"], board["copies"]) == ("ready", [])
    assert not {"/lib/flock/node.py", "/lib/flock/gone"} & set(files_on(port))


def test_a_later_board_joins_the_same_cluster(desk):
    first, later = desk.virtual("2xesp32-c3").ports
    desk.flash([first], "--channel", 11)
    desk.flash([later])
    settings = [
        json.loads(on_board(p, "print(open('/espflock/settings.json').read())")) for p in (first, later)
    ]
    assert [(each["channel"], each["turn"]) for each in settings] == [(11, 0), (11, 1)]
    assert settings[0]["key"] == settings[1]["key"] == cluster_key().hex()
    assert "keep the old link" in desk.flash([first], "--link", "uart", "--baud", 921600).err


def test_no_device_is_written_to_until_it_is_named_or_confirmed(desk):
    boards = desk.virtual("2xesp32")
    board = boards.ports[0]
    desk.other_usb += [
        usb_entry(port, (0x1A86, 0x7523), None, f"1-{i}") for i, port in enumerate(boards.ports)
    ]

    unasked = desk.espflock("flash", "--yes")
    assert unasked.code == 2 and f"--port {board}" in unasked.err
    assert boards.statistics()[0].console_bytes_in == 0
    assert [each["port"] for each in api.flash(ask=lambda question: f"{board} " in question)["boards"]] == [
        board
    ]
    assert known_ports() == [board] and boards.statistics()[1].console_bytes_in == 0


def test_a_full_flash_is_refused_with_nothing_changed(desk):
    [port] = desk.virtual("esp32", [{"/main.py": b"pass", "/log": bytes(2_000_000)}]).ports
    outcome = desk.flash([port], "--yes")
    assert outcome.code == 2 and "Delete some of your files" in outcome.err
    assert on_board(port, "import os; print(*sorted(os.listdir()))").split() == ["boot.py", "log", "main.py"]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({}, "carries data"),
        ({"channel": 14}, "--channel 1 to 11"),
        ({"baud": 9600}, "needs --link uart"),
        ({"profile": "esp33"}, "esp32-s3-psram-quad"),
        ({"restore": True, "erase": True}, "Leave out"),
        ({"image_files": ["none.bin"]}, "Check --image"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(desk, options, cure):
    with pytest.raises(UserError, match=cure):
        api.flash(**options)


def test_flashing_needs_nothing_that_only_unix_has(desk):
    """pyserial, mpremote and the standard library choose their own back ends, so they are imported first."""
    script = """
import os, sys, serial.tools.list_ports, subprocess, tempfile, click, rich.live, mpremote.transport_serial
for name in ("fcntl", "termios", "tty", "pty", "pwd", "grp", "resource"):
    sys.modules[name] = None
for name in ("fork", "getuid", "killpg", "openpty", "fchmod", "chown", "statvfs"):
    delattr(os, name)
serial.tools.list_ports.comports = list
from espflock.cli import main
code = main(sys.argv[1:])
assert not any(name.startswith(("espflock.sim", "esptool")) for name in sys.modules)
sys.exit(code)
"""
    board = desk.whole_board("esp32c3")
    board.run_micropython("esp32-c3", {"/main.py": b"pass"})
    options = ["--port", board.port, "--erase", "--yes", "--image", desk.image("esp32c3", "esp32-c3")]
    done = subprocess.run([sys.executable, "-c", script, "flash", *options], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()


def test_flash_sh_runs_the_command_from_any_folder(tmp_path):
    checkout = tmp_path / "a checkout"
    checkout.mkdir()
    script = Path(__file__).parents[2] / "flash.sh"
    (checkout / "flash.sh").write_bytes(script.read_bytes())
    (checkout / "flash.sh").chmod(script.stat().st_mode)
    (checkout / "run.sh").write_text('printf "%s|" "$@"')
    assert subprocess.check_output([checkout / "flash.sh", "--image", "a b"]) == b"flash|--image|a b|"


def test_flashing_again_gives_the_native_kernels_a_fresh_start(desk):
    (port,) = desk.virtual("esp32-s3").ports
    desk.flash([port])
    on_board(port, "with open('/espflock/tier', 'w') as f: f.write('...')")
    assert "/espflock/tier" in files_on(port)
    assert statuses(desk.flash([port])) == ["ready"]
    assert "/espflock/tier" not in files_on(port)
