import pytest

from espflock.sim.faults import Faults, Quirks

CAPACITY = """
import esp32, gc
def capacity():
    gc.collect()
    areas = esp32.idf_heap_info(esp32.HEAP_DATA)
    return gc.mem_free() - max(area[2] for area in areas) + sum(area[1] for area in areas) - 20_000
held = None
def hold(size):
    global held
    for _ in range(size // 1024):
        held = (held, bytearray(1024 - 64))
"""


SYSTEM = "[area[1] for area in esp32.idf_heap_info(esp32.HEAP_DATA)]"


def hidden(board):
    """What a 64-bit board has in its first area for its larger objects, and does not report."""
    return 9000 * board.value("__import__('sys').maxsize > 1 << 32")


def let_go(board):
    """The first of these lines may itself lie in the last area."""
    board.run("held = None\ngc.collect()")
    board.run("gc.collect()")


def test_the_first_esp32_has_the_memory_that_the_real_port_reports(bench):
    _cluster, board = bench.repls("esp32")
    board.run(CAPACITY + "gc.collect()")
    assert 0.97 * 164_304 < board.value("gc.mem_free()") < 164_304
    board.radio_on()
    assert 0.97 * 98_304 < board.value(f"max({SYSTEM})") < 98_304


def test_the_heap_doubles_and_then_takes_all_that_wifi_has_left(bench):
    cluster, board = bench.repls("esp32")
    board.radio_on(b"\xff" * 6)
    board.run(CAPACITY + "import time\nstarted = [area for area in ()]")
    start = board.value(f"sum({SYSTEM})")
    board.run(f"hold({60_000 + hidden(board)})")
    assert start - board.value(f"sum({SYSTEM})") == pytest.approx(58_700, abs=100)
    board.run("hold(56_000)")
    assert board.value(f"sum({SYSTEM})") == 0
    board.run("started = time.ticks_ms()")
    assert "ESP_ERR_ESPNOW_NO_MEM" in board.error("e.send(b'\\xff' * 6, b'x', False)")
    assert board.value("time.ticks_diff(time.ticks_ms(), started)") >= 2000
    let_go(board)
    board.run("e.send(b'\\xff' * 6, b'x', False)")
    assert cluster.statistics()[0].radio_frames_sent == 1


@pytest.mark.parametrize(("shrinking", "stays"), [("clear()", False), ("reverse()", True)])
def test_a_large_object_gets_an_area_of_its_size_which_one_block_does_not_keep(bench, shrinking, stays):
    _cluster, board = bench.repls("esp32")
    board.run(CAPACITY + "import struct")
    start = board.value(f"sum({SYSTEM})")
    board.run("items = [None] * (80_000 // struct.calcsize('P'))")
    assert start - board.value(f"sum({SYSTEM})") == pytest.approx(82_048, abs=100)
    board.run(f"items.{shrinking}\ngc.collect()")
    assert (board.value(f"sum({SYSTEM})") < start) == stays


def test_a_stale_pointer_keeps_no_memory_from_the_program(bench):
    _cluster, board = bench.repls("esp32")
    board.run(CAPACITY + "import array, uctypes\nstale = array.array('L', [0])\nlarge = bytearray(70_000)")
    board.run("address = uctypes.addressof(large) + 1\nlarge = None")
    let_go(board)
    board.run("stale[0] = address - 1\nhold(120_000)")
    assert board.value("gc.mem_alloc()") > 110_000


def test_garbage_makes_the_heap_collect_and_not_grow(bench):
    cluster, board = bench.repls("esp32")
    board.run(CAPACITY + "import time")
    start = board.value(SYSTEM)
    board.run("for _ in range(1000):\n bytearray(1000)\n esp32.idf_heap_info(esp32.HEAP_DATA)")
    assert board.value(SYSTEM) == start and cluster.statistics()[0].collections > 15


