"""The link to the host."""

import select
import sys

from flockcore import const, lines

if False:
    from flockcore.frames import Buffer

_HASH = const(35)
_GREATER = const(62)
_LINE_FEED = const(10)


class Console:
    def __init__(self) -> None:
        self.poller = select.poll()
        self.poller.register(sys.stdin, select.POLLIN)
        self.byte = bytearray(1)
        self.line = memoryview(bytearray(lines.MAX_LINE))
        self.length = 0
        self.parts: list[bytes] = []  # the line's runs
        self.damaged = 0

    def send(self, frame: "Buffer") -> None:
        sys.stdout.buffer.write(lines.encode_line(lines.TO_HOST, frame))

    def readable(self) -> bool:
        for _ in self.poller.ipoll(0):
            return True
        return False

    def receive(self) -> "Buffer | None":
        # Poll promises one byte, and a longer read would block until a lost byte came.
        while self.readable():
            sys.stdin.buffer.readinto(self.byte)
            byte = self.byte[0]
            if byte == _HASH or self.length == lines.MAX_LINE or len(self.parts) > lines.MAX_RUNS:
                self.length = 0
                self.parts.clear()
            if byte >= lines.RUN and self.length == 2 and self.line[1] == _GREATER:
                self.parts.append(sys.stdin.buffer.read(byte & lines.RUN_LENGTH))
                if byte & 1:
                    sys.stdout.buffer.write(lines.CREDIT)
                continue
            self.line[self.length] = byte
            self.length += 1
            if self.line[0] != _HASH:
                self.length = 0
            elif byte == _LINE_FEED:
                sys.stdout.buffer.write(lines.CREDIT)
                self.parts.insert(0, bytes(self.line[: self.length]))
                frame = lines.decode_line(lines.TO_BOARD, b"".join(self.parts))
                self.length = 0
                self.parts.clear()
                if frame:
                    return frame
                self.damaged += 1
            elif self.length % lines.PIECE == 0:
                sys.stdout.buffer.write(lines.CREDIT)
        return None
