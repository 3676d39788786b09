import time

import pytest

from espflock.sim.faults import Quirks

# Sleeps while a burst arrives, then counts what it gets.
COUNT_LATE = """
    import select, sys, time
    poller = select.poll()
    poller.register(sys.stdin, select.POLLIN)
    poller.poll()
    time.sleep_ms(200)
    count = 0
    while poller.poll(300):
        count += len(sys.stdin.buffer.read(1))
    print(count)
"""
ECHO = """
    import sys
    while True:
        sys.stdout.buffer.write(sys.stdin.buffer.read(int(sys.stdin.readline())))
"""


@pytest.mark.parametrize(("profile", "kept"), [("esp32", 259), ("esp32-s3", 1000), ("esp32-c3", 1000)])
def test_a_full_ring_drops_bytes_only_on_a_bridge(bench, profile, kept):
    cluster, port = bench.console(profile, COUNT_LATE)
    port.write(b"x" * 1000)
    assert int(port.readline()) == kept
    statistics = cluster.statistics()[0]
    assert (statistics.console_bytes_in, statistics.console_bytes_dropped) == (1000, 1000 - kept)


def test_poll_has_a_chips_results(bench):
    _, board = bench.repls()
    board.run("import select, sys; poller = select.poll(); poller.register(sys.stdin, select.POLLIN)")
    assert board.value("bool(poller.ipoll(0)), list(poller.ipoll(0)), poller.poll(20)") == (True, [], [])
    board.run("poller.modify(sys.stdin, select.POLLOUT)")
    assert board.value("poller.poll() == [(sys.stdin, select.POLLOUT)]")


@pytest.mark.parametrize(("profile", "seen"), [("esp32", True), ("esp32-s3", False)])
def test_ctrl_c_behind_a_full_ring_is_stuck_on_native_usb(bench64, profile, seen):
    _cluster, port = bench64.console(profile, "import time; time.sleep(60)")
    port.timeout = 10 if seen else 0.5
    port.write(b"x" * 300 + b"\x03")
    assert port.read_until(b"KeyboardInterrupt").endswith(b"KeyboardInterrupt") == seen


@pytest.mark.parametrize(
    "busy", ["pass", "machine.idle()", "time.sleep(60)", "sys.stdin.read(1)", "poller.poll()", "e.recv()"]
)
def test_ctrl_c_stops_a_program(bench, busy):
    _cluster, board = bench.repls()
    board.radio_on()
    board.run("import machine, select, sys, time; poller = select.poll(); poller.register(sys.stdin, 1)")
    board.transport.exec_raw_no_follow(f"print(end='!')\nwhile True: {busy}")
    assert board.serial.read(1) == b"!"
    board.serial.write(b"\x03")
    assert b"KeyboardInterrupt" in board.transport.follow(10)[1]
    assert board.value("6 * 7") == 42


def test_ctrl_c_never_strikes_inside_the_collector(bench):
    cluster, board = bench.repls()
    for _ in range(3):
        board.transport.exec_raw_no_follow("import gc; print(end='!')\nwhile True: gc.collect()")
        assert board.serial.read(1) == b"!"
        board.serial.write(b"\x03")
        assert b"KeyboardInterrupt" in board.transport.follow(30)[1]
        assert board.value("[6] * 2") == [6, 6]
    assert cluster.statistics()[0].resets == ()


def test_ctrl_c_is_data_after_kbd_intr(bench):
    main = "import micropython, sys; micropython.kbd_intr(-1); print(); print(sys.stdin.buffer.read(2))"
    _cluster, port = bench.console("esp32", main)
    port.readline()
    port.write(b"\x03\r")
    assert port.readline() == b"b'\\x03\\r'\r\n"


def test_only_text_streams_change_line_ends(bench):
    main = r"""
        import sys
        print("é\n", end="")
        sys.stdout.write("b\n")
        sys.stdout.buffer.write(bytes(range(256)) * 4)
        print(repr(sys.stdin.read(2)))
    """
    _cluster, port = bench.console("esp32", main)
    expected = "é\r\nb\r\n".encode() + bytes(range(256)) * 4
    assert port.read(len(expected)) == expected
    port.write(b"c\r")
    assert port.readline() == b"'c\\n'\r\n"


@pytest.mark.parametrize(("profile", "stalls"), [("esp32-c3", True), ("esp32-s3", False)])
@pytest.mark.parametrize("length", [64, 448])
def test_a_write_of_whole_packets_stalls_on_usb_serial_jtag(bench64, profile, stalls, length):
    _cluster, port = bench64.console(profile, ECHO)
    port.write(b"63\n" + b"a" * 63)
    assert port.read(63) == b"a" * 63
    port.timeout = 0.3 if stalls else 10
    port.write(b"%d\n" % length + b"b" * length)
    early = port.read(length)
    assert len(early) == (0 if stalls else length)
    port.timeout = 10
    port.write(b"1\nc")
    assert early + port.read_until(b"c") == b"b" * length + b"c"


def test_a_slow_reader_loses_nothing(bench64):
    _cluster, port = bench64.console("esp32", "for i in range(3000): print('%098d' % i)")
    time.sleep(0.1)
    assert port.read(300_000) == b"".join(b"%098d\r\n" % i for i in range(3000))


def test_a_host_that_never_reads_does_not_stop_the_board(bench64):
    cluster, port = bench64.console("esp32", "for i in range(3000): print('x' * 98)")
    bench64.until(lambda: cluster.statistics()[0].console_bytes_out > 300_000)
    port.timeout = 0.2
    assert len(port.read(300_000)) < 300_000


def test_a_board_that_resets_on_open_ignores_input_for_two_seconds(bench64):
    cluster = bench64.start("esp32", quirks={0: Quirks(resets_on_open=True)})
    start = time.monotonic()
    port = bench64.open(cluster.ports[0])
    port.write(b"\r\x03\r\x01")
    port.read_until(b"ESP-ROM")
    assert port.read_until(b">>> ").endswith(b"information.\r\n>>> ")
    assert time.monotonic() - start >= 2
    port.write(b"6 * 7\r")
    assert port.read_until(b">>> ") == b"6 * 7\r\n42\r\n>>> "


def test_a_board_that_never_answers(bench64):
    cluster = bench64.start("esp32", quirks={0: Quirks(never_answers=True)})
    port = bench64.open(cluster.ports[0], timeout=0.4)
    cluster.reset(0)
    port.write(b"\r\x03\r\x01")
    assert port.read(1) == b""


def test_a_lossy_console(bench64):
    main = "import sys; sys.stdin.read(1); print('~' * 10_000 + '$' * 20)"
    cluster = bench64.start(main=main, quirks={0: Quirks(console_loss=0.1)})
    port = bench64.open(cluster.ports[0])
    port.write(b"g")
    assert 8800 < port.read_until(b"$").count(b"~") < 9200


@pytest.mark.parametrize("write", ["print", "sys.stdout.buffer.write"])
def test_a_slow_console_waits_before_the_first_byte(bench64, write):
    main = f"import sys; sys.stdin.read(1); {write}('x' * 4000)"
    _cluster, port = bench64.console("esp32-s3", main, quirks={0: Quirks(slow_console=True)})
    start = time.monotonic()
    port.write(b"g")
    assert port.read(1) == b"x"
    assert time.monotonic() - start >= 0.4
    assert port.read(3999) == b"x" * 3999
