"""A frame as one line for people."""

from espflock.units import size_text
from flockcore import frames, membership, messages

_TYPES = {frames.ACK: "ack", frames.GAP: "gap", frames.OPEN: "open", frames.OFFER: "offer"}
_TEXT_KINDS = {
    messages.CALL: "call",
    messages.REPLY: "reply",
    messages.ERROR: "error",
    messages.TOKENS: "tokens",
}


def heartbeat_text(beat: membership.Heartbeat) -> str:
    return (
        f"heartbeat {beat.beat} of boot {beat.boots}: plan {beat.plan}, load {beat.load / 255:.0%}, "
        f"{size_text(beat.free)} free, {beat.tokens} tokens, {beat.resends} resent, {beat.damaged} refused"
    )


def frame_text(frame: bytes) -> str:
    """For any frame but a heartbeat."""
    frame_type, payload = frames.type_of(frame), frame[frames.HEADER :]
    place = f"connection {frames.field(frame, frames.CONNECTION):06x}, number {frames.sequence_of(frame)}"
    if frame_type >= frames.ACK:
        return f"{_TYPES.get(frame_type, f'frame of type {frame_type}')} ({place})"
    if not frame_type & frames.FIRST or len(payload) < messages.BODY:
        return f"{len(payload)} more bytes of a message ({place})"
    kind, _, plan, _, ticket = messages.header(payload)
    body = payload[messages.BODY :].decode(errors="backslashreplace").rstrip()
    name = _TEXT_KINDS.get(kind, f"message of kind {kind}")
    return f"{name} (plan {plan}, ticket {ticket}): {body}{'' if frame_type & frames.LAST else ' ...'}"
