"""Checks of the protocol that run unchanged on CPython and on MicroPython: `micropython checks.py`."""

import struct
from binascii import b2a_base64, crc32

from flockcore import frames, lines, membership, messages, wire
from flockcore.delivery import Endpoint

TICKS = 0x3FFFFFFF


def add_crc(frame):
    return bytes(frame) + crc32(frame).to_bytes(4, "little")


def without_crc(data):
    return lines.decode_line(lines.TO_HOST, lines.TO_HOST + b2a_base64(data))


def is_frame(data, longest=frames.LONG_FRAME):
    return frames.HEADER <= len(data) <= longest and data[0] & 0xF0 == frames.VERSION


class Rng:
    """The same numbers on every interpreter."""

    def __init__(self, seed):
        self.state = seed * 7919 + 1

    def below(self, limit):
        self.state = (self.state * 48271) % 2147483647
        return (self.state >> 4) % limit

    def bytes(self, count):
        return bytes(self.below(256) for _ in range(count))


def wrap(frame):
    """As docs/internals/protocol.md gives it."""
    size = len(frame)
    return bytes([0xA5 + (size >> 8), size & 255, ~size & 255]) + add_crc(frame)


def unwrap(stream, steps, longest=frames.MAX_FRAME):
    """The frames in it, and the unwrapper. So many bytes reach the ring at a time as `steps` gives."""
    ring, found, stream = [b""], [], memoryview(stream)

    def readinto(data):
        data[:] = ring[0][: len(data)]
        ring[0] = ring[0][len(data) :]
        return len(data)

    unwrapper = wire.Unwrapper(lambda: len(ring[0]), readinto, longest)
    while stream or unwrapper.any() > longest + 3:
        size = steps()
        ring[0] += bytes(stream[:size])
        stream = stream[size:]
        while frame := unwrapper.take(len(ring[0])):
            found.append(bytes(frame))
        assert len(unwrapper.pending) < longest + 262
    return found, unwrapper


class Network:
    """Two endpoints, 1 and 2, over a link whose faults are given in percent."""

    def __init__(self, seed=0, loss=0, repeats=0, delay=1, start=0):
        self.rng = Rng(seed)
        self.loss, self.repeats, self.delay = loss, repeats, delay
        self.start, self.elapsed = start, 0
        self.flying, self.recording = [], []
        self.ends, self.got = {}, {1: [], 2: []}
        self.boot(1)
        self.boot(2)

    def boot(self, address, longest=frames.MAX_FRAME):
        self.longest = longest  # of the link, as this end finds it
        self.ends[address] = Endpoint(address, None, self.rng.bytes, self)

    is_fast = True

    def send(self, frame):
        assert is_frame(frame)
        assert len(frame) <= min(end.longest for end in self.ends.values())
        if self.recording is not None:
            self.recording.append(bytes(frame))
        for _ in range(1 + (self.rng.below(100) < self.repeats)):
            if self.rng.below(100) >= self.loss:
                self.flying.append((self.elapsed + self.rng.below(self.delay), bytes(frame)))

    def now(self):
        return (self.start + self.elapsed) & TICKS

    def deliver(self, frame):
        address = frames.field(frame, frames.DESTINATION)
        message = self.ends[address].receive(frame, self.now())
        if message is not None:
            self.got[address].append(bytes(message))
            self.ends[address].recycle(message)

    def step(self):
        self.elapsed += 5
        for end in self.ends.values():
            end.poll(self.now())
        due = [frame for at, frame in self.flying if at <= self.elapsed]
        self.flying = [item for item in self.flying if item[0] > self.elapsed]
        for frame in due:
            self.deliver(frame)

    def settle(self):
        deadline = self.elapsed + 600_000
        while self.ends[1].backlog(2) or self.ends[2].backlog(1) or self.flying:
            self.step()
            assert self.elapsed < deadline, "delivery hangs"


def check_a_frame_keeps_its_fields():
    frame = frames.stamp(frames.build(frames.ACK, 0x123456, 0xFEDCBA, b"abc"), 0xABCDEF, 65535)
    assert bytes(frame) == b"\x14\x00\x56\x34\x12\xba\xdc\xfe\xef\xcd\xab\xff\xffabc"
    assert frames.type_of(frame) == frames.ACK
    assert frames.field(frame, frames.DESTINATION) == 0xFEDCBA
    assert frames.sequence_of(frame) == 65535


def check_every_flipped_bit_and_every_cut_is_caught():
    frame = frames.build(frames.CAST, 1, 2, b"payload")
    data = add_crc(frame)
    assert bytes(without_crc(data)) == bytes(frame)
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit >> 3] ^= 1 << (bit & 7)
        assert without_crc(damaged) is None
    for size in range(len(data)):
        assert without_crc(data[:size]) is None


def check_another_version_is_refused():
    frame = frames.build(frames.CAST, 1, 2)
    frame[0] += 16
    assert without_crc(add_crc(frame)) is None


