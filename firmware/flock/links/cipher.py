"""AES-CCM (RFC 3610) with a 13-byte nonce and an 8-byte tag, from the ECB and CBC of stock firmware.

A packet is a 7-byte counter, the tag, then the encrypted frame. The nonce is the sender's MAC and
that counter, which starts at random on each boot.
"""

from binascii import crc32

import micropython
from cryptolib import aes

from flockcore import const, frames

if False:
    from typing import Any

    from flockcore.frames import Buffer

OVERHEAD = 15
_ECB = const(1)
_CBC = const(2)
_TAG_FLAGS = const(0x19)


@micropython.viper
def xor_words(text: ptr32, stream: ptr32, length: int):
    # The tag lies in the second half of the text's first block, and takes the first half of the stream's.
    text[2] = text[2] ^ stream[0]
    text[3] = text[3] ^ stream[1]
    at = length + 19 >> 2
    while at > 4:
        at -= 1
        text[at] = text[at] ^ stream[at]


@micropython.viper
def count_blocks(blocks: ptr32, first: ptr32, length: int):
    # Block i is the first with flags 1 in its first byte and i in its last.
    at = length + 31 >> 4 << 2
    while at:
        at -= 4
        blocks[at] = first[0] ^ (_TAG_FLAGS ^ 1)
        blocks[at + 1] = first[1]
        blocks[at + 2] = first[2]
        blocks[at + 3] = at << 22 | first[3]


@micropython.viper
def begin(text: ptr8, first: ptr32, chain: ptr32, length: int):
    # Makes the text's first block, with the length, and pads its last.
    at = 4
    while at:
        at -= 1
        ptr32(text)[at] = first[at] ^ chain[at]
    text[14] ^= length >> 8
    text[15] ^= length
    while length & 15:
        text[length + 16] = 0
        length += 1


class Cipher:
    def __init__(
        self, key: bytes, mac: bytes, counter: bytes, spare: "Any" = b"", longest: int = frames.MAX_FRAME
    ) -> None:
        """It works in `spare`, an aligned memoryview, if that is large enough."""
        size = longest + 31 & ~15
        room: memoryview = spare if len(spare) >= 3 * size else memoryview(bytearray(3 * size))
        self.mac, self.longest = mac, longest
        self.ecb = aes(key, _ECB)
        # One CBC object serves every frame: `chain`, its state, is cancelled out of each first block.
        self.chain = memoryview(bytearray(16))
        self.cbc = aes(key, _CBC, self.chain)
        # Flags, a nonce and room for the length: our own, and that of the packet that has come.
        self.first = memoryview(bytearray(bytes([_TAG_FLAGS]) + mac + counter + bytes(2)))
        self.header = bytearray(self.first)
        self.counter, self.checksum = self.first[7:14], self.chain[:8]
        # Each use ends at the end of `work`, so the last block is always in one place.
        self.work, self.last = room[:size], room[size - 16 : size]
        # A block for the counter and the tag, then the frame. Two, as one is answered while it is read.
        self.outgoing, self.incoming = room[size : 2 * size], room[2 * size : 3 * size]
        self.parts = self.incoming[1:8], self.incoming[8:16], bytearray(8)  # counter, tag, and its copy
        self.views: dict[int, Any] = {}  # by the frame's length, which is negated for those that come
        self.kept = frames.REMEMBERED

    def cut(self, length: int) -> "Any":
        """The frame, the packet, the whole blocks, and as much of `work`."""
        text = self.outgoing if length > 0 else self.incoming
        end = 16 + abs(length)
        size = end + 15 & ~15
        return frames.remember(
            self.views, length, (text[16:end], text[1:end], text[:size], self.work[-size:]), self.kept
        )

    def seal(self, frame: "Buffer") -> memoryview:
        at = 0
        while at < 7 and self.counter[at] == 255:
            self.counter[at] = 0
            at += 1
        if at < 7:
            self.counter[at] += 1
        length = len(frame)
        views = self.views.get(length) or self.cut(length)
        text = views[2]
        views[0][:] = frame
        begin(text, self.first, self.chain, length)
        self.cbc.encrypt(text, views[3])
        self.chain[:] = self.last
        text[1:8] = self.counter
        text[8:16] = self.checksum
        count_blocks(views[3], self.first, length)
        self.ecb.encrypt(views[3], views[3])
        xor_words(text, views[3], length)
        return views[1]  # type: ignore[no-any-return]

    def open(self, mac: bytes, packet: "Buffer") -> "memoryview | None":
        """The frame, valid until the next call; None unless a holder of the key sealed it at `mac`."""
        length = len(packet) - OVERHEAD
        if not 0 < length <= self.longest:
            return None
        views = self.views.get(-length) or self.cut(-length)
        views[1][:] = packet
        other = self.header
        other[1:7] = mac
        other[7:14] = self.parts[0]
        count_blocks(views[3], other, length)
        self.ecb.encrypt(views[3], views[3])
        xor_words(views[2], views[3], length)
        self.parts[2][:] = self.parts[1]
        begin(views[2], other, self.chain, length)
        self.cbc.encrypt(views[2], views[3])
        self.chain[:] = self.last
        return views[0] if self.parts[2] == self.checksum else None


# A known answer, which covers the kernels above. As a function, it would stay in the heap.
passes_check = crc32(Cipher(bytes(16), bytes(6), bytes(7)).seal(bytes(17))) >> 2 == 0x1FDD0B12
