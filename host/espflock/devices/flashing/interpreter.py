"""The MicroPython that a board runs, and whether the firmware can run on it."""

import re
from dataclasses import dataclass

from espflock.devices.firmware import OLDEST_MICROPYTHON
from espflock.devices.flashing.images import FAULTY_PSRAM, profiles_of
from espflock.devices.profiles import Profile, has_radio
from espflock.errors import UserError

_MPY = (6, 3)
_ARCHITECTURES = {1: "x86", 2: "x64", 10: "xtensawin", 11: "rv32imc"}  # the first two are virtual boards
_PSRAM_BYTES = 1_000_000  # more than any chip has inside

# Prints the arguments of `Interpreter`. It must run on old releases too.
SURVEY = """
import binascii, os, sys
def has(name):
    try:
        return bool(__import__(name))
    except ImportError:
        return False
i = sys.implementation
if i.name != 'micropython':
    print(None)
elif sys.platform != 'esp32':
    print(repr(sys.platform))
else:
    import esp32, machine, network
    name = os.uname().machine
    mac = network.WLAN(network.STA_IF).config('mac') if 'C6' in name.split()[-1] else machine.unique_id()
    areas = esp32.idf_heap_info(esp32.HEAP_DATA) if hasattr(esp32, 'idf_heap_info') else ()
    print(repr((
        name, binascii.hexlify(mac, ':').decode(), tuple(i.version[:3]), getattr(i, '_mpy', 0),
        sum(area[0] for area in areas), [m for m in ('espnow', 'cryptolib') if not has(m)],
    )) if os.statvfs('/')[2] else None)
"""

# Of the first ESP32: 1 from revision 3 on, by the three bits that esptool reads.
IS_REVISION_3 = """
from machine import mem32
print(mem32[0x3FF5A00C] >> 15 & mem32[0x3FF5A014] >> 20 & mem32[0x3FF6607C] >> 31 & 1)
"""


@dataclass(frozen=True)
class Interpreter:
    machine: str
    mac: str
    version: tuple[int, int, int]
    mpy: int
    ram: int
    missing_modules: list[str]
    has_faulty_psram: bool = False

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def chip(self) -> str:
        """As esptool names it. The machine ends in ESP32C3, ESP32-S3FH4R2, ESP32-D2WD and the like."""
        family = re.search(r"ESP32[-_]?([CHPS]\d+)", self.machine.rpartition(" with ")[2].upper())
        return f"ESP32-{family[1]}" if family else "ESP32"

    @property
    def architecture(self) -> str | None:
        return _ARCHITECTURES.get(self.mpy >> 10 & 15)

    @property
    def has_psram(self) -> bool:
        return self.ram > _PSRAM_BYTES

    @property
    def profile(self) -> Profile:
        alike = [each for each in profiles_of(self.chip) if each.psram == self.has_psram]
        if not alike:
            having = "with" if self.has_psram else "without"
            raise UserError(f"espflock does not run on an {self.chip} {having} PSRAM. Use another board.")
        return min(alike, key=lambda each: abs(each.heap - self.ram))

    @property
    def flaw(self) -> str | None:
        """Why it must be replaced."""
        if self.version < OLDEST_MICROPYTHON:
            return f"MicroPython {self.release} is older than {OLDEST_MICROPYTHON[0]}.{OLDEST_MICROPYTHON[1]}"
        if (self.mpy & 255, self.mpy >> 8 & 3) != _MPY or not self.architecture:
            return f"MicroPython {self.release} cannot load the firmware's machine code"
        if missing := [name for name in self.missing_modules if name != "espnow" or has_radio(self.chip)]:
            return f"MicroPython {self.release} was built without {' and '.join(missing)}"
        return f"Its MicroPython uses PSRAM, and {FAULTY_PSRAM}" if self.has_faulty_psram else None
