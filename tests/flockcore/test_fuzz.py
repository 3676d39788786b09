"""No bytes make a parser raise, but for the ValueError of a damaged shard."""

import contextlib
import io
import json
import random
import struct
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.cluster import monitor
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.recovery import Failure
from espflock.devices.console import Arrival
from espflock.progress import Observer
from flockcore import formats, frames, lines, membership, messages
from flockcore.delivery import Endpoint
from tests.flockcore.checks import add_crc, is_frame, unwrap, without_crc, wrap

MAC = bytes([2, 0, 0, 0, 0, 1])
BOARD = frames.address_of(MAC)
HOST = BOARD | frames.HOST
ROOM = frames.MAX_FRAME - frames.HEADER
BEAT_BYTES = struct.calcsize(messages.HEARTBEAT_LAYOUT)

noise = st.binary(max_size=300)
addresses = st.sampled_from([BOARD, HOST, 2, frames.EVERYONE])
beats = st.builds(
    lambda mac, rest: messages.pack(messages.HEARTBEAT, 0, 0, mac + rest),
    st.just(MAC) | st.binary(min_size=6, max_size=6),
    st.binary(min_size=BEAT_BYTES - 6, max_size=BEAT_BYTES - 6),
)
json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("boots"), inner),
    max_leaves=4,
)
bodies = st.binary(max_size=20) | json_values.map(lambda value: json.dumps(value).encode())


@st.composite
def any_frames(draw):
    payload = draw(st.binary(max_size=ROOM) | beats)
    frame_type = draw(st.integers(0, 15) | st.just(frames.CAST))
    frame = frames.build(frame_type, draw(addresses), draw(addresses), payload)
    frame[frames.HOPS] = draw(st.integers(0, 1))
    return bytes(frames.stamp(frame, draw(st.integers(0, 3)), draw(st.integers(0, 3) | st.just(65535))))


@st.composite
def with_a_flipped_bit(draw, originals):
    data = bytearray(draw(originals))
    data[draw(st.integers(0, len(data) - 1))] ^= 1 << draw(st.integers(0, 7))
    return bytes(data)


@given(noise)
def test_only_a_frame_passes_the_check(data):
    without_crc(data)
    assert without_crc(add_crc(data)) == (data if is_frame(data) else None)


@given(with_a_flipped_bit(any_frames().map(add_crc)))
def test_a_damaged_frame_is_refused(data):
    assert without_crc(data) is None


@given(any_frames(), st.integers(0, lines.MAX_LINE), st.integers(0, 4), noise)
def test_a_line_gives_its_frame_or_nothing(frame, at, lost, inserted):
    line = lines.encode_line(lines.TO_HOST, frame)
    assert lines.decode_line(lines.TO_HOST, line) == frame
    assert lines.decode_line(lines.TO_BOARD, line) is None
    assert lines.decode_line(lines.TO_HOST, line[:at] + inserted + line[at + lost :]) in (frame, None)


false_starts = st.builds(lambda size: bytes([0xA5, size, size ^ 255]), st.integers(0, 255))


@given(st.lists(st.tuples(noise | false_starts, any_frames()), max_size=4), st.integers(1, 300))
def test_a_wire_finds_every_frame_among_noise(parts, step):
    stream = b"".join(junk + wrap(frame) for junk, frame in parts) + bytes(262)  # ends a false start
    found, _ = unwrap(stream, lambda: step)
    assert found == [frame for _, frame in parts]


@given(st.integers(0, 255), *[st.integers(0, 65535)] * 3, noise)
def test_a_message_keeps_its_header(kind, plan, position, stage, body):
    message = messages.pack(kind, plan, position, body, stage)
    assert (messages.header(message), message[messages.BODY :]) == ((kind, 0, plan, stage, position), body)


@given(any_frames())
def test_any_frame_can_be_put_in_words(frame):
    if heartbeat := membership.heartbeat_in(frame):
        assert heartbeat.mac == frame[frames.HEADER + messages.BODY :][:6]
        assert monitor.heartbeat_text(heartbeat)
    else:
        assert monitor.frame_text(frame)


def stage_file(kind, body):
    header = struct.pack(formats.HEADER, formats.STAGE_MAGIC, kind, 0, 0, 8, 8, 1, 8, 0, 0)
    return header + formats.checksum(header) + body + formats.checksum(body)


def read_stage(data):
    reader = formats.Reader(io.BytesIO(data).readinto)
    body = reader.take(16)
    reader.verify()
    return body


stage_bodies = st.binary(min_size=16, max_size=16)
stage_files = st.builds(stage_file, st.integers(0, 3), stage_bodies)


@given(st.integers(0, 3), stage_bodies)
def test_a_sound_stage_is_read(kind, body):
    assert read_stage(stage_file(kind, body)) == body


