import pytest

from espflock.devices.firmware import cross_compile
from espflock.sim.faults import Quirks

CAUSE = "import machine; print('cause', machine.reset_cause())"


def test_a_hard_reset_prints_noise_then_runs_boot_and_main(bench):
    cluster = bench.start(main="print(word)", files={"/boot.py": b"word = 'shared'; print('boot')"})
    port = bench.open(cluster.ports[0])
    cluster.reset(0)
    port.read_until(b"\x00\xfe")
    text = port.read_until(b">>> ")
    assert b"ESP-ROM:esp32s3\r\nrst:0xc" in text
    assert b"\r\nboot\r\nshared\r\nMicroPython v1.29.0 on 2026-08-24; Generic ESP32S3 module" in text


def test_main_is_skipped_when_boot_raises(bench):
    _cluster, board = bench.repls(main="ran = 1", files={"/boot.py": b"1 / 0"})
    assert not board.value("'ran' in dir()")


def test_main_is_skipped_after_a_soft_reset_in_the_raw_repl(bench):
    _cluster, board = bench.repls(main="ran = 1")
    board.run("ran = 1")
    board.transport.enter_raw_repl(soft_reset=True)
    assert board.value("dir()") == ["__name__"]


@pytest.mark.parametrize(
    ("cause", "number"),
    [("power", 1), ("brownout", 1), ("hard", 2), ("panic", 2), ("watchdog", 3), ("soft", 5)],
)
def test_reset_causes(bench64, cause, number):
    cluster, port = bench64.console("esp32", CAUSE)
    port.read_until(b">>> ")
    cluster.reset(0, cause)
    assert f"cause {number}\r\n".encode() in port.read_until(b">>> ")
    assert cluster.statistics()[0].resets == ("hard", cause)


@pytest.mark.parametrize(
    ("typed", "cause", "shown"),
    [
        (b"machine.reset()\r", "hard", b"ESP-ROM"),
        (b"machine.soft_reset()\r", "soft", b"MPY: soft reboot\r\n"),
        (b"import sys; sys.exit()\r", "soft", b"MPY: soft reboot\r\n"),
        (b"\x04", "soft", b"MPY: soft reboot\r\n"),
        (b"import uctypes; uctypes.bytes_at(8, 8)\r", "panic", b"Guru Meditation"),
    ],
)
def test_a_board_resets_itself(bench, typed, cause, shown):
    cluster, port = bench.console("esp32", CAUSE)
    port.read_until(b">>> ")
    port.write(typed)
    assert shown in port.read_until(b"cause")
    assert cluster.statistics()[0].resets == ("hard", cause)


def test_the_friendly_repl(bench):
    _cluster, port = bench.console("esp32", "pass")
    port.read_until(b">>> ")

    def answer(typed):
        port.write(typed)
        return port.read_until(b">>> ")

    assert answer(b"6 * 8\x087\r").endswith(b"\r\n42\r\n>>> ")
    assert answer(b"for i in (1, 2):\r  print(i * 11)\r\r").endswith(b"\r\n11\r\n22\r\n>>> ")
    assert answer(b"#(a frame:\r") == b"#(a frame:\r\n>>> "
    assert answer(b"\x05a = 5\rprint(a * a)\x04").endswith(b"\r\n25\r\n>>> ")
    assert answer(b"input()[::1]\rword\r").endswith(b"\r\n'word'\r\n>>> ")


def test_a_traceback_shows_only_the_programs_lines(bench):
    _cluster, port = bench.console("esp32", "import machine\nmachine.freq(1)")
    lines = port.read_until(b"MicroPython").decode().splitlines()
    assert lines[:2] == ["Traceback (most recent call last):", '  File "main.py", line 3, in <module>']
    assert lines[2].startswith("ValueError: frequency must be")


def test_boards_have_their_stock_names(bench64):
    _cluster, *boards = bench64.repls("esp32,esp32-psram,esp32-s2-psram,esp32-s3,esp32-c3,esp32-c6")
    for board in boards:
        board.run("import os, sys, machine, esp; esp.osdebug(None)")
        assert board.value("sys.platform, sys.implementation._machine == os.uname().machine") == (
            "esp32",
            True,
        )
        assert board.value("hasattr(os, 'system'), len(os.urandom(5))") == (False, 5)
    assert [board.value("os.uname().machine") for board in boards] == [
        "Generic ESP32 module with ESP32",
        "Generic ESP32 module with SPIRAM with ESP32",
        "Generic ESP32S2 module with ESP32-S2",
        "Generic ESP32S3 module with ESP32-S3",
        "ESP32C3 module with ESP32-C3",
        "ESP32C6 module with ESP32-C6",
    ]
    assert boards[0].value("machine.freq(), machine.freq(240_000_000), machine.freq()") == (
        160e6,
        None,
        240e6,
    )
    assert boards[4].error("machine.freq(240_000_000)").startswith("ValueError")


def test_ticks_wrap_three_seconds_after_a_reset(bench):
    _cluster, board = bench.repls()
    board.run("""
        import time
        ms, us = time.ticks_ms(), time.ticks_us()
        while time.ticks_ms() >= ms:
            time.sleep_ms(100)
        time.sleep_ms(5)
        later_ms, later_us = time.ticks_ms(), time.ticks_us()
    """)
    ms, us, later_ms, later_us = board.value("ms, us, later_ms, later_us")
    assert 2**30 - 3001 <= ms < 2**30 and 2**30 - 3_001_000 <= us < 2**30
    assert later_ms < ms and later_us < us
    assert board.value("time.ticks_diff(later_ms, ms)") == later_ms + 2**30 - ms
    assert board.value("time.ticks_diff(ms, later_ms)") == ms - later_ms - 2**30
    assert board.value("time.ticks_add(2**30 - 1, 3), time.ticks_add(0, -1)") == (2, 2**30 - 1)
    assert board.error("time.ticks_add(0, 2**29)").startswith("OverflowError")


@pytest.mark.parametrize("scarce", [False, True])
def test_scarce_executable_ram(bench, tmp_path, scarce):
    (tmp_path / "native.py").write_text("@micropython.viper\ndef one() -> int:\n    return 1\n")
    (tmp_path / "plain.py").write_text("two = 2\n")
    native, plain = (
        cross_compile(tmp_path / f"{n}.py", bench.interpreter.architecture) for n in ("native", "plain")
    )
    files = {"/lib/early.mpy": native, "/lib/late.mpy": native, "/lib/plain.mpy": plain}
    _cluster, board = bench.repls(files=files, quirks={0: Quirks(scarce_executable_ram=scarce)})
    board.run("import sys, early; del sys.modules['early']")
    assert board.error("import early").startswith("MemoryError") == scarce
    board.radio_on()
    assert board.error("import late").startswith("MemoryError") == scarce
    board.run("import plain")
    assert board.value("early.one(), plain.two, open('/lib/late.mpy', 'rb').read()") == (1, 2, native)
