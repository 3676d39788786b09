"""Leaving a model of any kind on a board, beside its owner's program, and reading what it has learned."""

import functools
import json
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import serial

from espflock.devices import firmware
from espflock.devices.deployment import CLASSIFIER, TEXT, Deployment
from espflock.devices.flashing import install, learned
from espflock.devices.flashing.backups import Backups
from espflock.devices.flashing.filesystem import folders_above
from espflock.devices.flashing.ownership import DEPLOYED, MAIN, MODEL_FOLDER, STAGES, Contents
from espflock.devices.flashing.target import Target
from espflock.devices.network import SETTINGS_PATH, SETTINGS_VERSION, board_files, choose_network, join
from espflock.devices.profiles import Profile
from espflock.devices.stored import File
from espflock.errors import RunError, UserError
from espflock.units import size_text
from flockcore.learned import JOURNAL

_VERSION = 1
_WORTH_AN_UPLOAD = 40_000  # bytes
_OF_A_CLASSIFIER = ("sizes", "labels", "inputs", "window", "scaling")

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

# The line that it prints tells the host that the board is not held in reset.
_LINKED = "print()\nfrom flock import visit\nvisit.serve(visit.linked())"
# Until the switch, new firmware lies under other names. The owner's boot.py may have imported the old one.
_ALONE = """
import io, os, sys, vfs
class Staged:
    paths = {paths}
    def stat(self, path):
        return os.stat('/' if path == '/flock' else self.paths.get(path, '/.espflock-none'))
    def open(self, path, mode):
        return io.open(self.paths[path], mode)
    def mount(self, *_):
        pass
vfs.mount(Staged(), '/.espflock')
sys.path.insert(0, '/.espflock')
for name in list(sys.modules):
    if name.startswith('flock'):
        del sys.modules[name]
print()
from flock import visit
visit.serve(visit.alone(*{node}))
"""


def folder_of(sha256: str) -> str:
    """Where a board keeps what it has learned on that model."""
    return learned.LEARNED + sha256[:16]


@dataclass(frozen=True)
class DeployedFiles:
    record: Deployment
    about: dict[str, Any]  # what else the firmware needs
    files: Mapping[str, bytes]  # each named by a hash of its contents
    heap_bytes: int  # beside what a plan has already counted
    stages: Mapping[str, File] = field(default_factory=dict)  # by key, for a board that loads a shard
    learning: learned.Changes = field(default_factory=dict)  # made together with the switch

    def uploaded(self) -> dict[str, File]:
        """By path, those that go the way of a run's. A small classifier is there sooner through the REPL."""
        own: dict[str, File] = {MODEL_FOLDER + name: data for name, data in self.files.items()}
        if not self.stages and sum(map(len, own.values())) < _WORTH_AN_UPLOAD:
            return {}
        return own | {STAGES + key: file for key, file in self.stages.items()}

    def on_board(self) -> dict[str, bytes]:
        """The others, by path. The description comes last, and switches the board to this model."""
        record = self.record
        about = self.about | {"version": _VERSION, "kind": record.kind, "name": record.name}
        about |= {"sha256": record.model, "learned": folder_of(record.model), "deployed": record.summary()}
        files = {} if self.uploaded() else {MODEL_FOLDER + name: data for name, data in self.files.items()}
        if record.kind == CLASSIFIER:
            meaning = {key: about[key] for key in ("version", "name", "sha256", *_OF_A_CLASSIFIER)}
            files[f"{about['learned']}/{learned.ABOUT}"] = json.dumps(meaning).encode()
        return files | {DEPLOYED: json.dumps(about, separators=(",", ":"), ensure_ascii=False).encode()}


