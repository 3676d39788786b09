"""Which boards are there, from their heartbeats. Times are milliseconds that do not wrap."""

import struct

from flockcore import frames, messages

if False:
    from flockcore.frames import Buffer

ALIVE = "alive"
SUSPECT = "suspect"
INACTIVE = "inactive"

SUSPECT_MS = 1200  # two heartbeats missed; the host then asks the board directly
INACTIVE_MS = 2600  # five


class Heartbeat:
    def __init__(self, message: "Buffer") -> None:
        _, _, self.plan, _, self.lease = messages.header(message)
        fields = struct.unpack_from(messages.HEARTBEAT_LAYOUT, message, messages.BODY)
        self.mac: bytes = fields[0]
        self.boots: int = fields[1]
        self.beat: int = fields[2]
        self.load: int = fields[3]
        self.free: int = fields[4]
        self.tokens: int = fields[5]
        self.resends: int = fields[6]
        self.damaged: int = fields[7]
        self.frames_sent, self.bytes_sent, self.frames_received, self.bytes_received = fields[8:]


def heartbeat_in(frame: "Buffer") -> "Heartbeat | None":
    message = frame[frames.HEADER :]
    size = messages.BODY + struct.calcsize(messages.HEARTBEAT_LAYOUT)
    if frames.type_of(frame) == frames.CAST and len(message) == size and message[0] == messages.HEARTBEAT:
        return Heartbeat(message)
    return None


def state_after(silence: int) -> str:
    return ALIVE if silence < SUSPECT_MS else SUSPECT if silence < INACTIVE_MS else INACTIVE


class Membership:
    def __init__(self) -> None:
        self.latest: dict[bytes, Heartbeat] = {}
        self.heard_at: dict[bytes, int] = {}

    def hear(self, heartbeat: Heartbeat, now: int) -> None:
        """A repeated or replayed heartbeat changes nothing."""
        known = self.latest.get(heartbeat.mac)
        if known is None or (heartbeat.boots, heartbeat.beat) > (known.boots, known.beat):
            self.latest[heartbeat.mac] = heartbeat
            self.heard_at[heartbeat.mac] = now

    def state(self, mac: bytes, now: int) -> str:
        return state_after(now - self.heard_at[mac])
