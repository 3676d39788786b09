import ast
import os
import signal
import threading
import time

import pytest

from espflock.devices.firmware import firmware_files, tier_of
from espflock.devices.profiles import profile
from espflock.devices.speeds import console_seconds
from espflock.models.kernel_costs import Call, instructions
from espflock.sim.hardware import mac_address
from tests.sim.conftest import RADIO_ON

# Every board begins at the same paced moment, and prints one value.
START = """
import machine, sys, time
me = {macs!r}.index(machine.unique_id())
macs = {macs!r}
{setup}
sys.stdin.buffer.read(1)
start = time.ticks_us()
def elapsed():
    return time.ticks_diff(time.ticks_us(), start)
def report(*values):
    print("=", values)
"""
UART = "uart = machine.UART(1, 100_000, tx=4, rx=5, rxbuf=4096, txbuf=512, timeout=1000, timeout_char=2)"


def reports(bench, spec, main, setup="", files=None, meanwhile=lambda cluster: None, **options):

    macs = [mac_address(index, 0) for index in range(3)]
    source = START.format(macs=macs, setup=setup) + main
    cluster = bench.start(spec, files={**(files or {}), "/main.py": source.encode()}, paced=True, **options)
    ports = [bench.open(port) for port in cluster.ports]
    begun = cluster.wait(0)[0]
    while cluster.wait(0.5)[0] < begun + 0.5:
        pass
    meanwhile(cluster)
    for port in ports:
        port.reset_input_buffer()
        port.write(b"!")
    heard = [b""] * len(ports)
    while not all(b">>> " in text for text in heard):
        assert cluster.wait(1)[0] < begun + 60, heard
        heard = [text + port.read(port.in_waiting) for text, port in zip(heard, ports, strict=True)]
    assert all(b"= " in text for text in heard), heard
    return [ast.literal_eval(text.partition(b"= ")[2].splitlines()[0].decode()) for text in heard]


def near(microseconds):
    return pytest.approx(microseconds, abs=30)


@pytest.mark.parametrize(("name", "psram_us"), [("esp32-s3-psram", 2048 / 60), ("esp32-c3", 0)])
def test_a_kernel_call_costs_its_instructions_the_call_and_its_weights(bench64, name, psram_us):

    files = dict(firmware_files(bench64.interpreter.architecture))
    setup = "from flock.kernels.products import product\nw, t, out = (bytearray(2048) for _ in 'wto')"
    main = "for piece in (w, w, t, t) * 25: product(piece, t, out, w, 0, 32, 64)\nreport(elapsed())"
    [(spent,)] = reports(bench64, name, main, setup, files)
    chip = profile(name)
    cycles = 1.3 * instructions(Call("product", 64, 32), chip.architecture, tier_of(chip)) + 21 * 240
    # Every second call finds its piece in the cache.
    assert spent == pytest.approx(100 * cycles / chip.clock_mhz + 50 * psram_us, rel=0.01)


def test_a_wire_takes_its_baud_rate_and_a_full_buffer_holds_the_sender(bench):
    main = """
if me == 0:
    uart.write(bytes(200))
    first = elapsed()
    for _ in range(4):
        uart.write(bytes(200))
    report(first, elapsed())
else:
    uart.read(200)
    first = elapsed()
    uart.read(800)
    report(first, elapsed())
"""
    sender, hearer = reports(bench, "2xesp32-s3", main, UART, wiring=[(0, 4, 1, 5)])
    # A byte takes 100 us, a frame 480 us at each end, and the driver waits 2 bytes. 640 bytes may queue.
    assert sender == (near(480), near(480 + 100 * (1000 - 640)))
    assert hearer == (near(480 + 20_000 + 200 + 490), near(480 + 100_000 + 200 + 490))


def test_a_long_write_is_one_frame_and_its_further_bytes(bench64):
    main = """
if me == 0:
    uart.write(bytes(555))
report(elapsed())
"""
    sender, _ = reports(bench64, "2xesp32-s3", main, UART, wiring=[(0, 4, 1, 5)])
    assert sender == (near(480 + 300 * 0.28),)


RACE = """
if me:
    e.config(rate=RATES[me])
    e.add_peer(macs[0])
    e.send(macs[0], bytes(172), False)
    report(elapsed())
else:
    e.recv(); e.recv()
    report(elapsed())
"""


