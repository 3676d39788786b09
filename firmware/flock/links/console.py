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
        self.line = bytearray(lines.MAX_LINE)
        self.length = 0
        self.parts: list[bytes] = []  # the line's runs
        self.damaged = 0

    def send(self, frame: "Buffer") -> None:
        sys.stdout.buffer.write(lines.encode_line(lines.TO_HOST, frame))

    def receive(self) -> "Buffer | None":
        line, parts = self.line, self.parts
        while True:
            # Poll promises one byte, and a longer read would block until a lost byte came.
            for _ in self.poller.ipoll(0):
                break
            else:
                return None
            sys.stdin.buffer.readinto(self.byte)
            byte, at = self.byte[0], self.length
            if byte == _HASH or at == lines.MAX_LINE or len(parts) > lines.MAX_RUNS:
                at = 0
                parts.clear()
            line[at] = byte
            if byte >= lines.RUN and at == 2 and line[1] == _GREATER:
                parts.append(sys.stdin.buffer.read(byte & lines.RUN_LENGTH))
                is_credited = byte & 1
            else:
                self.length = at = at + 1 if line[0] == _HASH else 0
                is_credited = at and (byte == _LINE_FEED or not at % lines.PIECE)
            if is_credited:
                sys.stdout.buffer.write(lines.CREDIT)
                if byte == _LINE_FEED:
                    frame = lines.decode_line(lines.TO_BOARD, line[:at] + b"".join(parts))
                    self.length = 0
                    parts.clear()
                    if frame:
                        return frame
                    self.damaged += 1
