"""Files on the PC that only their owner may read: the key, copies of boards, the list of devices."""

import json
from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.files import write_whole
from espflock.locations import state_dir


def private_dir() -> Path:
    return state_dir() / "private"


def make_private_dir() -> Path:
    """Windows has no file modes, but there too this mode gives a folder to its owner alone."""
    private_dir().mkdir(0o700, parents=True, exist_ok=True)
    return private_dir()


def write_private(path: Path, data: bytes) -> None:
    make_private_dir()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, data, private=True)


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    write_private(path, json.dumps({"version": version} | record, indent=2).encode())


def read_record(path: Path, version: int, empty: dict[str, Any], cure: str) -> dict[str, Any]:
    """`empty` stands for a missing file, and gives each field's type. Lists and mappings hold text.

    No error quotes the contents.
    """
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return empty
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {cure}") from None
    except (ValueError, RecursionError):
        record = None
    if isinstance(record, dict) and record.get("version", version) != version:
        raise UserError(f"{path} is from another version of espflock. Upgrade espflock.")
    if not isinstance(record, dict) or not all(_is_like(record.get(name), empty[name]) for name in empty):
        raise UserError(f"{path} is damaged. {cure}")
    return {name: record[name] for name in empty}


def _is_like(value: object, empty: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return type(value) is type(empty) and all(isinstance(item, str) for item in items)