@pytest.mark.parametrize(
    ("rates", "last_us"), [((0, 0), 650 + 2 * 6880 + 650), ((9, 9), 650 + 350 + 2 * 650)]
)
def test_radios_share_the_air_at_their_own_rates(bench, rates, last_us):
    found = reports(bench, "3xesp32-s3", RACE, f"{RADIO_ON}\nRATES = {(0, *rates)}")
    assert found == [(near(last_us),), (near(650),), (near(650),)]


def test_a_pc_that_stalls_changes_no_time(bench64):
    def stall(cluster):
        group = cluster._pool.pid
        os.killpg(group, signal.SIGSTOP)
        threading.Timer(0.5, os.killpg, (group, signal.SIGCONT)).start()

    slow = "for _ in range(3_000_000 * me): pass\n"  # the PC's time, which no chip is charged for
    found = reports(bench64, "3xesp32-s3", slow + RACE, f"{RADIO_ON}\nRATES = 0, 0, 0", meanwhile=stall)
    assert found[0] == (near(650 + 2 * 6880 + 650),)


def test_flash_and_the_console_take_their_time(bench64):
    main = """
with open("big", "wb") as file:
    file.write(bytes(40_000))
written = elapsed()
sys.stdout.buffer.write(b"x" * 448)
report(written, elapsed() - written)
"""
    [(flash, console)] = reports(bench64, "esp32-s3", main)
    least = 10 * 45_000 + 40_000 / 256 * 700
    assert least < flash < least + 2 * 45_000  # littlefs also writes its directory
    assert console == near(850 + (448 - 128) * 0.75 / 8000 * 1e6)


def test_reading_the_flash_and_collecting_take_their_time(bench64):
    main = """
def timed(work):
    before = elapsed()
    work()
    return elapsed() - before
def read():
    with open("big", "rb") as file:
        while file.readinto(piece):
            pass
def litter():
    for _ in range(2000):
        bytearray(1000)
        poller.ipoll(0)
piece, weights = bytearray(1000), [bytearray(10_000) for _ in range(100)]
report(timed(read), timed(gc.collect), timed(gc.mem_free), timed(litter))
"""
    setup = "import gc, select\npoller = select.poll()\npoller.register(sys.stdin, select.POLLIN)"
    [(read, collect, walk, litter)] = reports(
        bench64, "esp32-s3-psram", main, setup, {"/big": bytes(128_000)}
    )
    assert 1000 * 100 < read < 2000 * 100  # littlefs also follows each block's pointers
    assert collect == pytest.approx(50_000, rel=0.1)
    assert 77_000 / 8 < walk < 77_000 / 3
    assert litter >= collect  # a collection that no program asked for


def test_time_waits_for_the_host_and_outlasts_a_kill_and_a_reset(bench64):
    cluster = bench64.start("2xesp32-s3", main="import machine\nwhile True: machine.idle()", paced=True)
    first = cluster.wait(0)[0]
    time.sleep(0.1)
    assert cluster.wait(2) == (pytest.approx(first + 2), 0)
    port = bench64.open(cluster.ports[1])
    cluster.kill(0)
    cluster.reset(1)
    now, count = cluster.wait(2)
    assert now == pytest.approx(first + 2.051) and b"rst:" in port.read(count)
    cluster.wait(0.5)
    port.write(b"\x03")
    while cluster.wait(0.5)[1]:
        pass
    assert b"KeyboardInterrupt" in port.read_until(b">>> ")


def test_a_collection_that_closes_written_files_keeps_every_live_object(bench64):
    main = """
live = [[number] for number in range(50)]
for _ in range(3):
    files = [open("/%d" % number, "wb") for number in range(4)]
    for number in range(4): files[number].write(b"abc")
    for _ in range(400): bytearray(500)
    files[:] = [None] * 4
    gc.mem_free()
for _ in range(4000): bytearray(20)
report(sum(number for number, in live))
"""
    assert reports(bench64, "esp32", main, "import gc") == [(1225,)]


def test_what_the_host_writes_at_one_moment_arrives_as_one_whatever_the_pcs_timing(bench64):
    main = "import sys\nsys.stdin.buffer.read(1)\nprint('the first byte')"
    cluster = bench64.start("esp32", main=main, paced=True)
    port = bench64.open(cluster.ports[0])
    begun = cluster.wait(0)[0]
    while (now := cluster.wait(0.5)[0]) < begun + 0.5:
        pass
    port.write(bytes(80))
    time.sleep(0.05)  # the pool reads those meanwhile
    port.write(bytes(80))
    assert cluster.wait(1)[0] - now > console_seconds(160)
