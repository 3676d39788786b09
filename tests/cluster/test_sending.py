import random
import threading
import time
from unittest import mock

import pytest

from espflock import api
from espflock.cluster import discovery
from espflock.cluster.cluster import Cluster
from espflock.cluster.connection import connect
from espflock.cluster.loading import key_of, upload
from espflock.cluster.upload_costs import upload_seconds
from espflock.devices.console import Console, pieces_of
from espflock.devices.ports import Port
from espflock.devices.profiles import parse_boards
from espflock.devices.stored import PART
from espflock.progress import Observer
from flockcore import frames, lines

STAGES = "/espflock/stages/"


class Killed(BaseException):
    pass


class Counter(Observer):
    """Calls `action` once it has counted `limit` bytes."""

    def __init__(self, limit=0, action=None):
        self.total = self.done = 0
        self.limit, self.action = limit, action

    def phase(self, name, total=None, unit=""):
        self.total = total or self.total

    def advance(self, count, loss=None):
        self.done += count
        if self.action and self.done >= self.limit:
            action, self.action = self.action, None
            action()


def give(cluster, boards, shares):
    """The boards get their files in the order of their MACs."""
    cluster.boards = sorted(boards, key=lambda board: board.mac)
    return upload(cluster, dict(zip(cluster.boards, shares, strict=True)), {board: [] for board in boards})


def files(seed, *sizes):
    return [random.Random(seed + size).randbytes(size) for size in sizes]


@pytest.mark.parametrize("size", [0, 70, 76, 77, frames.LONG_FRAME - frames.HEADER])
def test_runs_fit_a_boards_ring_and_are_a_comment_to_a_repl(size):
    frame = frames.build(frames.FIRST | frames.LAST, 1, 2, files(0, size)[0])
    pieces = pieces_of(frame, in_runs=True)
    assert max(map(len, pieces)) <= lines.PIECE and len(pieces) <= lines.MAX_RUNS
    for line in (b"".join(pieces), *pieces_of(frame, in_runs=True, holds_back=True)):
        assert bytes(byte for byte in line if byte < 128) == lines.encode_line(lines.TO_BOARD, frame)


def test_a_native_port_that_holds_a_write_back_does_not_stop_the_others():
    taken, written = threading.Event(), []
    port = mock.Mock(in_waiting=0, read=lambda _: time.sleep(0.01) or b"")
    port.write = lambda data: written.append(taken.wait(60) and data)
    console = Console("loop://", print, port)
    console.device, console.holds_back = Port("loop://", (0x303A, 0x4001)), True
    console.write(b"one")
    console.write(b"two")
    assert not written
    taken.set()
    console.close()
    assert written == [b"one", b"two"]


def test_an_upload_that_is_killed_ten_times_sends_little_twice():
    rng, shares = random.Random(16), [files(1, 500_000, 300_000), files(2, 700_000, 20_000)]
    size = sum(len(file) for share in shares for file in share)
    with api.virtual_boards(
        api.Where("2xesp32-s3-psram", paced=True)
    ) as boards:  # so no busy PC causes resends

        def die():
            raise Killed

        def run(observer):
            with Cluster(boards.ports, observer, boards.wait) as cluster:
                return give(cluster, discovery.discover(cluster, 2), shares)

        def cut_power():
            for board in range(2):
                boards.reset(board, "power")
            die()

        for kill in [die, cut_power] * 5:
            with pytest.raises(Killed):
                run(Counter(rng.randrange(size // 8), kill))
        run(last := Counter())
        assert last.done == last.total < size * 0.6
        assert sum(run(Counter()).values()) == 0
        sent = sum(board.console_bytes_in for board in boards.statistics()) * 3 / 4  # base64
    assert size < sent < 1.1 * size


@pytest.mark.parametrize(("profile", "damage"), [("esp32", b""), ("esp32-c3", b"!")])
def test_a_part_is_kept_only_if_it_is_the_start_of_its_file(profile, damage):
    [file] = files(3, 30_000)
    stored = {STAGES + key_of(file) + PART: file[:20_000] + damage}
    with connect(api.Where(profile), counter := Counter(), stored) as (cluster, [board]):
        give(cluster, [board], [[file]])
        assert cluster.call(board, "inventory") == {key_of(file): len(file)}
        assert (board.gateway.console.bytes_sent > len(file)) == bool(damage)
    assert counter.done == counter.total == 10_000 - len(damage)


@pytest.mark.parametrize(
    ("spec", "faults", "size", "least_rate"),
    [
        ("esp32-s3-psram", None, 150_000, 30_000),
        ("esp32", None, 30_000, 6500),
        ("3xesp32-s3-psram", "usb=1", 60_000, 40_000),
    ],
)
def test_the_estimate_is_true_to_paced_boards(spec, faults, size, least_rate):
    profiles = parse_boards(spec)
    with connect(api.Where(spec, faults=faults, paced=True), Observer()) as (cluster, boards):
        started = cluster.seconds()
        give(cluster, boards, [files(seed, size) for seed in range(len(boards))])
        seconds = cluster.seconds() - started
    estimate = upload_seconds([(size, profile) for profile in profiles])["upload_one_port_s"]
    assert estimate == pytest.approx(seconds, rel=0.15)
    assert size * len(boards) / seconds > least_rate
