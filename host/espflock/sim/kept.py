"""A folder in which virtual boards keep their flash, MACs and key from one start to the next."""

import contextlib
import dataclasses
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from espflock.devices.private import read_record
from espflock.errors import UserError
from espflock.files import write_whole
from espflock.sim import hardware

_VERSION = 1
_RECORD, _LOCK = "boards.json", "lock"


@dataclass(frozen=True)
class Boards:
    profiles: list[str]
    link: str
    baud: int
    topology: str
    architecture: str  # of the machine code on their flash
    macs: list[str]
    key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)


def new_macs(count: int) -> list[str]:
    seed = secrets.randbits(64)
    return [hardware.mac_address(index, seed).hex(":") for index in range(count)]


def read_boards(folder: Path) -> Boards | None:
    path = folder / _RECORD
    if not path.is_file():
        return None
    cure = "Put it back from a backup, or name another folder."
    boards = Boards(**read_record(path, _VERSION, vars(Boards([], "", 0, "", "", [])), cure))
    if not (
        re.fullmatch("[0-9a-f]{32}", boards.key)
        and len(boards.macs) == len(boards.profiles) > 0
        and all(re.fullmatch("([0-9a-f]{2}:){5}[0-9a-f]{2}", mac) for mac in boards.macs)
    ):
        raise UserError(f"{path} is damaged. {cure}")
    return boards


@contextlib.contextmanager
def keep_boards(folder: Path, wanted: Boards) -> Iterator[Boards]:
    """Locks the folder, and gives the boards that it holds. An empty one gets those that are wanted."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if path.suffix != ".part"} - {_LOCK, ".DS_Store"}
        if names and _RECORD not in names:
            raise UserError(f"{folder} holds other files, and no {_RECORD}. Name a new or empty folder.")
        lock = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"Another `espflock sim` uses {folder}. Stop it, or name another folder.") from None
    except OSError as error:
        raise UserError(f"Cannot keep boards in {folder}: {error.strerror}. Name another folder.") from None
    with lock:
        if held := read_boards(folder):
            _check_same(folder, held, wanted)
        else:
            record = {"version": _VERSION} | dataclasses.asdict(wanted)
            write_whole(folder / _RECORD, json.dumps(record, indent=2).encode(), private=True)
            write_whole(folder / ".gitignore", b"*\n", private=True)  # the folder holds the cluster's key
        yield held or wanted


def _check_same(folder: Path, held: Boards, wanted: Boards) -> None:
    if held.profiles != wanted.profiles:
        raise UserError(
            f"{folder} holds other boards: {','.join(held.profiles)}. "
            "Leave BOARDS out, or name another folder."
        )
    for option in ("link", "baud", "topology"):
        if getattr(held, option) != getattr(wanted, option):
            raise UserError(
                f"The boards in {folder} were set up with --{option} {getattr(held, option)}. "
                "Leave the option out, or name another folder."
            )
    if held.architecture != wanted.architecture:
        raise UserError(
            f"The boards in {folder} hold machine code for {held.architecture}, and this MicroPython runs "
            f"{wanted.architecture}. Set ESPFLOCK_MICROPYTHON as it was then, or name another folder."
        )
