"""How long an upload takes. A chip reads nothing while it writes to flash, so those times add up."""

from collections.abc import Sequence

from espflock.devices import speeds
from espflock.devices.firmware import HEAP_BYTES, expected_capacity
from espflock.devices.profiles import Profile
from flockcore import delivery, frames, lines, messages

_BLOCK = 4096
_CRC = 4
_SINGLE_CHARACTERS = 3  # of a line, beside the one before each run
_COPIES, _GARBAGE_A_LINE = 6, 1000  # of a frame on its way from the console, and bytes
_FILE_S = 0.12  # to make, check and name one, on paced boards
_OVERHEAD = 1.15  # saving and the like, on paced boards


def upload_seconds(shares: Sequence[tuple[int, Profile]], files: Sequence[int] = ()) -> dict[str, float]:
    """For each board's bytes: with every board on USB, and with the first relaying for the others.

    `files` counts each board's, where they are many.
    """
    each = [_storing(size) + _receiving(size, profile, frames.LONG_FRAME) for size, profile in shares]
    for board, count in enumerate(files):
        each[board] += count * _FILE_S
    (_, relay), *others = shares
    one_port = each[0]
    for size, profile in others:
        frame = frames.LONG_FRAME if relay.psram and profile.psram else frames.MAX_FRAME
        one_port += _receiving(size, relay, frame, relays=True)
    return {"upload_s": max(each), "upload_one_port_s": max(one_port, *each)}


def _storing(size: int) -> float:
    """littlefs reads back what it writes, and the board then reads the whole file for its hash."""
    writing = size / _BLOCK * speeds.FLASH_ERASE_S + size / speeds.FLASH_BYTES_PER_S
    return _OVERHEAD * (writing + 2 * speeds.file_read_seconds(size))


def _receiving(size: int, profile: Profile, frame: int, relays: bool = False) -> float:
    in_runs = (frame + _CRC) * 4 / 3
    singly = in_runs / lines.RUN_LENGTH + _SINGLE_CHARACTERS
    with_acks = 1 + 1 / (delivery.LONG_ACK_EVERY if frame > frames.MAX_FRAME else delivery.ACK_EVERY)
    work = speeds.console_run_seconds(in_runs, profile) + speeds.console_reading_seconds(singly, profile)
    work += with_acks * speeds.CONSOLE_LINE_S
    if not profile.psram:  # see `Node.run`
        between = max(expected_capacity(profile, False) // 6, 4096)
        garbage = _COPIES * frame + _GARBAGE_A_LINE
        work += garbage / between * speeds.collection_seconds(HEAP_BYTES[32], profile)
    if relays:
        work += with_acks * speeds.RADIO_FRAME_S + (frame - frames.MAX_FRAME) * speeds.LONG_RADIO_BYTE_S
    seconds = max(_OVERHEAD * work, speeds.console_input_seconds(in_runs + singly, profile))
    return seconds * size / (frame - frames.HEADER - messages.BODY)
