"""Each fault does to boards what its name says."""

import pytest

from espflock.sim.faults import parse_faults

SENT = list(range(40))
IDLING = """
    import machine, sys
    class Firmware:
        CALLS = {"load": None}
    sys.modules["flock.calls"] = Firmware
    machine.idle()
"""


def received(bench, link, spec):
    """The bytes that board 1 gets when board 0 sends SENT, one in each frame."""
    cluster, sender, hearer = bench.repls("2xesp32-s3", wiring=[(0, 4, 1, 5)], faults=parse_faults(spec))
    for board in (sender, hearer):
        board.run("import machine, time; uart = machine.UART(1, 921600, tx=4, rx=5)")
        board.radio_on(cluster.macs[1])
    hearer.run("e.active(False); e.config(rxbuf=4000); e.active(True)")
    send = "uart.write(frame)" if link == "uart" else f"e.send({cluster.macs[1]!r}, frame)"
    sender.run(f"for number in {SENT}:\n frame = bytes([number])\n {send}")
    read = "uart.read(1)" if link == "uart" else "e.recv(0)[1]"
    hearer.run(f"time.sleep_ms(400)\ngot = []\nwhile frame := {read}: got.append(frame[0])")
    return hearer.value("got")


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_frames_come_twice_out_of_order_late_or_never(bench64, link):
    twice = received(bench64, link, "duplicate=0.3")
    assert set(twice) == set(SENT) and 44 < len(twice) < 62
    shuffled = received(bench64, link, "reorder=0.5")
    assert shuffled != SENT and sorted(shuffled) == SENT
    assert received(bench64, link, "delay=20") == SENT
    assert received(bench64, link, "delay=10000") == []
    assert received(bench64, link, "partition=1") == []


@pytest.mark.parametrize("fault", ["loss", "duplicate"])  # together, a copy's delay decides which is lost
def test_a_seed_repeats_the_draws(bench64, fault):
    first, again, other = (
        sorted(received(bench64, "espnow", f"{fault}=0.3,seed={seed}")) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_power_cut_leaves_a_torn_block_and_the_old_file(bench):
    cluster, board = bench.repls(files={"/file": b"old"}, faults=parse_faults("powercut=0"))
    board.run(IDLING)
    board.transport.exec_raw_no_follow("with open('/file', 'r+b') as file: file.write(b'A' * 3000)")
    bench.until(cluster.struck)
    image = (cluster.medium.folder / "flash-0").read_bytes()
    torn = image[image.index(b"A" * 100) :].lstrip(b"A")
    assert b"A" * 600 not in image and torn.startswith(b"\xf1\xff\xff")
    assert cluster.statistics()[0].resets == ("power",)
    board.serial.read_until(b">>> ")
    board.transport.enter_raw_repl(soft_reset=False)
    assert board.value("open('/file').read()") == "old"


def test_a_pulled_cable_returns_under_the_same_name(bench64):
    cluster = bench64.start("3xesp32-s3", faults=parse_faults("usb=2,unplug=0:0.3,unplug=1"))
    bench64.until(lambda: cluster.ports[0])
    assert cluster.ports == [str(cluster.medium.folder / "port-0"), ""]
    assert bench64.connect(cluster.ports[0]).value("1 + 1") == 2
    assert [each.resets for each in cluster.statistics()] == [("power",), (), ()]
