"""MicroPython images: which one suits a chip, and whether a file is whole."""

import hashlib
import re
import struct
import threading
from dataclasses import dataclass
from pathlib import Path

from espflock.devices.firmware import OLDEST_MICROPYTHON
from espflock.devices.flashing.bootloader import Chip
from espflock.devices.profiles import Profile, profile, profiles
from espflock.errors import UserError
from espflock.locations import cache_dir
from espflock.units import size_text

# Espressif's compiler works round the fault. Neither viper nor our own code generator does.
FAULTY_PSRAM = "before revision 3, an ESP32 can compute wrongly in PSRAM"

# magic, segments, chip id, whether a SHA-256 follows
_HEADER = struct.Struct("<BB10xH9xB")
_MAGIC = 0xE9
_APPLICATION_MAGIC = b"\x32\x54\xcd\xab"  # begins an application's first segment
_PARTITION_TABLE = 0x8000
_LARGEST_FILE = 32 << 20
_STOCK_FLASH = 4 << 20
_TIMEOUT_S = 30
_OWN_COPY = "To use a copy that you trust, save it under another name, and give that with --image."
_DOWNLOADING = threading.Lock()


@dataclass(frozen=True)
class Image:
    name: str
    chip: str
    offset: int
    data: bytes


def _stock_name(stock: Profile) -> str:
    return stock.image_url.rpartition("/")[2]


def _matches_own_hash(data: bytes, start: int) -> bool:
    """A bootloader or application is segments, a checksum that ends a 16-byte row, and their hash."""
    try:
        _, segments, _, hashed = _HEADER.unpack_from(data, start)
        end = start + _HEADER.size
        for _ in range(segments):
            end += 8 + struct.unpack_from("<4xI", data, end)[0]
    except struct.error:
        return False
    end = (end | 15) + 1
    return not hashed or hashlib.sha256(data[start:end]).digest() == data[end : end + 32]


def _is_whole(data: bytes, offset: int) -> bool:
    if not _HEADER.unpack_from(data)[3]:
        return True  # built without hashes, so there is nothing to compare
    table = data[_PARTITION_TABLE - offset :][:0xC00].ljust(0xC00)
    entries = struct.iter_unpack("<3sxI24x", table)
    application = next((address - offset for kind, address in entries if kind == b"\xaa\x50\x00"), 0)
    return application > 0 and _matches_own_hash(data, 0) and _matches_own_hash(data, application)


def read_image(path: Path) -> Image:
    cure = "Download the .bin file for your chip from micropython.org again."
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise UserError(f"{path} is not a file of at most {size_text(_LARGEST_FILE)}. Check --image.")
    data = path.read_bytes()
    if len(data) < _HEADER.size or data[0] != _MAGIC:
        raise UserError(f"{path} is not an ESP32 image. {cure}")
    if data[32:36] == _APPLICATION_MAGIC:
        raise UserError(f"{path} is an application with no bootloader, as .app-bin files are. {cure}")
    chip_id = _HEADER.unpack_from(data)[2]
    kind = next((each for each in profiles().values() if each.chip_id == chip_id), None)
    if kind is None:
        raise UserError(f"{path} is for a chip that espflock does not know (id {chip_id}). {cure}")
    expected = {each.image_sha256 for each in profiles().values() if _stock_name(each) == path.name}
    if expected - {hashlib.sha256(data).hexdigest()}:
        raise UserError(f"{path} has the name of a stock image, but the wrong hash. {cure} {_OWN_COPY}")
    if not _is_whole(data, kind.image_offset):
        raise UserError(f"{path} is damaged or cut short: it does not match the hash inside it. {cure}")
    return Image(path.name, kind.chip, kind.image_offset, data)


def stock_image(stock: Profile) -> Image:
    import pooch

    target = cache_dir() / "images" / _stock_name(stock)
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_S)
    cure = "Nothing was erased. Try again, or download it yourself and give it with --image."
    try:
        with _DOWNLOADING:
            known_hash = f"sha256:{stock.image_sha256}"
            pooch.retrieve(stock.image_url, known_hash, target.name, target.parent, downloader=downloader)
    except OSError as error:
        raise UserError(f"Could not download {stock.image_url} ({type(error).__name__}). {cure}") from error
    except ValueError as error:
        raise UserError(
            f"What came from {stock.image_url} has the wrong hash. Nothing was erased. Try again. {_OWN_COPY}"
        ) from error
    return read_image(target)


def profiles_of(chip: str) -> list[Profile]:
    """Smallest first."""
    found = sorted((each for each in profiles().values() if each.chip == chip), key=lambda each: each.heap)
    if not found:
        known = ", ".join(sorted({each.chip for each in profiles().values()}))
        raise UserError(f"espflock does not run on the {chip}. Use one of: {known}.")
    return found


def how_to_get(chip: str, revision: int | None) -> str | None:
    """For a chip whose image is never downloaded, since no hash of it is known. So far that is the P4."""
    stock = profiles_of(chip)[0]
    if stock.image_sha256:
        return None
    if revision is None:
        which = "the plain one for a chip of revision 3 or later, and PRE_REV3 for an earlier one"
    else:
        which = f"{'the plain one' if revision >= 3 else 'PRE_REV3'}, as this chip is of revision {revision}"
    return (
        f"Download MicroPython {OLDEST_MICROPYTHON[0]}.{OLDEST_MICROPYTHON[1]} or later for the {chip} from "
        f"{stock.image_url} and give its .bin file with --image. Of the variants, take {which}."
    )


def stock_choices(chip: Chip, wanted: Profile | None) -> list[Profile]:
    """Whose images to write. A second one is for a board that shows no PSRAM with the first."""
    if chip.flash_size < _STOCK_FLASH or (chip.name == "ESP32" and "Single Core" in chip.features):
        raise UserError(
            "The stock image needs 4 MB of flash, and on the first ESP32 two cores. "
            "Give the D2WD or UNICORE variant from micropython.org with --image."
        )
    if chip.name == "ESP32" and chip.revision is not None and chip.revision < 3:
        if wanted and wanted.psram:
            raise UserError(f"Nothing was erased: {FAULTY_PSRAM}. Leave out --profile.")
        return [profile("esp32")]
    if wanted:
        return [wanted]
    if chip.name == "ESP32-S3" and re.search("Embedded PSRAM (8|16)MB", chip.features):
        return [profile("esp32-s3-psram")]  # octal; the plain image finds quad PSRAM by itself
    if chip.name == "ESP32" and "Embedded PSRAM" in chip.features:
        return [profile("esp32-psram")]
    # A WROVER's PSRAM shows only to the SPIRAM image, whose workarounds cost other boards speed and RAM.
    # Flash inside the package uses the pins that it would try.
    if chip.name == "ESP32" and "Embedded Flash" not in chip.features:
        return [profile("esp32-psram"), profile("esp32")]
    return profiles_of(chip.name)[:1]