def test_capacity_follows_what_the_program_holds_and_all_of_it_can_be_had(bench):
    _cluster, board = bench.repls("esp32-s3")
    board.radio_on()
    board.run(CAPACITY)
    start = board.value("capacity()")
    for _ in range(5):
        before, allocated = board.value("capacity(), gc.mem_alloc()")
        board.run(f"hold({start // 5})")
        after, now_allocated = board.value("capacity(), gc.mem_alloc()")
        assert before - after == pytest.approx(start // 5, abs=0.08 * start // 5 + hidden(board))
        assert before - after == pytest.approx(now_allocated - allocated, abs=2500)  # an area has tables
    assert board.error("hold(40_000)").startswith("MemoryError")


def test_pythons_heap_grows_by_taking_the_systems_largest_block(bench):
    _cluster, board = bench.repls("esp32-s3")
    board.radio_on()
    board.run(CAPACITY)
    largest = "max(area[2] for area in esp32.idf_heap_info(esp32.HEAP_DATA))"
    before = board.value(largest)
    board.run("hold(40_000)")
    assert board.value(largest) == before
    board.run("hold(40_000)")
    assert board.value(largest) < before / 2


@pytest.mark.parametrize(("name", "fits"), [("esp32-s3", False), ("esp32-s3-psram", True)])
def test_one_large_allocation_needs_psram(bench, name, fits):
    _cluster, board = bench.repls(name)
    board.radio_on()
    assert board.error("whole = bytearray(140_000)").startswith("MemoryError") != fits
    board.run("pieces = [bytearray(4000) for _ in range(25)]")


def test_a_program_that_takes_the_reserve_goes_deaf(bench):
    cluster, sender, board = bench.repls("2xesp32-c3")
    sender.radio_on(cluster.macs[1])
    board.radio_on()
    board.run(CAPACITY + "import time")

    def heard():
        board.run("time.sleep_ms(30)")
        assert sender.value(f"e.send({cluster.macs[1]!r}, b'x')")
        return board.value("e.recv(0)[1]") == b"x"

    board.run("hold(capacity() - 4000)")
    assert heard()
    board.run(f"hold({10_000 + hidden(board)})")
    assert not heard()
    let_go(board)
    assert heard()


def test_an_area_with_no_block_left_stops_no_board(bench):
    _cluster, board = bench.repls("esp32-c3")
    board.run("import gc, struct\nheld = None")
    board.run("for _ in range(25_000 // struct.calcsize('P')):\n held = (held,)\n gc.collect()")
    assert board.value("gc.mem_alloc()") > 100_000


def test_wifi_needs_memory_to_start(bench):
    _cluster, board = bench.repls("esp32-c3")
    board.run(CAPACITY + f"hold({80_000 + hidden(board)})")
    assert board.error("import network; network.WLAN()") == "OSError: WiFi Out of Memory"


def test_wifi_keeps_its_memory_over_a_soft_reset(bench):
    _cluster, board = bench.repls("esp32-c3")
    board.run(CAPACITY)
    assert board.value("capacity()") > 75_000 + 45_000
    board.radio_on()
    board.transport.enter_raw_repl(soft_reset=True)
    board.run(CAPACITY)
    assert 72_000 < board.value("capacity()") < 75_200


@pytest.mark.parametrize("kind", ["OSError", "RuntimeError"])
def test_wifi_can_refuse_to_start(bench64, kind):
    _cluster, board = bench64.repls(quirks={0: Quirks(wifi_error=kind)})
    assert board.error("import network; network.WLAN()").startswith(kind)


def test_a_polling_loop_makes_no_garbage(bench):
    cluster, board, other = bench.repls("2xesp32-s3", wiring=[(0, 4, 0, 5)], faults=Faults(0.1, 0.1))
    board.radio_on(cluster.macs[1], b"\xff" * 6)
    other.radio_on(cluster.macs[0])
    other.transport.exec_raw_no_follow("for mac, message in e: e.send(mac, message)")
    board.run(f"""
        import gc, machine, select, sys, time
        uart = machine.UART(1, 921600, tx=4, rx=5, rxbuf=1024)
        poller = select.poll()
        poller.register(sys.stdin, select.POLLIN)
        into, frame, byte = [None, bytearray(1470)], memoryview(bytearray(170)), bytearray(1)
        def loop(turns):
            gc.collect()
            before = gc.mem_alloc()
            for _ in range(turns):
                start = time.ticks_us()
                for _ in poller.ipoll(0):
                    sys.stdin.buffer.readinto(byte)
                e.send({cluster.macs[1]!r}, frame, False)
                uart.write(frame)
                while uart.any():
                    uart.readinto(frame)
                sys.stdout.buffer.write(b" ")
                if not e.recvinto(into, 0):
                    machine.idle()
                time.ticks_diff(time.ticks_ms(), start)
            return gc.mem_alloc() - before
        while into[0] is None:
            loop(5)
    """)
    board.transport.exec_raw_no_follow("print(loop(200), e.stats()[3])")
    board.serial.write(b"x" * 100)
    garbage, received = map(int, board.transport.follow(10)[0].split())
    assert garbage == 0 and received > 20
