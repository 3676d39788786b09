"""Whether a board's lease is that of a live host, judged from its heartbeats.

A host that lives renews its lease every second. One that ends gives it back, and that of one which has died
runs out.
"""

import time

import serial

from espflock.errors import UserError
from flockcore import frames, lines, membership, messages

LEASE_MS = messages.LEASE_BEATS * messages.HEARTBEAT_MS
CURE = "Wait until that run has ended, or stop it"

_RUNNING_DOWN_MS = 3000  # after which a lease that nobody renews is well below a fresh one
_FRESH_BEATS = messages.LEASE_BEATS - 3
_ANSWER_S = 1.0
_GREETINGS = 3
# The firmware gives this a credit. A greeting could fill the input ring of a program that does not read.
_PROBE = b"#\r\n"
_PROMPT = b">>> "
_GREETING = frames.build(frames.CAST, frames.HOST, frames.EVERYONE, messages.pack(messages.DISCOVER, 0, 0))


def is_settled(lease: int, watched_ms: float) -> bool:
    """True if a heartbeat that came so long after the watch began shows the board to be free, or busy."""
    is_renewed = watched_ms > _RUNNING_DOWN_MS and lease >= _FRESH_BEATS
    return not lease or is_renewed or watched_ms > LEASE_MS + _RUNNING_DOWN_MS


def refuse_busy(connection: serial.Serial) -> bytes:
    """For whoever is about to stop a board's program, which a run may be using by radio or by wire.

    Returns all that it read.
    """
    connection.write(_PROBE)
    said, deadline = b"", time.monotonic() + _ANSWER_S
    while lines.CREDIT.rstrip() not in said:
        if time.monotonic() > deadline or said.endswith(_PROMPT):
            return said
        said += connection.read(1)
    started = heard_at = time.monotonic()
    taken, lease, greetings = len(said), 0, 0
    while time.monotonic() - heard_at < (LEASE_MS / 1000 if lease else _GREETINGS * _ANSWER_S):
        if time.monotonic() - started >= greetings * _ANSWER_S:
            greetings += 1
            connection.write(lines.encode_line(lines.TO_BOARD, _GREETING))
        said += connection.read(connection.in_waiting or 1)
        *whole, rest = said[taken:].split(b"\n")
        taken = len(said) - len(rest)
        if beats := list(filter(None, map(_own_heartbeat, whole))):
            lease, heard_at = beats[-1].lease, time.monotonic()
            if is_settled(lease, 1000 * (heard_at - started)):
                break
    if lease:
        raise UserError(f"This board is busy for another run, and is left alone. {CURE}.")
    return said


def _own_heartbeat(line: bytes) -> membership.Heartbeat | None:
    frame = lines.decode_line(lines.TO_HOST, line.strip())
    return membership.heartbeat_in(frame) if frame and not frame[frames.HOPS] else None
