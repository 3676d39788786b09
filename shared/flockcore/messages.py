"""The message: what delivery hands over whole. A header, then a body that depends on its kind."""

import struct

if False:
    from flockcore.frames import Buffer

LAYOUT = "<BBHHH"  # kind, stream, plan, stage, position
PLAN = 2  # offsets, for `word`
STAGE = 4
POSITION = 6
BODY = 8  # keeps a vector aligned for the kernels

# Unacknowledged
# Answered by a heartbeat. `position` is `Node.relaying`, `stage` the baud rate / 100, and `plan` the host's
# id, or 0 if it only looks.
DISCOVER = 1
HEARTBEAT = 2  # `position` is the board's lease; `stage` is the id of a host that has just greeted it
# Of a board that an access point holds: its MAC, a rising count, and the challenge that it answers or zeros.
BEACON = 20  # `position` is its channel
CHALLENGE = 21  # as long as a beacon, and ends in four random bytes

# Between host and board. `position` is the call's ticket.
CALL = 3  # JSON: [name, arguments...]; `stage` is the host's id
REPLY = 4  # JSON, or bytes of an adapter
ERROR = 5  # a traceback, for people; `stage` is the cause: NO_MEMORY, or 0 for any other
TOKENS = 6  # JSON: generated ids; the reply brings the last
CHUNK = 7  # the next bytes of the file being uploaded; a `position` of 1 has the board save them
BUSY = 14  # in place of a reply, while another host has the lease; JSON, as `describe` gives

# Between boards. `stage` is the one to run next.
ACTIVATION = 8  # a vector
GRADIENT = 9  # a vector
UPDATE = 10  # follows a batch's last gradient; flockcore.adapters gives its layout
CHECKPOINT = 15  # an update, after which each board writes its adapters to flash

# Between boards that average their adapters. `position` is the piece.
SUM = 11
MEAN = 12

# Between boards that share a stage. `stage` is the sender's place, and `position` that of the first word.
WORDS = 13

NO_MEMORY = 1

# MAC, boot count, beats since boot, load (0-255), free bytes, tokens done, frames resent, frames refused;
# then on the link to other boards, frames and bytes sent, and frames and bytes received
HEARTBEAT_LAYOUT = "<6sIIBIIIIIIII"
HEARTBEAT_MS = 500
LEASE_BEATS = 16  # for which a board stays with a host that has fallen silent


def pack(kind: int, plan: int, position: int, body: "Buffer" = b"", stage: int = 0) -> bytes:
    return struct.pack(LAYOUT, kind, 0, plan, stage, position) + body


def header(message: "Buffer") -> "tuple[int, ...]":
    return struct.unpack_from(LAYOUT, message)


def word(data: "Buffer", at: int) -> int:
    """A field of 16 bits. Unlike `header`, it allocates nothing."""
    return data[at] | data[at + 1] << 8
