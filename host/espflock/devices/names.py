"""The names that an owner has given to boards. They are kept on the PC, by MAC, and cost a board nothing."""

import contextlib
import re
import unicodedata
from pathlib import Path

from espflock.devices.private import private_dir, read_record, write_record
from espflock.errors import UserError

LONGEST = 17  # as a MAC, which tables have room for

_VERSION = 1
_MAC = re.compile(r"[0-9a-f]{2}([:-]?)[0-9a-f]{2}(\1[0-9a-f]{2}){4}", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_][\w-]*")
_PORT = re.compile(r"(com|cnc[ab]|tty[a-z]*)\d+", re.IGNORECASE)
_OF_A_SPLIT = re.compile(r"auto|all|embedding|head|(attention|feed-?forward)-?\d+", re.IGNORECASE)


def _path() -> Path:
    return private_dir() / "names.json"


def names() -> dict[str, str]:
    """By MAC."""
    cure = "Mend it, or delete it and name the boards again."
    stored: dict[str, str] = read_record(_path(), _VERSION, {"names": {}}, cure)["names"]
    valid = (_as_mac(mac) == mac and not objection(name) for mac, name in stored.items())
    if not all(valid) or len(set(map(_folded, stored.values()))) < len(stored):
        raise UserError(f"{_path()} is damaged. {cure}")
    return stored


def given_name(mac: str | bytes) -> str | None:
    """A record that cannot be read ends no run. Whatever takes a name reports it."""
    with contextlib.suppress(UserError, OSError):
        return names().get(mac.hex(":") if isinstance(mac, bytes) else mac)
    return None


def shown(mac: str | bytes) -> str:
    """What people call the board."""
    return given_name(mac) or (mac.hex(":") if isinstance(mac, bytes) else mac)


def mac_of(word: str) -> str | None:
    """Of the board that a MAC or a name stands for. None for any other word."""
    if objection(word):
        return _as_mac(word)
    return next((mac for mac, name in names().items() if _folded(name) == _folded(word)), None)


def unknown_name(word: str) -> str:
    known = ", ".join(sorted(names().values()))
    cure = f"The names are: {known}." if known else "`espflock name PORT NAME` gives a board one."
    return f"No board has the name '{word}'. {cure}"


def objection(name: str) -> str | None:
    """Why this cannot be a name."""
    name = unicodedata.normalize("NFC", name)
    if _as_mac(name):
        return "it reads as a MAC"
    if not _WORD.fullmatch(name):
        return "a name begins with a letter, and has only letters, digits, - and _"
    if len(name) > LONGEST:
        return f"it is longer than {LONGEST} characters"
    if _PORT.fullmatch(name):
        return "it reads as a port"
    return "--split gives that word a meaning" if _OF_A_SPLIT.fullmatch(name) else None


def check_name(name: str) -> None:
    if reason := objection(name):
        raise UserError(f"'{name}' cannot be a board's name: {reason}. Choose another, such as left-1.")


def rename(mac: str, name: str | None) -> None:
    """None removes its name."""
    kept = {other: each for other, each in names().items() if other != mac}
    if name is not None:
        check_name(name)
        if (holder := mac_of(name)) not in (None, mac):
            raise UserError(
                f"Board {holder} already has the name '{name}'. "
                f"Choose another, or first run `espflock name {name} --remove`."
            )
        kept[mac] = unicodedata.normalize("NFC", name)
    write_record(_path(), _VERSION, {"names": kept})


def _as_mac(word: str) -> str | None:
    return bytes.fromhex(re.sub("[:-]", "", word)).hex(":") if _MAC.fullmatch(word) else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
