"""Copies of what was on a board: a folder for each MAC, and in it zip files that are never written twice."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from espflock.devices.private import private_dir, read_record, write_private, write_record
from espflock.errors import RunError, UserError

_VERSION = 1
_ABOUT = "copy.json"
_FLASH = "flash.bin"


@dataclass(frozen=True)
class Copy:
    """Files and folders by their paths on the board, or else the whole flash."""

    files: dict[str, bytes] = field(default_factory=dict)
    folders: frozenset[str] = frozenset()
    flash: bytes | None = None


def _pack(copy: Copy) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        about = {"version": _VERSION, "files": list(copy.files), "folders": sorted(copy.folders)}
        archive.writestr(_ABOUT, json.dumps(about, indent=2))
        for path, data in copy.files.items():
            archive.writestr("files" + path, data)
        if copy.flash is not None:
            archive.writestr(_FLASH, copy.flash)
    return packed.getvalue()


def _unpack(path: Path) -> Copy:
    try:
        with zipfile.ZipFile(path) as archive:  # checks each member's CRC
            about = json.loads(archive.read(_ABOUT))
            if about["version"] != _VERSION:
                raise UserError(f"{path} is from another version of espflock. Upgrade espflock.")
            files = {name: archive.read("files" + name) for name in about["files"]}
            flash = archive.read(_FLASH) if _FLASH in archive.namelist() else None
            return Copy(files, frozenset(about["folders"]), flash)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"The copy {path} is missing or damaged. Put it back from a backup.") from error


class Backups:
    def __init__(self, mac: str) -> None:
        self.folder = private_dir() / "backups" / mac.replace(":", "-")
        self._index = self.folder / "index.json"
        cure = "Delete it. The zip files beside it hold your files."
        record = read_record(self._index, _VERSION, {"to_restore": [], "erasing": False}, cure)
        self._to_restore: list[str] = record["to_restore"]  # oldest first
        self.was_erasing: bool = record["erasing"]  # and no MicroPython has answered since
        self.saved: list[Path] = []

    def save(self, copy: Copy, to_restore: bool) -> None:
        """A copy that is not `to_restore` is kept all the same, for the owner to unpack."""
        if copy == Copy():
            return
        number = 1 + max((int(path.name[:4]) for path in self.folder.glob("[0-9]" * 4 + "-*.zip")), default=0)
        path = self.folder / f"{number:04}-{datetime.now():%Y%m%d}-{'flash' if copy.flash else 'files'}.zip"
        write_private(path, _pack(copy))
        if _unpack(path) != copy:
            raise RunError(f"The copy {path} does not read back right. Check this PC's disk.")
        self.saved.append(path)
        self._to_restore += [path.name] * to_restore
        self.mark_erasing(self.was_erasing)

    def mark_erasing(self, erasing: bool) -> None:
        self.was_erasing = erasing
        write_record(self._index, _VERSION, {"to_restore": self._to_restore, "erasing": erasing})

    def latest(self) -> Copy:
        """The newest copy of the flash, or else all copies of files made since, the newer over the older."""
        merged = Copy()
        for name in self._latest_names():
            copy = _unpack(self.folder / name)
            merged = Copy(merged.files | copy.files, merged.folders | copy.folders, copy.flash)
        return merged

    def mark_restored(self) -> None:
        self._to_restore = [name for name in self._to_restore if name not in self._latest_names()]
        self.mark_erasing(False)

    def _latest_names(self) -> list[str]:
        flashes = [at for at, name in enumerate(self._to_restore) if name.endswith("-flash.zip")]
        return self._to_restore[max(flashes, default=-1) + 1 :] or self._to_restore[-1:]
