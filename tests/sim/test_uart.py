import pytest

from espflock.sim.faults import Faults, Quirks

OPEN = """
import machine
machine.Pin(5, machine.Pin.IN, machine.Pin.PULL_UP)
uart = machine.UART(1, {}, tx=4, rx=5, rxbuf={})
def parts():
    found = []
    while uart.any():
        found.append(uart.read())
    return found
"""
DATA = bytes(range(256)) * 2


def wired(bench, bauds=(921600, 921600), rxbuf=4096, **options):
    cluster, *boards = bench.repls("2xesp32-s3", wiring=[(0, 4, 1, 5)], **options)
    for board, baud in zip(boards, bauds, strict=True):
        board.run(OPEN.format(baud, rxbuf))
    return cluster, *boards


def test_a_write_arrives_in_parts_and_one_way(bench):
    cluster, a, b = wired(bench)
    assert b.value("uart.any(), uart.read(), uart.readinto(bytearray(1))") == (0, None, None)
    assert a.value("uart.write(bytes(range(256)) * 2)") == 512
    parts = b.value("parts()")
    assert b"".join(parts) == DATA and len(parts) > 1
    b.run("uart.write(b'back')")
    assert a.value("parts()") == []
    assert cluster.statistics()[0].wire_bytes_sent == 512


def test_a_write_takes_an_offset_and_a_length(bench):
    _, a, b = wired(bench)
    assert a.value("uart.write(b'abcd', 2), uart.write(b'wxyz', 1, 2), uart.write(b'')") == (2, 2, 0)
    assert b"".join(b.value("parts()")) == b"abxy"


def test_a_full_buffer_drops_bytes_silently(bench):
    cluster, a, b = wired(bench, rxbuf=300)
    a.run("uart.write(bytes(range(256)) * 2)")
    assert b"".join(b.value("parts()")) == DATA[:300]
    assert cluster.statistics()[1].wire_bytes_dropped == 212


def test_different_baud_rates_give_garbage_until_they_agree(bench):
    _cluster, a, b = wired(bench, bauds=(921600, 115200))
    a.run("uart.write(b'x' * 100)")
    garbage = b"".join(b.value("parts()"))
    assert garbage and garbage.count(b"x") < 10
    b.run("uart.init(921600, timeout=50)")
    a.run("uart.write(b'line\\n' + b'x' * 400)")
    assert b.value("uart.readline(), uart.read(400)") == (b"line\n", b"x" * 400)


def test_new_settings_discard_what_was_received(bench):
    _, a, b = wired(bench)
    a.run("uart.write(b'old')")
    b.run("uart.init(baudrate=2000000)")
    a.run("uart.init(baudrate=2000000); uart.write(b'new')")
    assert b"".join(b.value("parts()")) == b"new"


@pytest.mark.parametrize(("settings", "interrupts"), [("", 512), (", timeout_char=2", 7)])
def test_without_a_timeout_between_characters_each_raises_an_interrupt(bench64, settings, interrupts):
    cluster, a, b = wired(bench64, rxbuf="4096" + settings)
    b.run("uart.init(timeout_char=2)")  # too late
    a.run("uart.write(bytes(512))")
    b.run("parts()")
    assert cluster.statistics()[1].wire_interrupts == interrupts


def test_a_pin_with_no_wire_and_no_pull_up_brings_noise(bench64):
    _, board = bench64.repls("esp32-s3")
    listen = "uart = machine.UART(1, tx=4, rx=5)\nnoise = max(uart.any() for _ in range(200))"
    assert board.run(f"import machine\n{listen}\nprint(noise > 0)") == "True\n"
    assert board.run(f"machine.Pin(5, machine.Pin.IN, machine.Pin.PULL_UP)\n{listen}\nprint(noise)") == "0\n"


@pytest.mark.parametrize(("baud", "clean"), [(921600, True), (2_000_000, False)])
def test_wires_damage_bytes_above_their_highest_baud(bench, baud, clean):
    _, a, b = wired(bench, bauds=(baud, baud), quirks={1: Quirks(highest_baud=921600)})
    a.run("uart.write(bytes(range(256)) * 2)")
    assert (b"".join(b.value("parts()")) == DATA) == clean


def test_faults_strike_writes(bench):
    _cluster, a, b = wired(bench, faults=Faults(loss=0.2, corrupt=0.1))
    a.run("for _ in range(1000): uart.write(b'\\0')")
    received = b"".join(b.value("parts()"))
    assert 750 < len(received) < 850 and 50 < len(received) - received.count(0) < 110


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("1, 115200", "ValueError: give tx and rx"),
        ("1, 115200, tx=4", "ValueError: give tx and rx"),
        ("1, tx=18, rx=5", "ValueError: invalid pin"),
        ("1, tx=4, rx=30", "ValueError: invalid pin"),
        ("2, tx=4, rx=5", "ValueError: UART(2) does not exist"),
        ("0, tx=4, rx=5", "ValueError: UART(0) is the console"),
        ("1, tx=4, rx=5, rxbuf=65536", "OSError"),
    ],
)
def test_what_would_harm_or_fail_on_a_chip_is_refused(bench64, arguments, error):
    _cluster, board = bench64.repls("esp32-c3")
    assert board.error(f"import machine; machine.UART({arguments})").startswith(error)
