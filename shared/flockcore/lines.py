"""Frames on a console: `#`, a direction, base64 of the frame and its CRC-32, a line feed.

A REPL takes such a line for a comment, and no line holds a control character, so Ctrl-C keeps
working. A line's length is 3 modulo 4: never the multiple of 64 that stalls USB-Serial-JTAG.

A board's input ring holds 259 bytes. So the host writes each line in pieces, and the board answers
each piece with a credit once it has read it.

A board cannot ask how many bytes wait, so it reads them singly, which is slow. An upload's line therefore
has its base64 in runs. Each follows a byte that gives its length, and that a REPL ignores.
"""

from binascii import a2b_base64, b2a_base64

from flockcore.frames import add_crc, check_crc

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
    return direction + b2a_base64(add_crc(frame))


def decode_line(direction: bytes, line: "bytes | bytearray") -> "Buffer | None":
    if not line.startswith(direction):
        return None
    try:
        return check_crc(a2b_base64(line[2:]))
    except ValueError:
        return None
