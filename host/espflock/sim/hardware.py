"""What a kind of board calls itself, prints at boot and has for memory."""

import hashlib
from dataclasses import asdict, dataclass

from espflock.devices.firmware import machine_code_in_heap
from espflock.devices.profiles import GROWTH_MARGIN, LEFT_FOR_WIFI, Profile

RELEASE = "1.29.0"
VERSION = f"v{RELEASE} on 2026-08-24"
DRIVER_RESERVE = 20_000  # the radio hears nothing once less is free
WIFI_BYTES = 49_152
_SMALL_REGIONS = (21_000, 16_600)  # of the system's heap, which Wi-Fi fills

# Outside the chip's heap, by word size, with 25 kB to spare. Each collection walks all of it several times.
_STAND_IN_HEAP = {32: 170_000, 64: 244_000}
_WIDER_STAGES = 5_000  # on 64 bits, for the code that a plan imports; `extra_heap` is for the idle firmware


@dataclass(frozen=True)
class Kind:
    board_name: str
    boot_button: int
    pins: list[int]


CHIPS = {
    "ESP32": Kind("Generic ESP32 module", 0, [*range(24), 25, 26, 27, *range(32, 40)]),
    "ESP32-S2": Kind("Generic ESP32S2 module", 0, [*range(22), *range(26, 47)]),
    "ESP32-S3": Kind("Generic ESP32S3 module", 0, [*range(22), *range(26, 49)]),
    "ESP32-C3": Kind("ESP32C3 module", 9, [*range(22)]),
    "ESP32-C6": Kind("ESP32C6 module", 9, [*range(31)]),
    "ESP32-P4": Kind("Generic ESP32P4 module", 35, [*range(24), *range(26, 55)]),
}


@dataclass(frozen=True)
class Reset:
    number: int  # what machine.reset_cause() gives
    rom_name: str = ""
    last_words: str = ""


RESETS = {
    "power": Reset(1, "0x1 (POWERON_RESET)"),
    "brownout": Reset(1, "0xc (SW_CPU_RESET)", "E BOD: Brownout detector was triggered\n\n"),
    "hard": Reset(2, "0xc (SW_CPU_RESET)"),
    "panic": Reset(2, "0xc (SW_CPU_RESET)", "Guru Meditation Error: Core  0 panic'ed.\n\nRebooting...\n"),
    "watchdog": Reset(3, "0x7 (TG0WDT_SYS_RESET)"),
    "deep sleep": Reset(4, "0x5 (DEEPSLEEP_RESET)"),
    "soft": Reset(5),
}


def mac_address(index: int, seed: int) -> bytes:
    """A locally administered address. Like a chip's, it leaves the next three free for other interfaces.

    They rise with the index, since the host lists boards without a port by MAC.
    """
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return bytes([2, index, *digest[1:4], 4 * index & 255])


def boot_noise(profile: Profile, cause: str) -> bytes:
    """The glitch of a line that comes up, which is not UTF-8, then text like the ROM's."""
    text = (
        f"ESP-ROM:{profile.chip.lower().replace('-', '')}\n"
        f"rst:{RESETS[cause].rom_name},boot:0x8 (SPI_FAST_FLASH_BOOT)\n"
        "mode:DIO, clock div:1\nload:0x3fce2820,len:0xeac\nentry 0x403c88b8\n"
    )
    return b"\x00\xfe\x80\xe0" + text.replace("\n", "\r\n").encode()


def heap_areas(profile: Profile, extra_heap: int) -> list[int]:
    """Python's first area, then the system's regions, the largest first.

    They are sized so that the firmware finds the profile's heap. The first ESP32's are as measured.
    """
    first = profile.first_area
    if profile.psram:
        return [first + extra_heap, _with_tables(profile.heap - first), WIFI_BYTES + DRIVER_RESERVE + 1000]
    second = _with_tables(profile.heap - first + GROWTH_MARGIN)
    if second < _with_tables(first + extra_heap) + 2000:  # no area is smaller than the first
        return [profile.heap + extra_heap, WIFI_BYTES, DRIVER_RESERVE - 7_900, 8_000]
    largest = second + LEFT_FOR_WIFI + WIFI_BYTES - sum(_SMALL_REGIONS)
    return [first + extra_heap, largest, *_SMALL_REGIONS]


def late_code_bytes(profile: Profile) -> int:
    """The machine code that takes heap only once the language model's kernels are imported.

    Other chips' heaps grow by doubling, which these few bytes do not change, so they pay from the start.
    """
    spared = machine_code_in_heap(profile) - machine_code_in_heap(profile, with_language=False)
    return spared * (profile.chip == "ESP32-C3")


def _with_tables(size: int) -> int:
    """The collector's tables take 3 parts in 128 of an area."""
    return size * 128 // 125


def interpreter_heap(profile: Profile, extra_heap: int, bits: int) -> int:
    return _with_tables(sum(heap_areas(profile, extra_heap)) + _STAND_IN_HEAP[bits])


def settings(profile: Profile, extra_heap: int) -> dict[str, object]:
    """What every board of this kind reads in board/outside.py: its profile, and what follows from that."""
    spiram = profile.chip == "ESP32" and profile.psram  # which has an image of its own
    return asdict(profile) | {
        "psram": profile.psram,
        "wifi_6": profile.chip == "ESP32-C6",
        "uarts": [1, 2, 3, 4] if profile.chip == "ESP32-P4" else [uart[0] for uart in profile.uarts],
        "pins": CHIPS[profile.chip].pins,
        "heap_areas": heap_areas(profile, extra_heap),
        "heap_for_stages": _WIDER_STAGES * (extra_heap > 0),
        "late_code": ["flock.kernels.language", late_code_bytes(profile)],
        "driver_reserve": DRIVER_RESERVE,
        "wifi_bytes": WIFI_BYTES,
        "machine": f"{CHIPS[profile.chip].board_name}{' with SPIRAM' * spiram} with {profile.chip}",
        "build": "ESP32_GENERIC" + profile.chip[5:].replace("-", "_") + "-SPIRAM" * spiram,
        "release": RELEASE,
        "version": VERSION,
    }
