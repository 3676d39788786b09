"""Other clusters, noise and recordings on the same channel change nothing, and learn nothing."""

import base64
import contextlib
import random
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.devices.network import Network
from espflock.models.catalog import load_model
from espflock.models.quantise import quantise
from espflock.sim.medium import BROADCAST, Frame, shared_medium
from flockcore import frames
from tests.rig import MODEL, Script, boards_with, boot_py, name_of, reference_tokens, until, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

KEY = bytes.fromhex("8f3a61c2d94b07e5a1b6c8d2e3f40517")
CHANNEL = Network(KEY).channel
BOARDS = "2xesp32"
JUNK = 10_000
TOKENS = 2000
# As modespnow.c does, this locks the table of senders after each change.
LOCKED_TABLE = boot_py("""
    import espnow, struct, uctypes
    table, receive = espnow.ESPNow.peers_table, espnow.ESPNow.recvinto
    flags = uctypes.bytearray_at(id(table) + struct.calcsize("P"), 1)
    def locking(self, into, timeout):
        flags[0] &= ~2
        length = receive(self, into, timeout)
        flags[0] |= 2
        return length
    espnow.ESPNow.recvinto = locking
    flags[0] |= 2
    try:
        table.clear()
        raise AssertionError("that bit is not the lock")
    except TypeError:
        pass
""")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    val = folder / "val.txt"
    val.write_text(SHIP_LOG_HELD_OUT.read_text().splitlines()[0])

    def run(where, tokens=TOKENS, seed=0, observer=None):
        options = {"val": val, "tokens": tokens, "seed": seed, "runs": folder, "observer": observer}
        return api.train(MODEL, SHIP_LOG, where=where, **options)

    return run


@pytest.fixture(scope="module")
def reference_hash(train):
    return train(Where(reference=True))["adapter_sha256"]


@pytest.fixture(scope="module")
def earlier_air(train):
    """The same boards with the same key, before they were erased. So their boot counts were higher."""
    with (
        shared_medium() as medium,
        medium.listen() as air,
        boards_with(BOARDS, key=KEY, medium=medium) as boards,
    ):
        train(Where(ports=boards.ports[:1]), tokens=100, seed=1)
        boards.reset(0)
        boards.reset(1)
        train(Where(ports=boards.ports[1:]), tokens=100, seed=2)
    return air


def junk(rng, members, recordings):
    """Random, truncated or replayed."""
    recorded = rng.choice(rng.choice(recordings))
    kind = rng.randrange(6)
    if kind < 2:
        source = rng.choice(members) if kind else rng.randbytes(6)
        size = 1470 if rng.random() < 0.1 else rng.randrange(1, 251)
        return Frame(source, rng.choice([*members, BROADCAST]), rng.randbytes(size), CHANNEL)
    if kind == 2:
        return replace(recorded, payload=recorded.payload[: rng.randrange(1, len(recorded.payload))])
    return replace(recorded, destination=BROADCAST) if kind == 3 else recorded


@contextlib.contextmanager
def neighbours_training(medium, folder):
    with api.virtual_boards(Where(BOARDS, faults="slow=0+1x5"), medium=medium, seed=7) as others:
        ports = [word for port in others.ports for word in ("--port", port)]
        (folder / "val.txt").write_text("Ship log.")
        options = ["--tokens=1000000", "--val=val.txt", "--patience=0", *ports]
        command = [sys.executable, "-m", "espflock", "train", MODEL, SHIP_LOG, *options]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as run:
            try:
                assert "Training\n" in run.stderr
                yield others
                assert run.poll() is None
            finally:
                run.kill()


@pytest.fixture
def room(tmp_path):
    with shared_medium() as medium, neighbours_training(medium, tmp_path) as others:
        yield medium, others


