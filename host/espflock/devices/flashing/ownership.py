"""Which of a board's files are espflock's, and which of the owner's stand in its way.

A file is ours only by its contents: the manifest on the board holds the hashes of what was installed.
Whatever the owner has edited is theirs.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from espflock.devices.deployment import TEXT
from espflock.devices.firmware import firmware_files, sources
from espflock.devices.flashing.filesystem import PARTIAL, folders_above, sha256
from espflock.devices.flashing.target import Target
from espflock.devices.network import SETTINGS_PATH
from espflock.errors import UserError

MANIFEST = "/espflock/installed.json"
STAGES = "/espflock/stages/"
MAIN = "/main.py"
MODEL_FOLDER = "/espflock/model/"  # what a board has learned lies elsewhere, and is its owner's
DEPLOYED = MODEL_FOLDER + "model.json"
_VERSION = 1
_STATE = re.compile(
    r"/espflock/(settings\.json|installed\.json|power\.json|boots(\.new)?|tier|turns|upload"
    r"|checkpoint[0-9]*|(stages|model)/[0-9a-f]+(\.part)?|model/model\.json)"
)
_STAGE = re.compile(STAGES + r"[0-9a-f]{24}(\.part)?")
_STOCK_BOOT_PY = "16f5b4bcb120e9a032242b47967e649a0cc577b41939e81ef7d4b4da181bd17f"  # MicroPython writes it


def manifest(hashes: Mapping[str, Collection[str]]) -> bytes:
    files = {path: sorted(hashes[path]) for path in sorted(hashes)}
    return json.dumps({"version": _VERSION, "firmware_files": files}, separators=(",", ":")).encode()


def _module_of(path: str) -> str | None:
    return re.sub(r"\.m?py$", "", path) if path.endswith((".py", ".mpy")) else None


def _import_names(firmware: Collection[str]) -> set[str]:
    """`import` looks in / before /lib, and prefers a folder x to x.py, and x.py to x.mpy."""
    modules = {module for path in firmware if path.startswith("/lib/") and (module := _module_of(path))}
    return modules | {f"{top}/{module.split('/')[2]}" for module in modules for top in ("", "/lib")}


class Contents:
    """What a board at its REPL holds now. This version's firmware needs no manifest to be ours."""

    def __init__(self, target: Target) -> None:
        assert target.interpreter
        self.board = board = target.filesystem()
        self.report, architecture = target.report, target.interpreter.architecture
        self.report("Looking at the files")
        listing = board.listing()
        self.files, self.folders = listing.files, listing.folders
        record = self.json(MANIFEST)
        if "firmware_files" in record and record.get("version") != _VERSION:
            raise UserError("A later espflock set this board up. Upgrade espflock.")
        hashes = {path: set(each) for path, each in record.get("firmware_files", {}).items()}
        uncompiled = {f"/lib/{name}": source.read_bytes() for name, source in sources().items()}
        for path, data in (uncompiled | (firmware_files(architecture) if architecture else {})).items():
            hashes.setdefault(path, set()).add(sha256(data))
        self.installed = {
            path: board.hash(path)
            for path in self.files
            if path in hashes and board.hash(path) in hashes[path]
        }
        is_set_up = "firmware_files" in record or "installed" in self.json(SETTINGS_PATH)
        self.state = {
            path for path in self.files if path.startswith(PARTIAL) or (is_set_up and _STATE.fullmatch(path))
        }
        if any(path.startswith(PARTIAL) for path in self.files):  # a first `deploy` was interrupted
            self.state |= set(filter(_STAGE.fullmatch, self.files))
        self.owners = set(self.files) - set(self.installed) - self.state
        if "/boot.py" in self.files and board.hash("/boot.py") == _STOCK_BOOT_PY:
            self.owners.remove("/boot.py")
        ours = folders_above([*self.installed, *self.state, *[STAGES + "*"] * is_set_up])
        self.owners_folders = self.folders - ours

    def json(self, path: str) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        try:
            value = json.loads(self.board.read(path)) if path in self.files else None
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {}

    def writers_part(self) -> set[str]:
        """A deployed language model's description, and the blobs of its adapter that lie here."""
        if self.json(DEPLOYED).get("kind") != TEXT:
            return set()
        stages = (path for path in self.state if path.startswith(STAGES))
        blobs = {path for path in stages if self.board.beginning(path, 4) == b"FLKA"}
        return blobs | {DEPLOYED}

    def replaced_by(self, files: Mapping[str, bytes], folders: Collection[str] = ()) -> set[str]:
        """The owner's files that cannot stay if `files` and `folders` are to exist."""
        needed = folders_above(files) | set(folders)
        return {
            path
            for path in self.owners
            if path in needed
            or not folders_above([path]).isdisjoint(files)
            or (path in files and self.board.hash(path) != sha256(files[path]))
        }

    def folders_in_the_way(self, firmware: Mapping[str, bytes]) -> set[str]:
        """Even an empty one hides a module of its name."""
        names = _import_names(firmware) - folders_above(firmware) | set(firmware)
        return {folder for folder in self.folders if not names.isdisjoint(folders_above([folder + "/*"]))}

    def in_the_way(self, firmware: Mapping[str, bytes]) -> set[str]:
        """Also those that would hide a module, and those that the running firmware would take for its own."""
        names, hiding = _import_names(firmware), self.folders_in_the_way(firmware)
        return self.replaced_by(firmware) | {
            path
            for path in self.owners
            if _module_of(path) in names
            or not folders_above([path]).isdisjoint(hiding)
            or path.startswith(STAGES)
            or _STATE.fullmatch(path)
        }