def check_no_board_has_the_hosts_or_everyones_address():
    for tail in (b"\x00\x00\x00", b"\x7f\xff\xff", b"\x80\x00\x00", b"\xff\xff\xff", b"\xff\xff\xfd"):
        address = frames.address_of(b"abc" + tail)
        assert not address & frames.HOST
        assert address | frames.HOST != frames.EVERYONE


def check_lines_of_every_size_are_safe_for_a_console():
    rng = Rng(1)
    for size in range(frames.MAX_FRAME - frames.HEADER + 1):
        frame = frames.build(frames.CAST, 1, 2, rng.bytes(size))
        line = lines.encode_line(lines.TO_HOST, frame)
        assert len(line) % 64 and len(line) <= lines.MAX_LINE
        assert min(line[:-1]) > 32 and line.count(b"#") == 1
        assert bytes(lines.decode_line(lines.TO_HOST, line)) == bytes(frame)
        assert lines.decode_line(lines.TO_BOARD, line) is None
        assert lines.decode_line(lines.TO_HOST, line[:5] + line[6:]) is None


def check_a_wire_resynchronises_after_noise_and_lost_bytes():
    rng = Rng(2)
    for longest in (frames.MAX_FRAME, frames.LONG_FRAME):
        stream, intact = bytearray(), []
        for _ in range(150):
            payload = b"\xa5\x15\xea" + rng.bytes(rng.below(50)) * (longest // 100)
            frame = bytes(frames.build(frames.CAST, 1, 2, payload))
            data = wrap(frame)
            harm = rng.below(4)
            if harm == 0:
                data = data[: rng.below(len(data))]
            else:
                intact.append(frame)
            stream.extend(rng.bytes(rng.below(9) * (harm == 1)) + data)
        stream.extend(bytes(2000))
        found, unwrapper = unwrap(stream, lambda: 1 + rng.below(90), longest)
        assert found == intact
        assert unwrapper.damaged > 20


def check_a_wire_passes_over_a_frame_that_is_too_long():
    short, long = (bytes(frames.build(frames.CAST, 1, 2, bytes(size))) for size in (221, 222))
    assert unwrap(wrap(long) + wrap(short), lambda: 100)[0] == [short]


def opened(first, second, **faults):
    network = Network(**faults)
    network.boot(1, first)
    network.boot(2, second)
    network.ends[1].send(2, b"open")
    network.settle()
    return network


def fragments_of(network, message, size=0):
    network.ends[1].send(2, message, size)
    count = network.ends[1].backlog(2)
    network.settle()
    assert network.got[2][-1] == bytes(message)[: size or None]
    return count


def check_frames_are_long_only_between_ends_that_take_them():
    short, long = frames.MAX_FRAME, frames.LONG_FRAME
    for first, second, count in ((long, long, 1), (long, short, 7), (short, long, 7)):
        network = opened(first, second)
        assert fragments_of(network, network.rng.bytes(1442)) == count


def check_frames_are_short_on_a_slow_or_lossy_link():
    network = opened(frames.LONG_FRAME, frames.LONG_FRAME)
    message = network.rng.bytes(3000)
    assert fragments_of(network, message, 1443) == 2
    network.is_fast = False
    fragments_of(network, b"its acknowledgement brings the change")
    assert fragments_of(network, message, 1443) == 7
    network.is_fast, network.loss = True, 40
    assert {fragments_of(network, message, 1443) for _ in range(20)} == {2, 7}


def check_few_long_frames_are_on_their_way_at_once():
    network = opened(frames.LONG_FRAME, frames.LONG_FRAME)
    network.ends[1].send(2, bytes(20_000))
    network.ends[1].poll(network.now())
    assert len(network.flying) == 4
    began = network.elapsed
    network.settle()
    assert network.ends[1].resends == 0 and network.elapsed - began < 50  # no wait for a late acknowledgement


def check_buffers_that_are_used_again_carry_no_old_bytes():
    for seed, longest in enumerate((frames.MAX_FRAME, frames.LONG_FRAME) * 3):
        network = opened(longest, longest, seed=seed, loss=seed * 5, repeats=10, delay=20)
        network.recording = None
        buffers, sent = (bytearray(3000), memoryview(bytearray(3000))), [b"open"]
        for _ in range(80):
            size, buffer = (
                (1, 138, 221, 222, 1048, 3000)[network.rng.below(6)],
                buffers[network.rng.below(9) < 1],
            )
            buffer[:] = network.rng.bytes(30) * 100
            network.ends[1].send(2, buffer, size)
            sent.append(bytes(buffer[:size]))
            for _ in range(network.rng.below(9)):
                network.step()
        network.settle()
        assert network.got[2] == sent and len(network.ends[2].spare) == 1


def check_messages_arrive_whole_once_and_in_order():
    for seed in range(12):
        network = Network(seed, loss=seed % 4 * 12, repeats=20, delay=1 + seed * 9, start=TICKS - 300)
        sent = {1: [], 2: []}
        for size in (1, 220, 221, 222, 442, 443, 900, 130, 130, 130, 130, 130):
            for source in (1, 2):
                sent[3 - source].append(network.rng.bytes(size))
                network.ends[source].send(3 - source, sent[3 - source][-1])
                network.step()
        network.settle()
        assert network.got == sent, seed


def check_a_clean_link_needs_no_resend_and_few_acknowledgements():
    network = Network()
    for _ in range(100):
        network.ends[1].send(2, b"x")
    network.settle()
    assert network.ends[1].resends == 0
    assert len(network.recording) == 2 + 100 + 25


def check_frames_go_twice_only_while_many_are_lost():
    network = Network(loss=20)
    for number in range(200):
        network.ends[1].send(2, bytes([number]))
        network.settle()
    assert network.elapsed < 200 * 40  # with single frames, timeouts alone take longer
    network.loss = 0
    for _ in range(2):
        resends = network.ends[1].resends
        for _ in range(100):
            network.ends[1].send(2, b"x")
        network.settle()
    assert network.ends[1].resends == resends


def check_a_restarted_receiver_gets_what_was_not_acknowledged():
    network = Network()
    network.ends[1].send(2, b"before")
    network.settle()
    network.boot(2)
    network.ends[1].send(2, b"after")
    network.settle()
    assert network.got[2] == [b"before", b"after"]


def check_a_restart_never_yields_part_of_a_message():
    for restarted in (1, 2):
        network = Network()
        network.ends[1].send(2, bytes(5000))
        for _ in range(4):
            network.step()
        assert 0 < network.ends[1].backlog(2) < 23
        network.boot(restarted)
        network.ends[1].send(2, b"next")
        network.settle()
        assert network.got[2] == [b"next"]


def check_a_recording_delivers_nothing():
    network = Network()
    for text in (b"one", b"two"):
        network.ends[1].send(2, text)
    network.settle()
    recording = list(network.recording)
    for restarted in (None, 1, 2):
        if restarted:
            network.boot(restarted)
        network.got[2] = []
        network.ends[1].send(2, b"fresh")
        network.settle()
        for frame in recording:
            network.deliver(frame)
        network.ends[1].send(2, b"still fine")
        network.settle()
        assert network.got[2] == [b"fresh", b"still fine"]


def check_recorded_opens_spoil_no_handshake():
    network = Network()
    for _ in range(3):
        network.boot(1)
        network.ends[1].send(2, b"earlier")
        network.settle()
    opens = [frame for frame in network.recording if frames.type_of(frame) == frames.OPEN]
    network.boot(1)
    network.got[2] = []
    network.ends[1].send(2, b"fresh")
    for _ in range(5):
        network.step()
        for frame in opens:
            network.deliver(frame)
    assert network.got[2] == [b"fresh"] and not network.ends[2].strays


def check_a_wrapped_sequence_agrees_a_new_connection():
    network = Network()
    network.ends[1].send(2, b"open")
    network.settle()
    sender, receiver = network.ends[1].senders[2], network.ends[2].receivers[1]
    first = sender.connection
    sender.sequence = receiver.sequence = 65530
    long = network.rng.bytes(3000)
    network.ends[1].send(2, long)
    network.settle()
    assert network.got[2] == [b"open", long]
    assert sender.connection == receiver.connection != first
    assert sender.sequence == 14 - 5


def heartbeat(boots, beat):
    body = struct.pack(messages.HEARTBEAT_LAYOUT, b"abcdef", boots, beat, 128, 5000, 64, *[0] * 6)
    return frames.build(frames.CAST, 1, frames.EVERYONE, messages.pack(messages.HEARTBEAT, 7, 0, body))


def check_a_heartbeat_is_read_only_when_whole():
    beat = membership.heartbeat_in(heartbeat(3, 9))
    assert (beat.mac, beat.boots, beat.beat, beat.plan) == (b"abcdef", 3, 9, 7)
    assert (beat.load, beat.free, beat.tokens) == (128, 5000, 64)
    assert membership.heartbeat_in(heartbeat(3, 9)[:-1]) is None


def check_only_a_newer_heartbeat_keeps_a_board_alive():
    members = membership.Membership()
    members.hear(membership.heartbeat_in(heartbeat(2, 5)), 0)
    assert members.state(b"abcdef", 1000) == membership.ALIVE
    for boots, beat in ((2, 5), (2, 4), (1, 900)):
        members.hear(membership.heartbeat_in(heartbeat(boots, beat)), 1000)
    assert members.state(b"abcdef", membership.SUSPECT_MS) == membership.SUSPECT
    assert members.state(b"abcdef", membership.INACTIVE_MS) == membership.INACTIVE
    members.hear(membership.heartbeat_in(heartbeat(3, 1)), 20_000)
    assert members.state(b"abcdef", 20_000) == membership.ALIVE


CHECKS = sorted(name for name in globals() if name.startswith("check_"))

if __name__ == "__main__":
    for name in CHECKS:
        globals()[name]()
        print(name)