@pytest.mark.parametrize("ports", [2, 1], ids=["all on ports", "one on a port"])
def test_neighbours_and_junk_change_nothing(train, reference_hash, earlier_air, room, ports):
    medium, others = room
    rng = random.Random(ports)
    with boards_with(BOARDS, key=KEY, medium=medium) as boards, medium.listen() as air:
        until(lambda: any(frame.source in boards.macs for frame in air))
        ours, looked_at, sent = [], 0, 0

        def inject(count):
            nonlocal looked_at, sent
            latest, looked_at = air[looked_at:], len(air)
            ours.extend(frame for frame in latest if frame.source in boards.macs)
            for _ in range(count):
                medium.inject(junk(rng, boards.macs, [earlier_air, ours, ours[-20:]]))
            sent += count

        class Jammer(Script):
            """Junk in every phase, and most of it spread over the training."""

            def boards(self, statuses):
                inject(10)

            def advance(self, count, loss=None):
                for _ in range(0 if loss is None else count):
                    inject(JUNK // TOKENS)
                    time.sleep(0.0005)  # or most would be dropped unread, from a full ring

        for frame in earlier_air:  # the first that the host hears of each board is a recording
            if frame.destination == BROADCAST:
                medium.inject(frame)
        neighbours_before = sum(board.radio_frames_sent for board in others.statistics())
        result = train(Where(ports=boards.ports[:ports]), observer=Jammer())
        statistics = boards.statistics()

    assert result["adapter_sha256"] == reference_hash
    assert {board["mac"] for board in result["boards"]} == {name_of(boards, 0), name_of(boards, 1)}
    assert not any(board.resets for board in statistics + others.statistics())
    assert sent >= JUNK
    assert sum(board["damaged"] for board in result["boards"]) > JUNK / 5  # the junk was read
    assert sum(board.radio_frames_sent for board in others.statistics()) > neighbours_before + 500


def test_a_crowd_of_strangers_takes_no_memory_from_a_full_board(micropython, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython))
    rng = random.Random(0)
    with boards_with(BOARDS, {0: LOCKED_TABLE, 1: LOCKED_TABLE}) as boards:
        before = write(boards.ports)
        for _ in range(500):
            boards.medium.inject(Frame(rng.randbytes(6), BROADCAST, rng.randbytes(40), CHANNEL))
            time.sleep(0.001)
        after = write(boards.ports)
    assert after["tokens"] == reference_tokens()
    for quiet, crowded in zip(before["boards"], after["boards"], strict=True):
        assert crowded["damaged"] > 100
        assert quiet["free"] - crowded["free"] < 2000, (quiet["free"], crowded["free"], crowded["damaged"])


def test_no_plaintext_is_on_the_air(earlier_air):
    """Calls, replies, heartbeats and weights all crossed the radio."""
    payloads = [frame.payload for frame in earlier_air]
    macs = {frame.source for frame in earlier_air}
    stages = [stage.blob() for stage in quantise(load_model(MODEL, None).llama).stages]
    assert sum(map(len, payloads)) > sum(map(len, stages)) / 2
    addresses = [frames.address_of(mac).to_bytes(3, "little") for mac in macs]
    secrets = [KEY, b'["train"', b'["load"', b"installed", *macs]
    secrets += [address + b"\xff\xff\xff" for address in addresses] + [b"".join(addresses)]
    air = b"".join(payloads)
    assert not [secret for secret in secrets if secret in air]
    on_air = {air[at : at + 8] for at in range(len(air) - 8)}
    assert on_air.isdisjoint(stage[at : at + 8] for stage in stages for at in range(0, len(stage) - 8, 8))
    nonces = [(frame.source, frame.payload[:7]) for frame in earlier_air]
    assert len(set(nonces)) == len(nonces)


def test_the_key_is_in_no_output_log_or_record(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "home"))
    with boards_with(BOARDS, key=KEY) as boards:
        port = ["--port", boards.ports[0]]
        assert main(["discover", "--json", *port]) == 0
        assert main(["train", MODEL, str(SHIP_LOG), "--tokens", "64", "--json", *port]) == 0
        restart = threading.Timer(0.2, boards.reset, [0])
        restart.start()
        assert main(["monitor", "--seconds", "1.5", "--heartbeats", "--log", "log", "--json", *port]) == 0
        restart.join()
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    everything = b"".join(written) + "".join(capsys.readouterr()).encode() + repr(Network(KEY)).encode()
    assert all(trace in everything for trace in (b"adapter_sha256", b"ESP-ROM", b"capacity"))
    forms = [KEY, KEY.hex().encode(), KEY.hex(":").encode(), repr(KEY)[2:-1].encode(), base64.b64encode(KEY)]
    assert not [form for form in forms if form[:12].lower() in everything.lower()]
