"""Leaving a model of any kind on a board, beside its owner's program, and reading what it has learned."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from espflock.devices import firmware
from espflock.devices.flashing import install, network
from espflock.devices.flashing.backups import Backups, Copy
from espflock.devices.flashing.filesystem import Filesystem
from espflock.devices.flashing.ownership import DEPLOYED, MAIN, MODEL_FOLDER, STAGES, Contents
from espflock.devices.flashing.target import Target
from espflock.devices.profiles import Profile
from espflock.devices.settings import SETTINGS_PATH, SETTINGS_VERSION, board_files
from espflock.errors import RunError, UserError
from espflock.units import size_text

_VERSION = 1
_LEARNED = "/espflock/learned/"

# Loads the model as its owner would, and lets it finish tuning. The spaces keep the host waiting.
_EXERCISE = """
try:
    from flock.sensor import Model
    model = Model()
    while model.poll():
        print(end=' ')
    result = model.rows()
except Exception as error:
    result = repr(error)
model = None
"""


@dataclass(frozen=True)
class Parcel:
    about: dict[str, Any]  # with at least `kind`, `name` and `sha256`
    files: Mapping[str, bytes]  # each named by a hash of its contents
    heap_bytes: int  # beside what a plan has already counted
    stages: Mapping[str, bytes] = field(
        default_factory=dict
    )  # by key, for a board that loads them as a shard

    def on_board(self) -> dict[str, bytes]:
        """By path. The description comes last, and switches the board to this model."""
        about = json.dumps(self.described(), separators=(",", ":"), ensure_ascii=False).encode()
        files = {STAGES + key: data for key, data in self.stages.items()}
        return files | {MODEL_FOLDER + name: data for name, data in self.files.items()} | {DEPLOYED: about}

    def described(self) -> dict[str, Any]:
        return self.about | {"version": _VERSION, "learned": _LEARNED + self.about["sha256"][:16]}


@dataclass(frozen=True)
class Outline:
    """As much of a board as a plan needs."""

    mac: str
    profile: Profile
    link: str
    network: str
    main: str | None  # "own" or "ours"
    filesystem: int  # bytes


class Visit:
    """A board whose program is stopped. `Target.release` starts it again."""

    def __init__(self, target: Target) -> None:
        self._target = target
        if not target.greet() or not target.interpreter or not target.mac:
            if target.has_no_program:
                raise UserError(
                    "This chip runs no program. Press its RESET button, or run `espflock flash` on it first."
                )
            raise UserError(
                "No MicroPython answers. Check that the board has it and that its boot.py ends, "
                "press its RESET button, and run this again."
            )
        self._interpreter, self.mac = target.interpreter, target.mac
        self.backups = Backups(target.mac)
        self._board = target.filesystem()
        target.report("Looking at the files")
        architecture = self._interpreter.architecture
        self._contents = Contents(self._board, firmware.firmware_files(architecture) if architecture else {})
        self.about = self._contents.json(DEPLOYED)
        if self.about and self.about.get("version") != _VERSION:
            raise UserError("A later espflock deployed this board's model. Upgrade espflock.")

    @property
    def has_own_main(self) -> bool:
        return MAIN in self._contents.owners

    def outline(self) -> Outline:
        self._check_interpreter()
        installed = json.loads(self._firmware(lambda: 0)[SETTINGS_PATH])["installed"]
        main = "own" if self.has_own_main else "ours" if MAIN in self._contents.installed else None
        block, blocks, _ = self._board.space()
        about = (installed["link"], installed["network"], main, block * blocks)
        return Outline(self.mac, self._interpreter.profile, *about)

    def _check_interpreter(self) -> None:
        if flaw := self._interpreter.flaw:
            raise UserError(f"{flaw}. Run `espflock flash` on this board first.")

    def exercise(self) -> dict[str, int] | str:
        """The rows that the board holds by label, or what it raised."""
        self._target.report("Loading the model")
        result: dict[str, int] | str = self._board.evaluate(_EXERCISE, "result")
        return result

    def learned(self, about: Mapping[str, Any]) -> bytes | None:
        """The adapter's file for that model. Its rows are never read."""
        path = about["learned"] + "/adapter"
        return self._board.read(path) if path in self._board.listing().files else None

    def check(self, parcel: Parcel) -> set[str]:
        """Changes nothing. Gives the owner's files that the firmware would displace."""
        self._check_interpreter()
        profile = self._interpreter.profile
        room = firmware.room_for_a_program(profile)
        if parcel.heap_bytes > room:
            raise UserError(
                f"{parcel.about['name']} needs {size_text(parcel.heap_bytes)} of memory, and an "
                f"{profile.name} has {size_text(room)}. Pretrain a smaller model, or use a board with PSRAM."
            )
        return self._contents.in_the_way(self._firmware(lambda: 0))

    def _firmware(self, turn: Callable[[], int]) -> dict[str, bytes]:
        """All but main.py. A board that is set up stays in its cluster."""
        profile, architecture = self._interpreter.profile, self._interpreter.architecture
        assert architecture
        settings = self._contents.json(SETTINGS_PATH) if SETTINGS_PATH in self._contents.state else {}
        if settings.get("version") == SETTINGS_VERSION:
            settings["installed"]["firmware"] = firmware.firmware_id()
            files = firmware.firmware_files(architecture) | {SETTINGS_PATH: json.dumps(settings).encode()}
        else:
            chosen = network.choose_network(None, None, None)
            if profile.radio or chosen.link == "uart":
                files = board_files(profile, chosen, architecture, turn())
            else:  # it works without joining, and the PC's cluster keeps its link
                files = board_files(profile, chosen.on_wires(), architecture, 0)
        return {path: data for path, data in files.items() if path != MAIN}

    def deploy(self, parcel: Parcel) -> None:
        board, contents, report = self._board, self._contents, self._target.report

        def save(paths: set[str], folders: set[str]) -> None:
            files = install.read_files(board, contents, paths, report)
            self.backups.save(Copy(files, frozenset(folders)), to_restore=True)

        def turn() -> int:
            return network.join(network.choose_network(None, None, None), self.mac)

        install.install(board, contents, self._firmware(turn), save, report)
        files = parcel.on_board()
        stale = {path for path in contents.state if path.startswith(MODEL_FOLDER)} - set(files)
        folders = set() if parcel.stages else {parcel.described()["learned"]}
        install.add(board, Contents(board, {}), files, folders, stale, report)
        self._board = self._restarted()

    def _restarted(self) -> Filesystem:
        """Without the modules of the firmware that it had before."""
        if not self._target.greet():
            raise RunError("The model is on the board, but it stopped answering. Press its RESET button.")
        return self._target.filesystem()
