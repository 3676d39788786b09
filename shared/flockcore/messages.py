"""The message: what delivery hands over whole. A header, then a body that depends on its kind."""

import struct

if False:
    from flockcore.frames import Buffer

LAYOUT = "<BBHHH"  # kind, stream, plan, stage, position
BODY = 8  # keeps a vector aligned for the kernels

# Unacknowledged
DISCOVER = 1  # answered by a heartbeat; position is `Node.relaying`; stage is the baud rate / 100
HEARTBEAT = 2
# Of a board that an access point holds: its MAC, a rising count, and the challenge that it answers or zeros.
BEACON = 20  # `position` is its channel
CHALLENGE = 21  # as long as a beacon, and ends in four random bytes

# Between host and board. `position` is the call's ticket.
CALL = 3  # JSON: [name, arguments...]
REPLY = 4  # JSON, or bytes of an adapter
ERROR = 5  # a traceback
TOKENS = 6  # JSON: generated ids; the reply brings the last
CHUNK = 7  # the next bytes of the file being uploaded; no ticket

# Between boards. `stage` is the one to run next.
ACTIVATION = 8  # a vector
GRADIENT = 9  # a vector
UPDATE = 10  # follows a batch's last gradient; stream 1 asks for a checkpoint

# The gradient's squared length so far and its exponent; rate, decay, pull, clip, and 1 to measure importance
UPDATE_LAYOUT = "<hhHHHBB"

# MAC, boot count, beats since boot, load (0-255), free bytes, tokens done, frames resent, frames refused;
# then on the link to other boards, frames and bytes sent, and frames and bytes received
HEARTBEAT_LAYOUT = "<6sIIBIIIIIIII"
HEARTBEAT_MS = 500


def pack(kind: int, plan: int, position: int, body: "Buffer" = b"", stage: int = 0) -> bytes:
    return struct.pack(LAYOUT, kind, 0, plan, stage, position) + body


def header(message: "Buffer") -> "tuple[int, ...]":
    return struct.unpack_from(LAYOUT, message)
