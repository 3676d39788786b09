"""Frames on a console: `#`, a direction, base64 of the frame and its CRC-32, a line feed.

A REPL takes such a line for a comment, and no line holds a control character, so Ctrl-C keeps
working. A line's length is 3 modulo 4: never the multiple of 64 that stalls USB-Serial-JTAG.

A board's input ring holds 259 bytes. So the host writes each line in pieces, and the board answers
each piece with a credit once it has read it.

A board cannot ask how many bytes wait, so it reads them singly, which is slow. An upload's line therefore
has its base64 in runs. Each follows a byte that gives its length, and that a REPL ignores.
"""

from binascii import a2b_base64, b2a_base64, crc32

from flockcore.frames import CRC_OF_CHECKED_DATA, HEADER, LONG_FRAME, VERSION

if False:
    from flockcore.frames import Buffer

TO_BOARD = b"#>"
TO_HOST = b"#<"
CREDIT = b"#+\n"
PIECE = 128  # bytes; two may await their credit
MAX_LINE = 323  # holds the largest short frame
RUN = 0x80  # in the byte before a run, with its length, and 1 if it wants a credit
RUN_LENGTH = 0x7C  # the longest, and a mask. If its host dies, a few greetings complete a run.
MAX_RUNS = 16  # hold a long frame


def encode_line(direction: bytes, frame: "Buffer") -> bytes:
    return direction + b2a_base64(bytes(frame) + crc32(frame).to_bytes(4, "little"))


def decode_line(direction: bytes, line: "bytes | bytearray") -> "Buffer | None":
    """None if it is damaged, or of another version."""
    try:
        data = a2b_base64(line[2:])
    except ValueError:
        return None
    frame = memoryview(data)[:-4]
    is_sound = crc32(data) == CRC_OF_CHECKED_DATA and HEADER <= len(frame) <= LONG_FRAME
    return frame if is_sound and line.startswith(direction) and frame[0] & 0xF0 == VERSION else None
