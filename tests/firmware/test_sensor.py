"""The owner's API, on virtual boards."""

import ast
import math
from pathlib import Path

import numpy as np
import pytest
import serial

from espflock.bench.replay import Replayer
from espflock.devices import firmware
from espflock.devices.profiles import profile
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import quantise_classifier
from espflock.models.classifier.reference import row_workload
from espflock.models.classifier.windowing import Windowing
from espflock.models.kernel_costs import CALLS_A_RUN, sequencing
from espflock.sim.faults import Quirks
from tests.firmware.recording import calls_of
from tests.firmware.stage_runs import write_files
from tests.models.fit_kernel_costs import count_calls
from tests.rig import boards_with, main_py
from tests.sensors import at_the_prompt, deployed_files, predictions, random_classifier, random_rows, tuned_on

EXAMPLE = Path(__file__).parents[2] / "examples" / "accelerometer"
LOAD = "from flock.sensor import Model\nmodel = Model()"


def board_with(classifier, main="", files=None, spec="esp32-c3", **options):
    stored = deployed_files(classifier) | (files or {})
    return boards_with(spec, {0: main_py(main)}, stored=stored, **options)


def test_a_board_learns_what_the_reference_does_in_under_30_kb(micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    source = random_classifier(labels=("0", "ü", "🏃", 'a"b', "e", "f", "g"))
    labels = [2] * 9 + [0] * 3
    values = random_rows(source, labels)
    probes = [values[0], source.mean, source.mean * 1e30, -source.deviation * 1e-30]
    with board_with(source) as boards, at_the_prompt(boards.ports[0]) as board:
        board.evaluate("import gc\ngc.collect()\nbefore = gc.mem_alloc()", "None")
        board.evaluate(LOAD, "None")

        def predict():
            return [board.evaluate("", f"model.predict({list(map(float, each))})") for each in probes]

        def expected(adapter):
            return [
                (label, pytest.approx(share, 1e-9)) for label, share in predictions(source, adapter, probes)
            ]

        assert predict() == expected(None)
        for row, label in zip(values.tolist(), labels, strict=True):
            board.evaluate(f"model.learn({row}, model.labels[{label}])\nmodel.poll()", "None")
        assert predict() == expected(None)  # what is half tuned is never used
        heap = board.evaluate(
            "model.save()\nmodel._tuned = 0\nmodel.poll()\ngc.collect()", "gc.mem_alloc() - before"
        )
        assert predict() == expected(tuned_on(source, values, labels)) != expected(None)
        assert board.evaluate("", "[name for name in sys.modules if 'node' in name or 'links' in name]") == []
        for call, message in {
            "predict([1])": "a sample has 24 values: f0, f1",
            "predict([float('nan')] * 24)": "f0 is not a finite number",
            "learn([0] * 23 + [1e39], 0)": "f23 is not a finite number",
            "learn([0] * 24, 'run')": "no label 'run'; the model has 0, ü",
        }.items():
            assert message in board.evaluate(
                f"try:\n model.{call}\nexcept ValueError as e:\n said = str(e)", "said"
            )
        assert board.evaluate("", "model.rows()") == dict.fromkeys(source.labels, 0) | {"🏃": 9, "0": 3}
        board.evaluate("model.reset()\nmodel = Model()\nmodel.save()", "None")
        assert predict() == expected(None)
    print(f"{heap} bytes of heap")
    assert heap < 30_000
    assert (
        heap < deployed.heap_bytes(quantise_classifier(source), None) - deployed.LOADING_BYTES < heap + 10_000
    )


def test_a_prediction_takes_under_50_000_instructions_in_either_tier(qemu, micropython32, tmp_path):
    model, architecture = (
        quantise_classifier(random_classifier((24, 32, 7))),
        profile("esp32-c3").architecture,
    )
    files = write_files(tmp_path, model, Adapter.fresh(model, 4, 0))
    script = f"""
from flock import stages
from flock.learner import Network
network = Network(stages.load({files}, 1, 1, 1, True))
for index in range(25):
    network.row[index] = index * 97 % 601 - 300 if index < 24 else -8
network.score(0)
"""
    calls = calls_of(micropython32, tmp_path, script)
    for tier in (tier for each, tier in firmware.BUILDS if each == architecture):
        counted = sum(count_calls(Replayer(architecture, tier), calls))
        estimate = model.cost(row_workload(4, training=False)).work(architecture, tier)
        assert counted < 50_000
        counted += len(calls) * sequencing(architecture, tier)
        assert (estimate.instructions, estimate.calls * CALLS_A_RUN) == (
            pytest.approx(counted, rel=0.1),
            len(calls),
        )


def test_a_class_keeps_its_latest_rows():
    source = random_classifier((70, 2))
    room = deployed.rows_a_class(70)
    values = [[number / 99] * 70 for number in range(room + 3)]
    with board_with(source) as boards, at_the_prompt(boards.ports[0]) as board:
        board.evaluate(
            f"{LOAD}\nfor n in range({len(values)}):\n model.learn([n / 99] * 70, 'class 1')", "None"
        )
        assert board.evaluate("model = Model()\nmodel.save()", "model.rows()") == {
            "class 0": 0,
            "class 1": room,
        }
        [(label, share)] = predictions(source, tuned_on(source, values[3:], [1] * room), values[:1])
        assert board.evaluate("", f"model.predict({values[0]})") == (label, pytest.approx(share, 1e-9))


def test_a_power_cut_at_any_write_leaves_the_state_before_the_call_or_after_it():
    source = random_classifier((3, 2))
    values = random_rows(source, [1, 1]).tolist()
    probe = (source.mean + source.deviation).tolist()
    base, one, two = (
        round(predictions(source, adapter, [probe])[0][1] * 2**29)
        for adapter in (None, tuned_on(source, values[:1], [1]), tuned_on(source, values, [1, 1]))
    )
    assert len({base, one, two}) == 3
    # It says what it finds, tunes, says that too, and then waits for a line to run.
    main = f"""
        import sys
        from flock.sensor import Model
        def state():
            return model.rows()["class 1"], round(model.predict({probe})[1] * 2**29)
        model = Model()
        found = state()
        model.save()
        print("state", (found, state()))
        while True:
            exec(sys.stdin.readline())
            print("done", state())
    """
    learn = [f"model.learn({row}, 'class 1')" for row in values]
    prepare = f"model.reset(); {learn[0]}; model.save()"
    # By call: what comes before it, and the states that a board may find afterwards, each with its sequel.
    calls = {
        learn[1]: (prepare, {(1, one): (1, one), (2, one): (2, two)}),
        "model.save()": (f"{prepare}; {learn[1]}", {(2, one): (2, two), (2, two): (2, two)}),
        "model.reset()": (prepare, {(1, one): (1, one), (0, base): (0, base)}),
    }
    with board_with(source, main) as boards, serial.Serial(boards.ports[0], timeout=20) as port:

        def answer(line=""):
            port.write(line.encode() + b"\r" * bool(line))
            while not (said := port.readline()).startswith((b"state ", b"done ")):
                assert said and b"Traceback" not in said
            word, value = said.decode().split(" ", 1)
            return word, ast.literal_eval(value)

        boards.reset(0)
        while answer("pass")[0] != "done":
            answer()
        for call, (before, allowed) in calls.items():
            for writes in range(1, 100):
                while answer(before)[0] != "done":
                    pass
                boards.cut_power(0, writes)
                word, value = answer(call)
                boards.cut_power(0, 0)
                if word == "done":
                    break
                assert value in allowed.items(), (call, writes)
            print(call, writes)
            assert word == "done" and writes > 2


def test_importing_after_wifi_says_what_to_do_where_executable_ram_is_scarce():
    source = random_classifier((3, 2))
    wifi = "import network\nnetwork.WLAN().active(True)"
    with board_with(source, spec="esp32-s3", quirks={0: Quirks(scarce_executable_ram=True)}) as boards:
        with at_the_prompt(boards.ports[0]) as board:
            code = f"from flock.rounds import Model\n{wifi}\nmodel = Model()\nmodel.poll()\n"
            code += "model.learn([1, 2, 3], 'class 0')"
            assert board.evaluate(code + "\nmodel.save()", "model._node.about['link_error']") is None
        with at_the_prompt(boards.ports[0]) as board:
            code = f"{wifi}\ntry:\n import flock.sensor\nexcept MemoryError as e:\n said = str(e)"
            assert "import flock before Wi-Fi starts" in board.evaluate(code, "said")


# An MPU-6050 that sleeps until it is woken, and scales a script of movements by the ranges that it was given.
STAND_IN = """
import machine, math, struct, time
registers, count, label = {0x6B: 0x40, 0x1B: 0, 0x1C: 0}, 0, 0
class I2C:
    def __init__(self, number, scl, sda):
        pass
    def writeto_mem(self, address, register, data):
        assert address == 0x68
        registers[register] = data[0]
    def readfrom_mem(self, address, register, size):
        global count
        assert (address, register, size) == (0x68, 0x3B, 14) and not registers[0x6B] & 0x40
        count += 1
        if count > LAST:
            raise KeyboardInterrupt
        g, turn = 16384 >> (registers[0x1C] >> 3), (131, 65.5, 32.8, 16.4)[registers[0x1B] >> 3]
        swing = (count % 5 - 2) / 4 * (3 if LESSON // 2 < count <= LESSON + 8 else 1)
        return struct.pack(">7h", int(swing * g), 0, g, 999, 0, round(swing * 100 * turn), 0)
class Pin:
    IN = PULL_UP = 1
    def __init__(self, *_):
        pass
    def value(self):
        return count > 0
machine.I2C, machine.Pin, time.sleep_ms = I2C, Pin, lambda _: None
"""


def test_the_example_learns_two_movements_from_a_stand_in_sensor():
    def samples(first, last, size):
        swings = [(count % 5 - 2) / 4 * size for count in range(first, last + 1)]
        return [[s, 0, 1, 0, math.radians(s * 100), 0] for s in swings]

    window = Windowing.fitting(("ax", "ay", "az", "wx", "wy", "wz"), 8, 4, samples(1, 5, 3))
    half = 75 + 8 + 9 * 4  # samples of a lesson for one label
    taught = np.vstack([window.rows(samples(76, half, 1)), window.rows(samples(half + 76, 2 * half, 3))])
    scaling = {"mean": taught.mean(axis=0), "deviation": taught.std(axis=0) + 50}
    source = random_classifier((24, 8, 2), features=window.features, window=window, **scaling)
    files = {f"/{path.name}": path.read_bytes() for path in EXAMPLE.glob("*.py")}
    files["/stand_in.py"] = f"LESSON, LAST = {2 * half}, {2 * half + 16}{STAND_IN}".encode()
    files["/example.py"] = files.pop("/main.py")
    run = "import builtins, stand_in\nsaid, show = [], print\n"
    run += "builtins.print = lambda *words, **_: said.append(words)\n"
    run += "try:\n import {}\nexcept KeyboardInterrupt:\n builtins.print = show"
    with board_with(source, files=files) as boards, at_the_prompt(boards.ports[0]) as board:
        said = board.evaluate(run.format("example"), "said")
        recorded = board.evaluate(f"stand_in.count = {2 * half + 14}\n" + run.format("record"), "said")
    assert said[:3] == [
        ("Show me", "class 0"),
        ("Show me", "class 1"),
        ("Learned", {"class 0": 10, "class 1": 10}),
    ]
    later = window.rows(samples(2 * half + 1, 2 * half + 8, 3) + samples(2 * half + 9, 2 * half + 16, 1))
    expected = predictions(source, tuned_on(source, taught, [0] * 10 + [1] * 10), later)
    assert said[3:] == [(label, round(share, 2)) for label, share in expected]
    assert (said[3][0], said[5][0]) == ("class 1", "class 0")
    assert recorded[0] == ("ax,ay,az,wx,wy,wz",)
    assert np.allclose(recorded[1:], samples(2 * half + 15, 2 * half + 16, 1))