@given(
    noise
    | with_a_flipped_bit(stage_files)
    | st.builds(lambda file, size: file[:size], stage_files, st.integers(0, 43))
    | st.builds(bytes.__add__, stage_files, st.binary(min_size=1))
    | st.builds(stage_file, st.integers(4, 255), stage_bodies)
)
def test_any_other_stage_is_refused(data):
    with pytest.raises(ValueError, match="damaged or foreign stage"):
        read_stage(data)


SHAPES = [(2, 2), (2, 2)]


def adapter_blob(rank, extra=0):
    data = formats.adapter_header("attention", rank).ljust(
        formats.adapter_bytes(SHAPES, rank) - 4 + extra, b"\x80"
    )
    return data + formats.checksum(data)


ranks = st.integers(1, formats.MAX_RANK)


@given(
    ranks,
    noise
    | with_a_flipped_bit(ranks.map(adapter_blob))
    | st.builds(adapter_blob, ranks, st.sampled_from([-2, -1, 1, 16]))
    | st.sampled_from([0, formats.MAX_RANK + 1, 255]).map(adapter_blob),
)
def test_only_a_whole_adapter_passes(rank, other):
    assert formats.check_adapter(adapter_blob(rank), "attention", SHAPES) == (rank, 0)
    with pytest.raises(ValueError, match="damaged or foreign adapter"):
        formats.check_adapter(other, "attention", SHAPES)


@given(st.lists(st.tuples(any_frames(), st.integers(0, 2**30 - 1)), max_size=12), st.integers(0, 9))
def test_an_endpoint_takes_any_frames_at_any_time(arrivals, seed):
    def transmit(frame):
        assert is_frame(frame, frames.MAX_FRAME)

    rng = random.Random(seed)
    # Ids as few as those of the frames, so that many match.
    endpoint = Endpoint(HOST, transmit, lambda _: bytes([rng.randrange(2), 0, 0]))
    endpoint.send(BOARD, bytes(3 * ROOM))
    for frame, now in arrivals:
        endpoint.poll(now)
        endpoint.receive(frame, now)
        assert 0 <= endpoint.senders[BOARD].sent <= endpoint.backlog(BOARD) <= 3


class Line:
    """A host, and the other end of its console: a board that keeps to delivery and to nothing else."""

    port, idle = "port", True
    bytes_received = resends = now = 0

    def __init__(self):
        self.arrivals = []
        self.board = Endpoint(BOARD, self.write, random.Random(0).randbytes)
        stand_ins = {"Console": lambda *_: self, "Arrivals": lambda _: self}
        with mock.patch.multiple("espflock.cluster.cluster", **stand_ins):
            self.cluster = Cluster([self.port], Observer())
        beat = messages.pack(messages.HEARTBEAT, 0, 0, MAC.ljust(BEAT_BYTES, b"\0"))
        self.write(frames.build(frames.CAST, BOARD, frames.EVERYONE, beat))
        self.cluster.pump()
        self.cluster.boards = [Board(MAC, self.cluster.gateways[self], {"boots": 0})]

    def write(self, frame):
        self.arrivals.append(Arrival(self, bytes(frame)))

    def send(self, frame):
        if frames.type_of(frame) != frames.CAST:
            self.board.receive(frame, self.now)

    def take(self, _):
        self.now += 100
        self.board.poll(self.now)
        arrivals, self.arrivals = self.arrivals, []
        return arrivals

    def seconds(self):
        return self.now / 1000

    def flush(self, *_):
        pass

    put = close = release_reset = flush


@given(st.lists(any_frames(), max_size=8))
def test_the_host_takes_any_frame(arrivals):
    line = Line()
    ticket = line.cluster.ask(line.cluster.boards[0], "describe")
    for frame in arrivals:
        line.write(frame)
    with pytest.raises(Failure, match="Lost board"):  # since it never answers
        line.cluster.replies([ticket])


# A kind, which of the host's next tickets, and a body; or bytes with no header.
said = st.tuples(
    st.integers(messages.REPLY, messages.TOKENS) | st.integers(0, 255), st.integers(0, 1), bodies
)


@given(st.lists(said | st.binary(max_size=12), max_size=4), st.booleans(), st.booleans())
def test_the_host_takes_any_message(messages_said, wants_tokens, in_doubt):
    """What it cannot read is a failure of that board, from which a run recovers."""
    line = Line()
    cluster = line.cluster
    ticket = cluster.ask(cluster.boards[0], "generate" if wants_tokens else "score")
    if in_doubt:  # the next ticket is then that of a check
        with contextlib.suppress(Failure):
            cluster.wait(lambda: line.now > 1500)
    for each in messages_said:
        whole = isinstance(each, bytes)
        line.board.send(
            HOST, each if whole else messages.pack(each[0], cluster.plan, ticket + each[1] & 0xFFFF, each[2])
        )
    with contextlib.suppress(Failure):
        if wants_tokens:
            assert all(isinstance(token, int) for token in cluster.tokens([ticket])[1])
        else:
            cluster.answers([ticket])
