"""How long chips and links take. Each constant is an estimate, explained in docs/reference/performance.md."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from espflock.devices.profiles import Profile

if TYPE_CHECKING:  # virtual boards start sooner without numpy
    from espflock.models.cost import Work

CYCLES_AN_INSTRUCTION = 1.3
# A measured row of 20 vector and 6 other instructions took 37.1 cycles. The 6 took at least one each.
# After a change to either of these two, fit `kernel_costs` again.
CYCLES_A_VECTOR_INSTRUCTION = 1.6
CALL_S = 21e-6  # one kernel call from Python, at 240 MHz
COLLECTION_CYCLES_A_BYTE = 8  # that is alive, since marking reads every word of every buffer
HEAP_WALK_S_PER_BYTE = 77e-3 / 8e6  # of the whole heap, for gc.mem_free or gc.mem_alloc
CONSOLE_CALLS_A_CHARACTER = 2  # a board polls and reads its console a byte at a time
CONSOLE_BYTES_PER_S = 8000  # of payload, from any board, and to one behind a bridge
CONSOLE_RUN_BYTES_PER_S = 137_500  # that one long read takes, at 240 MHz
USB_BYTES_PER_S = 1e6  # to native USB, until the board holds the PC back
CONSOLE_DELAY_S = 1e-3  # a USB frame
FLASH_ERASE_S = 45e-3  # a block of 4 kB
FLASH_BYTES_PER_S = 256 / 0.7e-3  # written
FLASH_READ_S = 83e-6  # to begin one read
FLASH_READ_BYTES_PER_S = 7.7e6  # once it has begun
FILE_READ_BYTES = 128  # in each read by the filesystem
WIRE_DELAY_BYTES = 2  # the silence after which a UART's driver hands on what it has

RADIO_FRAME_S = 0.65e-3  # processor time at each end, with encryption
RADIO_SLOW_BYTES_PER_S = 25_000  # at the default rate
RADIO_FAST_OVERHEAD_S = 0.35e-3 - 172 * 8 / 24e6  # since 172 bytes take 0.35 ms at RATE_24M
WIRE_FRAME_S = 0.48e-3
LONG_RADIO_BYTE_S = 1.08e-6  # more for each byte beyond a short frame
LONG_WIRE_BYTE_S = 0.28e-6
CONSOLE_LINE_S = 0.85e-3
INTERRUPT_S = 5e-6  # of a UART
BITS_A_BYTE = 10  # on a wire, with its start and stop bits


@dataclass(frozen=True)
class Slowness:
    """For each kind of work, a board's measured time over the estimated."""

    instructions: float = 1.0  # inside a kernel
    calls: float = 1.0
    psram: float = 1.0
    frames: float = 1.0
    flash: float = 1.0  # reading it


AS_ESTIMATED = Slowness()


def as_ordinary_instructions(instructions: float, vector: float) -> float:
    """How many take as long as these, of which `vector` are the vector unit's. `Work` counts in them."""
    return instructions + vector * (CYCLES_A_VECTOR_INSTRUCTION / CYCLES_AN_INSTRUCTION - 1)


def compute_seconds(work: "Work", profile: Profile, slowness: Slowness = AS_ESTIMATED) -> float:
    cycles = work.instructions * CYCLES_AN_INSTRUCTION * slowness.instructions
    cycles += work.calls * CALL_S * 240e6 * slowness.calls
    read = work.weight_bytes + work.spilled_bytes
    reading = read / profile.psram_bytes_per_s * slowness.psram if profile.psram else 0
    return cycles / (profile.clock_mhz * 1e6) + reading


def collection_seconds(alive_bytes: float, profile: Profile, slowness: Slowness = AS_ESTIMATED) -> float:
    marking = COLLECTION_CYCLES_A_BYTE * slowness.instructions / (profile.clock_mhz * 1e6)
    return alive_bytes * (marking + (slowness.psram / profile.psram_bytes_per_s if profile.psram else 0))


def console_reading_seconds(characters: float, profile: Profile, slowness: Slowness = AS_ESTIMATED) -> float:
    """Of a board's processor."""
    return characters * CONSOLE_CALLS_A_CHARACTER * CALL_S * slowness.calls * 240 / profile.clock_mhz


def console_run_seconds(characters: float, profile: Profile) -> float:
    """Of a board's processor, if it reads many at once."""
    return characters / CONSOLE_RUN_BYTES_PER_S * 240 / profile.clock_mhz


def flash_read_seconds(size: float, reads: float, slowness: Slowness = AS_ESTIMATED) -> float:
    """For so many bytes in all, in so many reads of the partition."""
    return (reads * FLASH_READ_S + size / FLASH_READ_BYTES_PER_S) * slowness.flash


def file_read_seconds(size: float, slowness: Slowness = AS_ESTIMATED) -> float:
    return flash_read_seconds(size, size / FILE_READ_BYTES, slowness)


def console_seconds(characters: float) -> float:
    return characters * 3 / 4 / CONSOLE_BYTES_PER_S  # base64


def console_input_seconds(characters: float, profile: Profile) -> float:
    return console_seconds(characters) if profile.console == "bridge" else characters / USB_BYTES_PER_S


def wire_seconds(size: float, baud: int) -> float:
    return size * BITS_A_BYTE / baud


def air_seconds(size: float, megabits: int) -> float:
    """At the quick rates, most of a frame's time is its preamble, the gaps and the radio's own answer."""
    if megabits in (1, 2, 5, 11):
        return size / RADIO_SLOW_BYTES_PER_S / megabits
    return RADIO_FAST_OVERHEAD_S + size * 8 / (megabits * 1e6)
