"""Streaming files to boards: through all ports at once, and on from where an earlier upload stopped."""

import json
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.gateway import Gateway
from espflock.devices.deployment import CLASSIFIER
from espflock.devices.stored import File, key_of
from flockcore import delivery, frames, messages
from flockcore.wire import FAST_BAUD

SLOWEST_READ_BYTES_PER_MS = 50  # of flash, that is still taken for life

_BLOCK = 4096
_SAVES = 128  # in a board's share, so that a power cut loses less than 1% of it
_MOST_UNSAVED_BLOCKS = 64
_READ_AT_ONCE = 32_000  # bytes. A board that reads back more pauses, and drops the frames that follow.
_SLOWEST_ERASE_MS = 500
_LOSSY = 32  # a sender's trouble, from which it sends each frame twice


@dataclass(frozen=True)
class Transfer:
    evict: list[str]
    send: dict[str, File]
    begun: dict[str, int]  # the bytes of those that an earlier upload has left

    @property
    def size(self) -> int:
        return sum(map(len, self.send.values())) - sum(self.begun.values())


def send(cluster: Cluster, transfers: Mapping[Board, Transfer], grace_ms: int) -> None:
    """The boards behind a port take turns, and one is served only when the port has nothing waiting."""
    busy = [board for board, transfer in transfers.items() if transfer.send]
    relays = {gateway: _relay_of(gateway) for gateway in {board.gateway for board in busy}}
    relaying = {relays[board.gateway] for board in busy if not board.on_usb and board.has_radio}
    # A deployed classifier answers only the calls of rounds.
    quickened = [each for each in relaying if each and (each.deployed or {}).get("kind") != CLASSIFIER]
    quickened *= cluster.fast_radio
    cluster.call_all("set_busy", True, boards=quickened)
    turns: dict[Gateway, deque[Iterator[int]]] = defaultdict(deque)
    for board in busy:
        relay = relays[board.gateway]
        is_fast = relay in quickened or (board.link == "uart" and board.gateway.baud >= FAST_BAUD)
        relayed = relay.about.get("longest", frames.MAX_FRAME) if relay and is_fast else frames.MAX_FRAME
        longest = frames.LONG_FRAME if relay and board.on_usb else relayed
        turns[board.gateway].append(_Upload(cluster, board, transfers[board], longest).steps())

    def serve(uploads: deque[Iterator[int]]) -> None:
        for _ in range(len(uploads)):
            steps = uploads.popleft()
            if (size := next(steps, None)) is not None:
                uploads.append(steps)
            if size:
                cluster.observer.advance(size)
                return

    def is_done() -> bool:
        for gateway, uploads in turns.items():
            if gateway.console.idle:
                serve(uploads)
        return not any(turns.values())

    cluster.wait(is_done, grace_ms)
    cluster.call_all("set_busy", False, boards=quickened)


def _relay_of(gateway: Gateway) -> Board | None:
    """The board on that port, if it has our firmware. Its console then gets chunks the quick way."""
    relay, console = Board(gateway.mac or b"", gateway, gateway.about), gateway.console
    console.takes_runs = bool(relay.about) and relay.runs_our_firmware
    if not console.takes_runs:
        return None
    # A real S3 may be on its bridge, and a virtual board's port has no USB id.
    console.holds_back = console.device.is_native if relay.is_hardware else relay.profile.console != "bridge"
    return relay


def saving_points(size: int, blocks: int) -> list[int]:
    """Where every so many of littlefs's blocks end in a file, and its end.

    After a save anywhere else, littlefs copies the last block. Each but the first begins with pointers.
    """
    points, end, index = [], _BLOCK, 1
    while end < size:
        if index % blocks == 0:
            points.append(end)
        end += _BLOCK - 4 * (index & -index).bit_length()
        index += 1
    return [*points, size]


class _Upload:
    def __init__(self, cluster: Cluster, board: Board, transfer: Transfer, longest: int) -> None:
        """`longest` is the frame that the port's own board takes, or passes on."""
        self._cluster, self._board, self._transfer = cluster, board, transfer
        self._tickets: list[int] = []
        self._sender = board.gateway.sender_to(board.address)
        self._first_hop = longest

    def steps(self) -> Iterator[int]:
        """Each step queues a few frames, and yields their bytes of files. With 0, it has to wait."""
        transfer = self._transfer
        share = sum(map(len, transfer.send.values()))
        unsaved = min(max(share // _SAVES // _BLOCK, 1), _MOST_UNSAVED_BLOCKS)
        self._sender.least_timeout = _SLOWEST_ERASE_MS * self._board.on_usb
        for name in transfer.evict:
            self._ask("remove", name)
        for key, blob in transfer.send.items():
            view, start = memoryview(bytes(blob)), transfer.begun.get(key, 0)
            self._ask("begin", key, key_of(view[:start]) if start else "")
            kept = (yield from self._last_answer(start)) if start else 0
            yield from self._chunks(view, kept, start, unsaved)
            self._ask("commit", key)
            if len(blob) > _READ_AT_ONCE:
                yield from self._last_answer(len(blob))
        if self._tickets:
            yield from self._last_answer(_READ_AT_ONCE)
        self._sender.least_timeout = 0

    def _ask(self, *call: object) -> None:
        self._tickets.append(self._cluster.ask(self._board, *call))

    def _last_answer(self, read_bytes: int) -> Generator[int, None, int]:
        """The board's heartbeats go on while it reads, so only the limit on progress is put off."""
        cluster = self._cluster
        until = cluster.now + read_bytes // SLOWEST_READ_BYTES_PER_MS
        while not all(map(cluster.is_answered, self._tickets)):
            if cluster.now < until:
                cluster.progress_at = cluster.now
            yield 0
        *_, last = map(cluster.take, self._tickets)
        self._tickets.clear()
        return int(json.loads(last) or 0)

    def _longest(self) -> int:
        if self._board.on_usb:
            return self._first_hop
        is_lossy = self._sender.trouble > _LOSSY  # a long frame would seldom arrive
        return frames.MAX_FRAME if is_lossy else min(self._first_hop, self._sender.reach)

    def _chunks(self, file: memoryview, at: int, counted: int, unsaved: int) -> Iterator[int]:
        """As many at a time as the board acknowledges together. Progress has `counted` the first bytes."""
        points = deque(point for point in saving_points(len(file), unsaved) if point > at)
        while points:
            longest = self._longest()
            batch = delivery.LONG_ACK_EVERY if longest > frames.MAX_FRAME else delivery.ACK_EVERY
            for _ in range(batch * (self._sender.count <= batch)):
                if points:
                    end = min(at + longest - frames.HEADER - messages.BODY, points[0])
                    if saves := end == points[0]:
                        points.popleft()
                    self._cluster.send(
                        self._board, messages.CHUNK, saves and bool(points), bytes(file[at:end])
                    )
                    at = end
            yield max(at - counted, 0)
            counted = max(at, counted)