@dataclass(frozen=True)
class Outline:
    """As much of a board as a plan needs."""

    profile: Profile
    link: str
    network: str
    main: str | None  # "own" or "ours"
    filesystem: int  # bytes
    baud: int  # the most that its wires are tried at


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
        self._contents = Contents(target)
        if JOURNAL in self._contents.files:
            learned.finish(self._contents.board, self._contents.board.read(JOURNAL))
            self._contents = Contents(target)
        self._board = self._contents.board
        about = self._contents.json(DEPLOYED)
        if isinstance(about.get("version"), int) and about["version"] > _VERSION:
            raise UserError("A later espflock deployed this board's model. Upgrade espflock.")
        self.record = _record(about)
        self.about = about if self.record else {}
        self.is_damaged = DEPLOYED in self._contents.state and not self.record

    @property
    def has_own_main(self) -> bool:
        return MAIN in self._contents.owners

    @property
    def runs_a_classifier(self) -> bool:
        return bool(self.record and self.record.kind == CLASSIFIER)

    def stages_on(self, mac: str) -> set[str]:
        """Of a language model that this board leads: the paths of that board's stages and their adapters."""
        held = [stage for _, each, stages in self.about["boards"] if each == mac for stage in stages]
        return {STAGES + key for _, *keys in held for key in keys if key}

    def stored(self) -> dict[str, int]:
        """The size of each file in the stages' folder, by name."""
        files = self._contents.files
        return {path.removeprefix(STAGES): size for path, size in files.items() if path.startswith(STAGES)}

    def outline(self) -> Outline:
        self._check_interpreter()
        installed = json.loads(self._firmware()[SETTINGS_PATH])["installed"]
        main = "own" if self.has_own_main else "ours" if MAIN in self._contents.installed else None
        block, blocks, _ = self._board.space()
        link, joined = installed["link"], installed["network"]
        return Outline(self._interpreter.profile, link, joined, main, block * blocks, installed["baud"])

    def _check_interpreter(self) -> None:
        if flaw := self._interpreter.flaw:
            raise UserError(f"{flaw}. Run `espflock flash` on this board first.")

    def exercise(self) -> dict[str, int] | str:
        """The rows that the board holds by label, or what it raised."""
        self._target.report("Loading the model")
        result: dict[str, int] | str = self._board.evaluate(_EXERCISE, "result")
        return result

    def learned_in(self, folder: str, features: int) -> learned.Learned:
        return learned.Learned(self._board, self._board.listing(), folder, features)

    def classifiers(self) -> list[dict[str, Any]]:
        """The description of each that the board has had, as far as it is known."""
        paths = [path for path in self._contents.files if path.startswith(learned.LEARNED)]
        found = [self._contents.json(path) for path in paths if path.endswith("/" + learned.ABOUT)]
        found += [self.about]
        known = {each["sha256"]: each for each in found if each.keys() >= {"sha256", *_OF_A_CLASSIFIER}}
        self._marks = learned.marks(self._board)
        return list(known.values())

    def read(self, path: str, count: int | None = None) -> bytes:
        """A file, or its beginning. One that is missing is empty."""
        if path not in self._contents.files:
            return b""
        return self._board.read(path) if count is None else self._board.beginning(path, count)

    def holds(self, path: str) -> bool:
        """Whether a file that is named by its hash is whole."""
        return path in self._contents.files and self._board.hash(path).startswith(path.rpartition("/")[2])

    def in_the_way(self) -> set[str]:
        """The owner's files that the firmware would displace."""
        self._check_interpreter()
        return self._contents.in_the_way(self._firmware())

    @property
    def room(self) -> int:
        """Of heap, for a classifier."""
        return firmware.room_for_a_program(self._interpreter.profile)

    def check(self, files: DeployedFiles) -> None:
        profile, room = self._interpreter.profile, self.room
        if files.heap_bytes > room:
            raise UserError(
                f"{files.record.name} needs {size_text(files.heap_bytes)} of memory, and "
                f"an {profile.name} has {size_text(room)}. "
                "Pretrain a smaller model, or use a board with PSRAM."
            )

    def _firmware(self, joins: bool = False) -> dict[str, bytes]:
        """All but main.py. A board that is set up stays in its cluster. Only `joins` lists a new one."""
        profile, architecture = self._interpreter.profile, self._interpreter.architecture
        assert architecture
        settings = self._contents.json(SETTINGS_PATH) if SETTINGS_PATH in self._contents.state else {}
        if settings.get("version") == SETTINGS_VERSION:
            settings["installed"]["firmware"] = firmware.firmware_id()
            files = firmware.firmware_files(architecture) | {SETTINGS_PATH: json.dumps(settings).encode()}
        else:
            chosen = choose_network()
            if profile.radio or chosen.link == "uart":
                files = board_files(profile, chosen, architecture, join(chosen, self.mac) if joins else 0)
            else:  # it works without joining, and the PC's cluster keeps its link
                files = board_files(profile, chosen.on_wires(), architecture, 0)
        return {path: data for path, data in files.items() if path != MAIN}

    def save_writers_part(self) -> None:
        install.save_files(self._contents, self.backups, self._contents.writers_part(), to_restore=False)

    def stage(self, files: DeployedFiles, in_use: Collection[str] | None) -> tuple[list[File], set[str]]:
        """Copies what is new, and changes nothing that the board runs. With None, all are in use.

        Gives the files that an upload must still bring, and the names of those that it must leave.
        """
        board, contents, by_path = self._board, self._contents, files.on_board()
        changes = {DEPLOYED: by_path.pop(DEPLOYED), **files.learning} if files.learning else {}
        learned.discard_unused(board, contents.files)
        self._installation = install.Installation(
            contents, self._firmware(joins=True), by_path, files.uploaded()
        )
        in_use = contents.state if in_use is None else in_use
        lacking = self._installation.stage(in_use, learned.sizes_of(changes))
        self._journal = learned.stage(board, changes) if changes else None
        self._folders = folders_above(
            [*changes, *[folder_of(files.record.model) + "/*"] * (not files.stages)]
        )
        kept = {*in_use, *contents.owners, *files.uploaded()}
        return lacking, {path.removeprefix(STAGES) for path in kept if path.startswith(STAGES)}

    def serving(self, linked: bool) -> AbstractContextManager[serial.Serial]:
        """Runs `flock.visit`: with its link and the installed firmware, or alone with that of `stage`."""
        if linked:
            return self._board.running(_LINKED)
        own, interpreter = self._firmware(), self._interpreter
        staged_as = self._installation.staged_as
        paths = {path.removeprefix("/lib"): staged_as(path) for path in own if path.startswith("/lib/")}
        about = {"architecture": interpreter.mpy >> 10 & 15, "boots": 1, "link_error": "not started"}
        about["installed"] = json.loads(own[SETTINGS_PATH])["installed"]
        mac = bytes.fromhex(self.mac.replace(":", ""))
        return self._board.running(_ALONE.format(paths=paths, node=(about, mac, interpreter.has_psram)))

    @property
    def has_our_firmware(self) -> bool:
        installed = self._contents.json(SETTINGS_PATH).get("installed", {})
        return bool(installed.get("firmware") == firmware.firmware_id())

    def remove_model_files(self, kept: Collection[str]) -> None:
        for path in self._contents.state.difference(kept, [DEPLOYED]):
            if path.startswith(MODEL_FOLDER):
                self._board.remove(path)

    def prepare(self) -> None:
        if self._journal and learned.marks(self._board) != self._marks:
            raise RunError("The board restarted, and its program changed its rows. Run this again.")
        save = functools.partial(install.save_files, self._contents, self.backups, to_restore=True)
        self._installation.prepare(save, self._folders)

    def switch(self) -> None:
        self._installation.switch()
        if self._journal:
            self._board.write(JOURNAL, self._journal)
            learned.finish(self._board, self._journal)

    def tidy(self) -> None:
        self._installation.tidy()

    def remove_model(self) -> None:
        for path in sorted(self._contents.state, key=DEPLOYED.__ne__):
            if path.startswith(MODEL_FOLDER):
                self._board.remove(path)

    def restart(self) -> None:
        """Without the modules of the firmware that it had before."""
        if not self._target.greet():
            raise RunError("The model is on the board, but it stopped answering. Press its RESET button.")
        self._board = self._target.filesystem()


def _record(about: Mapping[str, Any]) -> Deployment | None:
    """None if the description is missing or damaged, so that `deploy` writes another."""
    try:
        record = Deployment.described_by(about)
        if record.kind == CLASSIFIER and any(key not in about for key in _OF_A_CLASSIFIER):
            return None
        return record if str(record) and record.kind in (CLASSIFIER, TEXT) else None
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
