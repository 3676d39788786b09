"""The shipped examples, through the real `espflock sim` and mpremote."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import serial

from espflock import api
from espflock.api import Where, rehearsing
from espflock.devices import firmware, network
from espflock.errors import UserError

EXAMPLES = Path(__file__).parents[2] / "examples"
SWINGS = {"shake": [2, 0, 0, 0, 0, 0], "twist": [0, 0, 0, 0, 0, 5]}


class Sim:
    def __init__(self, process):
        self.process = process
        text = ""
        while not text.endswith("}\n"):
            line = process.stdout.readline()
            assert line, process.stderr.read()
            text += line
        self.ports = json.loads(text)["ports"]

    def type(self, line):
        print(line, file=self.process.stdin, flush=True)

    def says(self, text):
        assert any(text in line for line in self.process.stderr)


@contextlib.contextmanager
def sim(*arguments):
    command = [sys.executable, "-m", "espflock", "sim", "--json", *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield Sim(process)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == ""
    assert process.returncode == 0


def mpremote(port, *arguments):
    command = [sys.executable, "-m", "mpremote", "connect", port, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def shows(console, text):
    seen = console.read_until(text.encode()).decode(errors="replace")
    assert seen.endswith(text), seen
    return seen


def write_recordings():
    rng = np.random.default_rng(0)
    for label, swing in SWINGS.items():
        Path("recordings", label).mkdir(parents=True)
        for take in range(3):
            rows = np.outer(np.sin(np.arange(200) * np.pi / 2 + take), swing) + np.eye(6)[2]
            rows += rng.normal(0, 0.05, rows.shape)
            path = f"recordings/{label}/{take}.csv"
            np.savetxt(path, rows, delimiter=",", header="ax,ay,az,wx,wy,wz", comments="")


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_accelerometer_example_keeps_its_lesson(espflock):
    write_recordings()
    shape = ("--label", "folder", "--group", "file", "--window", 8)
    assert espflock("pretrain", "recordings", *shape, "-o", "moves.safetensors", "--json").json
    files = [EXAMPLES / "accelerometer" / name for name in ("mpu6050.py", "main.py")]
    with sim("esp32-c3", "--keep", "desk", "--sensor", "recordings/shake") as first:
        [port] = first.ports
        assert espflock("deploy", "moves.safetensors", "--port", port).code == 0
        mpremote(port, "cp", *files, ":")
        with serial.Serial(port, timeout=30) as console:
            first.type("reset")
            shows(console, "SPI_FAST_FLASH_BOOT")
            assert "twist" not in "".join(shows(console, "shake ") for _ in range(3))
            first.type("press boot 1")
            for label in SWINGS:
                shows(console, f"Show me {label}")
                first.type(f"play recordings/{label}")
            shows(console, "Learned")
        [learned] = espflock("pull", "--port", port, "--json").json["boards"]
        assert learned["rows"] == {"shake": 10, "twist": 10} and learned["adapter_sha256"]
    assert not os.path.lexists(port)

    with sim("--keep", "desk", "--sensor", "recordings/twist") as second:
        assert second.ports == [port]
        with serial.Serial(port, timeout=30) as console:
            assert "shake" not in "".join(shows(console, "twist ") for _ in range(3))
        assert espflock("pull", "--port", port, "--json").json["boards"] == [learned]


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_recorder_gives_back_what_is_played(espflock):
    samples = np.outer(np.arange(1, 6), [0.1, -0.2, 0.3, 1, -2, 3])
    np.savetxt("played.csv", samples, delimiter=",", header="ax,ay,az,wx,wy,wz", comments="")
    with sim("esp32-c3", "--sensor", "played.csv") as running:
        running.process.stdin.close()
        folder = EXAMPLES / "accelerometer"
        printed = mpremote(
            running.ports[0], "cp", folder / "mpu6050.py", ":", "+", "run", folder / "record.py"
        )
    recorded = np.loadtxt(printed.partition("ax,ay,az,wx,wy,wz\n")[2].splitlines(), delimiter=",")
    errors = np.abs(recorded[:, None] - samples).max(axis=2)
    assert len(recorded) == 750 and errors.min(axis=1).max() < 3e-4
    assert set(errors.argmin(axis=1)) == set(range(5))


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_storyteller_tells_another_story_after_a_restart_unless_it_has_a_seed(espflock):
    def story(running):
        with serial.Serial(running.ports[0], timeout=60) as console:
            running.type("off\non")
            shows(console, "POWERON")
            shows(console, "Once upon a time")
            return "Once upon a time" + console.read(200).decode().replace("\r\n", "\n")

    with sim("2xesp32", "--link", "uart", "--keep", "desk") as first:
        ports = [f"--port={port}" for port in first.ports]
        deployed = espflock("deploy", "fables-mini", *ports, "--json").json
        assert deployed["lead"] == first.ports[0]
        mpremote(deployed["lead"], "cp", example := EXAMPLES / "storyteller" / "main.py", ":")
        earlier = story(first)
    with sim("--keep", "desk") as second:
        later = story(second)
        assert later != earlier and "Traceback" not in later + earlier
        Path("main.py").write_text(example.read_text().replace("go_on=", "seed=0, go_on="))
        mpremote(second.ports[0], "cp", "main.py", ":")
        told = story(second)
        assert story(second) == told
    expected = api.generate("fables-mini", "Once upon a time", where=Where(reference=True), tokens=20)
    assert told.startswith(expected["text"])


BLINKER = """
from machine import Pin
import neopixel
strip = neopixel.NeoPixel(Pin(8), 1)
strip[0] = (255, 0, 16)
strip.write()
led = Pin(2, Pin.OUT)
while not Pin(4)(): led.toggle()
Pin(5, Pin.OUT, value=1)
"""


@pytest.mark.timeout(120)
def test_pins_are_shown_and_a_wrong_command_stops_nothing(espflock, monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path))
    with sim("2xesp32-c3") as running:
        assert espflock("name", running.ports[0], "left").code == 0
        mpremote(running.ports[1], "exec", "--no-follow", BLINKER)
        running.says("Board 1: pin 8 shows #ff0010")
        running.says("times since the last line")
        for line, answer in {
            "jump": "'jump' is no command",
            "2 off": "There is no board 2",
            "press 40": "has no pin 40",
            "press": "Missing argument",
            "play 'nothing": "No closing quotation",
            "play \x1b[2J": "\\x1b[2J",
            "analog 1 12": "Give a value from 0 to 3.6",
            "help": "press PIN [SECONDS]",
            "1 pin 4 1": "Board 1: pin 5 is 1",
            "left off": "Board left is off",
        }.items():
            running.type(line)
            running.says(answer)


def test_a_folder_is_private_and_refuses_other_boards_and_a_second_user(espflock):
    with rehearsing.own_boards("esp32", "desk") as kept, rehearsing.own_boards("esp32") as other:
        assert kept.macs != other.macs
        assert "Another `espflock sim` uses desk" in espflock("sim", "--keep", "desk").err
    before = {path: path.read_bytes() for path in Path("desk").iterdir() if path.name != "lock"}
    assert {path.stat().st_mode & 0o77 for path in before} == {0}
    for arguments, message in {
        "esp32-s3 --keep desk": "holds other boards: esp32.",
        "--keep desk --link uart": "set up with --link espnow",
        "esp32 --keep .": "holds other files",
        "esp32 --keep desk/flash-0": "Cannot keep boards",
        "--keep new": "Name the boards",
        "esp32 --pin 4": "names no pin and level",
    }.items():
        refused = espflock("sim", *arguments.split())
        assert refused.code == 2 and message in refused.err
    assert {path: path.read_bytes() for path in before} == before
    record = Path("desk/boards.json")
    for text, message in {
        record.read_text().replace('"version": 1', '"version": 2'): "another version",
        re.sub('"key": ".', '"key": "', record.read_text()): "is damaged",
    }.items():
        record.write_text(text)
        assert message in espflock("sim", "--keep", "desk").err


def test_older_firmware_stays_until_it_is_flashed_and_no_file_is_lost(espflock, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(network, "firmware_id", lambda: "0" * len(firmware.firmware_id()))
        with rehearsing.own_boards("esp32-s3", "desk", stored={"/notes.txt": b"mine"}) as boards:
            macs = boards.macs
    with rehearsing.own_boards("esp32-s3", "desk") as boards:
        where = Where(ports=boards.ports)
        with pytest.raises(UserError, match="espflock flash"):
            api.generate("fables-mini", where=where, tokens=1, context=8)
        assert espflock("flash", "--port", boards.ports[0], "--json").json["boards"][0]["status"] == "ready"
        assert api.generate("fables-mini", where=where, tokens=1, context=8)["tokens"]
        assert mpremote(boards.ports[0], "cat", "notes.txt") == "mine" and boards.macs == macs
