import pytest

from espflock.sim.faults import Faults, Quirks
from espflock.sim.medium import BROADCAST, Frame, shared_medium

STRANGER = b"\x02other"
DRAIN = "[e.recv(0)[1] for _ in range(1000) if e.any()]"


def test_frames_reach_only_those_addressed_on_the_channel(bench):
    cluster, a, b, c = bench.repls("3xesp32-s3")
    a.radio_on(*cluster.macs[1:], BROADCAST)
    b.radio_on()
    c.radio_on()
    assert a.value("sta.config('mac')") == cluster.macs[0]
    assert a.value(f"e.send({cluster.macs[1]!r}, 'one'), e.send({BROADCAST!r}, b'all'), e.send(b'peers')")
    assert b.value("e.recv(0)") == [cluster.macs[0], b"one"]
    assert b.value(DRAIN) == c.value(DRAIN) == [b"all", b"peers"]
    assert a.value("e.recv(20)") == (None, None)

    c.run("sta.config(channel=6)")
    to_c = f"e.send({cluster.macs[2]!r}, b'x'"
    assert a.value(f"{to_c}), {to_c}, False), e.send({BROADCAST!r}, b'x')") == (False, True, True)
    assert c.value(DRAIN) == []
    assert a.value("e.stats()") == (7, 7, 2, 0, 0)
    assert cluster.statistics()[0].radio_bytes_sent == 19


def test_a_radio_acknowledges_with_no_program_listening_until_it_loses_power(bench):
    cluster, a, b = bench.repls("2xesp32-s3")
    a.radio_on(cluster.macs[1])
    send = f"e.send({cluster.macs[1]!r}, b'old')"
    assert not a.value(send)
    b.radio_on()
    b.transport.enter_raw_repl(soft_reset=True)
    assert a.value(send)
    b.radio_on()
    assert b.value(DRAIN) == []
    cluster.kill(1)
    assert not a.value(send)


@pytest.mark.parametrize(
    ("rxbuf", "length", "held"),
    [(2968, 1470, 1), (2968, 250, 11), (1142, 100, 10), (1141, 100, 9), (65535, 170, 300)],
)
def test_a_full_ring_drops_frames_that_the_sender_thinks_delivered(bench, rxbuf, length, held):
    cluster, a, b = bench.repls("2xesp32-s3-psram", quirks={1: Quirks(max_data_len=1470)})
    a.radio_on(cluster.macs[1])
    b.radio_on()
    assert b.value("e.config('rxbuf')") == 2968
    b.run(f"e.active(False); e.config(rxbuf={rxbuf}); e.active(True)")
    assert a.value(f"all([e.send({cluster.macs[1]!r}, bytes({length})) for _ in range(300)])")
    assert b.value(f"len({DRAIN})") == held


@pytest.mark.parametrize("poor", [0, 1])
def test_unicast_frames_above_the_highest_rate_of_either_end_fail(bench, poor):
    cluster, a, b = bench.repls("2xesp32-s3", quirks={poor: Quirks(highest_rate=6)})
    a.radio_on(cluster.macs[1], BROADCAST)
    b.radio_on()
    for rate, carried in (("24M", False), ("6M", True)):
        a.run(f"e.config(rate=espnow.RATE_{rate}); e.send({BROADCAST!r}, b'all')")
        assert a.value(f"e.send({cluster.macs[1]!r}, b'one')") == carried
        assert b.value(DRAIN) == [b"all"] + [b"one"] * carried
    assert a.value("e.stats()[2]") == 1


def test_odd_boards_take_250_bytes_and_even_ones_1470(bench):
    cluster, a, b = bench.repls("2xesp32-s3")
    a.radio_on(cluster.macs[1])
    b.radio_on(cluster.macs[0])
    assert (a.value("espnow.MAX_DATA_LEN"), b.value("espnow.MAX_DATA_LEN")) == (1470, 250)
    assert a.value("e.send(bytes(251)), e.send(bytes(250))") == (True, True)
    assert b.value(DRAIN) == [bytes(250)]
    assert a.error("e.send(bytes(1471))") == b.error("e.send(bytes(251))")
    assert b.error("e.send(bytes(251))") == "OSError: (-12390, 'ESP_ERR_ESPNOW_ARG')"


def test_recvinto_resizes_a_bytearray_and_empties_the_ring_if_it_is_too_small(bench):
    cluster, board = bench.repls()
    board.radio_on()
    board.run("into = [None, bytearray(100), None, None]")
    for payload in (b"abc", b"d" * 100, b"e" * 101, b"lost"):
        cluster.medium.inject(Frame(STRANGER, cluster.macs[0], payload))
    assert board.value("e.recvinto(into, 0), into[0], bytes(into[1])") == (3, STRANGER, b"abc")
    assert board.value("e.recvinto(into, 0), bytes(into[1])") == (100, b"d" * 100)
    assert board.error("e.recvinto(into, 0)") == "ValueError: ESPNow.recv(): buffer error"
    assert board.value("e.recvinto(into, 0), list(e.peers_table)") == (0, [STRANGER])


