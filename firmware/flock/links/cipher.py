"""AES-CCM (RFC 3610) with a 13-byte nonce and an 8-byte tag, from the ECB and CBC of stock firmware.

A packet is a 7-byte counter, the tag, then the encrypted frame. The nonce is the sender's MAC and
that counter, which starts at random on each boot.
"""

import micropython
from cryptolib import aes

from flockcore import const

if False:
    from typing import Any

    from flockcore.frames import Buffer

OVERHEAD = 15
_ECB = const(1)
_CBC = const(2)
_TAG_FLAGS = const(0x19)


@micropython.viper
def xor_words(target: ptr32, other: ptr32, count: int):
    while count:
        count -= 1
        target[count] = target[count] ^ other[count]


@micropython.viper
def count_blocks(blocks: ptr32, first: ptr32, count: int):
    # Block i is the first with flags 1 in its first byte and i in its last.
    flags = (first[0] >> 8 << 8) | 1
    last = first[3] & 0xFFFF
    while count:
        count -= 1
        at = count << 2
        blocks[at] = flags
        blocks[at + 1] = first[1]
        blocks[at + 2] = first[2]
        blocks[at + 3] = (count << 24) | last


class Cipher:
    def __init__(self, key: bytes, mac: bytes, counter: bytes, spare: "Any" = b"") -> None:
        """It works in `spare`, an aligned memoryview, if that is large enough."""
        room: memoryview = spare if len(spare) >= 768 else memoryview(bytearray(768))
        self.mac = mac
        self.counter = bytearray(counter)
        self.ecb = aes(key, _ECB)
        # One CBC object serves every frame: `chain`, its state, is cancelled out of each first block.
        self.chain = memoryview(bytearray(16))
        self.cbc = aes(key, _CBC, self.chain)
        self.first = memoryview(bytearray(16))  # flags, nonce, length
        self.work = room[:256]
        # A block for the tag, then the frame. Two, since a frame is answered while it is being read.
        self.outgoing = room[256:512]
        self.incoming = room[512:768]

    def begin(self, mac: bytes, counter: "Buffer", length: int) -> int:
        """Sets the nonce, and returns the bytes in whole blocks."""
        self.first[0] = _TAG_FLAGS
        self.first[1:7] = mac
        self.first[7:14] = counter
        self.first[15] = length
        return (length + 31) & ~15

    def authenticate(self, text: memoryview, length: int, size: int) -> None:
        """Leaves the tag in the first block of `text`."""
        text[:16] = self.first
        for index in range(16 + length, size):
            text[index] = 0
        xor_words(text, self.chain, 4)
        self.cbc.encrypt(text[:size], self.work)
        text[:16] = self.chain[:] = self.work[size - 16 : size]

    def crypt(self, text: memoryview, size: int) -> None:
        count_blocks(self.work, self.first, size >> 4)
        self.ecb.encrypt(self.work[:size], self.work)
        xor_words(text, self.work, size >> 2)

    def seal(self, frame: "Buffer") -> memoryview:
        for index in range(7):
            self.counter[index] = (self.counter[index] + 1) & 255
            if self.counter[index]:
                break
        text = self.outgoing
        length = len(frame)
        size = self.begin(self.mac, self.counter, length)
        text[16 : 16 + length] = frame
        self.authenticate(text, length, size)
        self.crypt(text, size)
        text[8:16] = text[:8]
        text[1:8] = self.counter
        return text[1 : 16 + length]

    def open(self, mac: bytes, packet: "Buffer") -> "memoryview | None":
        """The frame, valid until the next call; None unless a holder of the key sealed it at `mac`."""
        length = len(packet) - OVERHEAD
        if not 0 < length <= 240:
            return None
        text = self.incoming
        text[1 : 16 + length] = packet
        size = self.begin(mac, text[1:8], length)
        text[:8] = text[8:16]
        self.crypt(text, size)
        tag = bytes(text[:8])
        self.authenticate(text, length, size)
        return text[16 : 16 + length] if tag == text[:8] else None


def passes_check() -> bool:
    """A known answer, which covers both kernels above."""
    packet = Cipher(bytes(16), bytes(6), bytes(7)).seal(bytes(17))
    return bytes(packet[7:11]) + packet[-4:] == b"\xc2\xd3\x36\x5d\xaf\x0e\x23\x44"