def test_peer_limits_and_errors(bench):
    _cluster, board = bench.repls()
    assert (
        board.error("import espnow; espnow.ESPNow().any()") == "OSError: (-12389, 'ESP_ERR_ESPNOW_NOT_INIT')"
    )
    board.radio_on(BROADCAST)
    assert "NOT_FOUND" in board.error("e.send(b'nobody', b'x')")
    assert "EXIST" in board.error(f"e.add_peer({BROADCAST!r})")
    assert board.error("e.add_peer(b'short')") == "ValueError: invalid buffer length"
    assert board.error("e.send(b'short', b'x')") == "ValueError: invalid buffer length"
    assert board.error(f"e.send({BROADCAST!r}, b'x', sync=False)").startswith("TypeError")
    assert "FULL" in board.error("for i in range(7): e.add_peer(b'keyed%d' % i, bytes(16))")
    assert "FULL" in board.error("for i in range(14): e.add_peer(b'peer%02d' % i)")
    assert board.value("e.peer_count(), len(e.get_peers())") == ((20, 6), 19)
    board.run("e.del_peer(b'peer00'); e.add_peer(b'peer99'); e.mod_peer(b'peer99', channel=3)")
    assert "CHAN" in board.error("e.send(b'peer99', b'x')")
    board.run("sta.active(False)")
    assert "ESPNOW_IF" in board.error("e.send(b'peer01', b'x')")
    assert board.error("sta.config(channel=3)") == "OSError: Wifi Not Started"


def test_a_frame_wakes_poll_and_the_callback(bench):
    cluster, board = bench.repls()
    board.radio_on()
    board.run("import select, time; poller = select.poll(); poller.register(e, 1); got = []")
    assert board.value("poller.poll(0)") == []
    cluster.medium.inject(Frame(STRANGER, BROADCAST, b"a"))
    assert board.value("poller.poll(1000)[0][1], e.recv()[1]") == (1, b"a")
    board.run("e.irq(lambda e: got.append(e.recv(0)[1]))")
    cluster.medium.inject(Frame(STRANGER, BROADCAST, b"b"))
    board.run("time.sleep_ms(20)")
    assert board.value("got") == [b"b"]


def test_the_rate_call_raises_on_a_c6_and_with_the_quirk(bench64):
    cluster, *boards = bench64.repls("2xesp32-c3,esp32-c6", quirks={1: Quirks(rate_fails=True)})
    for board in boards:
        board.radio_on()
    errors = [board.error("e.config(rate=espnow.RATE_24M)") for board in boards]
    assert [error.rpartition(" ")[2] for error in errors] == ["", "ESP_FAIL", "ESP_FAIL"]
    assert [board.radio_rate for board in cluster.statistics()] == [9, 0, 0]


def test_clusters_share_a_medium_only_when_told(bench64):
    with shared_medium() as air, air.listen() as heard:
        ours, a = bench64.repls(medium=air, seed=1)
        _theirs, b = bench64.repls(medium=air, seed=2)
        _, elsewhere = bench64.repls(seed=3)
        for board in (a, b, elsewhere):
            board.radio_on(BROADCAST, STRANGER)
        assert a.value(f"e.send({BROADCAST!r}, b'all'), e.send({STRANGER!r}, b'one')") == (True, False)
        assert (b.value(DRAIN), elsewhere.value(DRAIN)) == ([b"all"], [])
        bench64.until(lambda: len(heard) == 2)
        assert heard == [Frame(ours.macs[0], BROADCAST, b"all"), Frame(ours.macs[0], STRANGER, b"one")]
        air.inject(heard[0])
        assert b.value("e.recv(0)") == [ours.macs[0], b"all"]


def test_faults_lose_and_damage_their_share_and_a_seed_repeats_them(bench):
    def received(seed):
        cluster, board = bench.repls("esp32-s3-psram", faults=Faults(loss=0.2, corrupt=0.1), seed=seed)
        board.radio_on()
        board.run("e.active(False); e.config(rxbuf=60_000); e.active(True)")
        for _ in range(1000):
            cluster.medium.inject(Frame(STRANGER, BROADCAST, bytes(4)))
        frames = board.value(DRAIN)
        statistics = cluster.statistics()[0]
        assert statistics.frames_lost == 1000 - len(frames)
        assert statistics.frames_damaged == len(frames) - frames.count(bytes(4))
        assert 150 < statistics.frames_lost < 250 and 50 < statistics.frames_damaged < 110
        return frames

    assert received(1) == received(1) != received(2)


def test_a_radio_that_is_heard_only_at_low_power(bench64):
    cluster, a, b = bench64.repls("2xesp32-c3", quirks={0: Quirks(unheard_above_dbm=8.5)})
    a.radio_on(cluster.macs[1])
    b.radio_on()
    assert a.value("sta.config('txpower'), e.send(b'loud')") == (20, False)
    assert a.value("sta.config(txpower=8.5), e.send(b'soft')") == (None, True)
    assert b.value(DRAIN) == [b"soft"]


def test_full_power_can_brown_a_board_out(bench64):
    _cluster, board = bench64.repls(quirks={0: Quirks(brownout_above_dbm=15)})
    board.radio_on(BROADCAST)
    board.run(f"sta.config(txpower=15); e.send({BROADCAST!r}, b'x')")
    board.transport.exec_raw_no_follow(f"sta.config(txpower=20); e.send({BROADCAST!r}, b'x')")
    assert b"Brownout detector was triggered" in board.serial.read_until(b">>> ")
    board.transport.enter_raw_repl(soft_reset=False)
    assert board.value("__import__('machine').reset_cause()") == 1


@pytest.mark.parametrize(("gap_ms", "browns_out"), [(0, True), (500, False)])
def test_a_weak_supply_cannot_start_two_radios_at_once(bench64, gap_ms, browns_out):
    cluster, *boards = bench64.repls("2xesp32", quirks=dict.fromkeys((0, 1), Quirks(weak_supply=True)))
    for i, board in enumerate(boards):
        board.transport.exec_raw_no_follow(
            f"import network, sys, time; sta = network.WLAN(); print(end='?'); sys.stdin.read(1)\n"
            f"time.sleep_ms({i * gap_ms}); sta.active(True); time.sleep_ms(200)"
        )
        board.serial.read(1)
    for board in boards:
        board.serial.write(b"g")
    for board in boards:
        board.serial.read_until(b">")
    assert any(board.resets == ("brownout",) for board in cluster.statistics()) == browns_out
