"""Putting files on a board. The order of the steps makes a second run the cure for a cut at any point."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from espflock.devices.firmware import TIER_MARKER
from espflock.devices.flashing.backups import Backups, Copy
from espflock.devices.flashing.filesystem import PARTIAL, folders_above, sha256
from espflock.devices.flashing.ownership import (
    DEPLOYED,
    MAIN,
    MANIFEST,
    MODEL_FOLDER,
    STAGES,
    Contents,
    manifest,
)
from espflock.devices.network import SETTINGS_PATH
from espflock.devices.stored import PART, File, key_of
from espflock.errors import UserError
from espflock.progress import Report
from espflock.units import size_text

_QUICKLY_HASHED = 256_000  # bytes


def _meter(
    sizes: Mapping[str, int], report: Report, step: str
) -> Iterator[tuple[str, Callable[[int], None]]]:
    """Each path, and a function to tell how many of its bytes are done."""
    total, before = sum(sizes.values()) or 1, 0

    def advance(done: int) -> None:
        report(step, (before + done) / total)

    for path, size in sizes.items():
        yield path, advance
        before += size


def save_files(
    contents: Contents, backups: Backups, paths: set[str], folders: Collection[str] = (), *, to_restore: bool
) -> None:
    sizes = {path: contents.files[path] for path in sorted(paths)}
    metered = _meter(sizes, contents.report, "Copying your files")
    files = {path: contents.board.read(path, advance) for path, advance in metered}
    backups.save(Copy(files, frozenset(folders)), to_restore)


def _write_files(contents: Contents, files: Mapping[str, bytes], step: str) -> None:
    for path, advance in _meter({path: len(data) for path, data in files.items()}, contents.report, step):
        contents.board.write(path, files[path], advance)


def _clear(contents: Contents, paths: set[str], unwanted: set[str], needed: set[str]) -> None:
    """Removes `paths`, then empty folders that were above them or are `unwanted`. Makes the `needed`."""
    board = contents.board
    # Nothing starts once main.py has gone, and the manifest is needed while any file of ours is left.
    for path in sorted(paths, key=lambda path: (path != MAIN, path != DEPLOYED, path == MANIFEST)):
        board.remove(path)
    folders = set(contents.folders)
    files = set(contents.files) - paths
    for folder in sorted((folders_above(paths) | unwanted) & (folders - needed), reverse=True):
        if not any(path.startswith(folder + "/") for path in files | folders):
            board.remove_folder(folder)
            folders.remove(folder)
    for folder in sorted(needed - folders):
        board.make_folder(folder)


class Installation:
    """New files are first copied under other names. Until `prepare`, the board runs what it had.

    With main.py among the `firmware`, the board is to serve, and a deployed model goes. Without, both stay,
    and every step leaves a board that works. `model` has the files of a new one, with its description last.
    Its other files are `brought` by an upload, into the stages' folder, between `stage` and `prepare`.
    """

    def __init__(
        self,
        contents: Contents,
        firmware: Mapping[str, bytes],
        model: Mapping[str, bytes] | None = None,
        brought: Mapping[str, File] | None = None,
    ) -> None:
        self._board, self._contents = contents.board, contents
        # The package's first module decides which of the others are used.
        order = sorted(firmware, key=lambda path: (path == MAIN, path == SETTINGS_PATH, "__init__" in path))
        self._files = files = {path: firmware[path] for path in order} | dict(model or {})
        self._serves = MAIN in firmware
        self._displaced, self._hiding = contents.in_the_way(firmware), contents.folders_in_the_way(firmware)
        self._gone = set(contents.installed) - {MAIN, *files} | {TIER_MARKER} & contents.state
        self._brought = dict(brought or {})
        self._displaced -= set(self._brought)
        self._gone |= {path for path in contents.state if path.startswith(MODEL_FOLDER)} - {*files, DEPLOYED}
        self._gone -= set(self._brought)
        ours = {*contents.installed, *contents.state}
        changed = [p for p, data in files.items() if p not in ours or self._board.hash(p) != sha256(data)]
        if self._serves and (changed or self._gone or self._displaced or self._hiding):
            # main.py goes first and comes last, so that a half-installed firmware never starts.
            self._gone |= {MAIN, DEPLOYED} & set(contents.files)
            changed += [MAIN] * (MAIN not in changed)
        self._staged = {path: f"{PARTIAL}-{sha256(path.encode() + files[path])[:16]}" for path in changed}
        self._hashes = {path: {sha256(data)} for path, data in firmware.items() if path != SETTINGS_PATH}
        if MAIN in contents.installed and not self._serves:
            self._hashes[MAIN] = {contents.installed[MAIN]}
        self._manifest = self._board.hash(MANIFEST) if MANIFEST in contents.state else None

    def stage(self, in_use: Collection[str] = (), more: Sequence[int] = ()) -> list[File]:
        """Stages that are not `in_use` give way when the flash is full. `more` are sizes of further files.

        Gives the files that are still to be brought.
        """
        board, contents = self._board, self._contents
        left = {path for path in contents.state if path.startswith(PARTIAL)}
        for path in left - set(self._staged.values()):
            board.remove(path)
        missing = {staged: self._files[path] for path, staged in self._staged.items() if staged not in left}
        lacking = {path: file for path, file in self._brought.items() if not self._has(path, file)}
        arriving = {path: STAGES + key_of(file) for path, file in lacking.items()}
        if missing or more or lacking:
            begun = {path: contents.files.get(at + PART, 0) for path, at in arriving.items()}
            more = [*more, *(len(file) - begun[path] for path, file in lacking.items())]
            kept = {*in_use, *self._files, *self._brought, *(at + PART for at in arriving.values())}
            self._make_room([*map(len, missing.values()), *more], kept)
            _write_files(contents, missing, "Installing" if self._serves else "Copying the model")
        if lacking:
            board.make_folder(*folders_above([MANIFEST]))
        self._staged |= {path: at for path, at in arriving.items() if path != at}
        return list(lacking.values())

    def _has(self, path: str, file: File) -> bool:
        """A board checks a large stage whenever it loads it, and removes a damaged one."""
        if path not in self._contents.files:
            return False
        is_trusted = path.startswith(STAGES) and len(file) == self._contents.files[path] > _QUICKLY_HASHED
        if is_trusted or self._board.hash(path).startswith(key_of(file)):
            return True
        self._board.remove(path)
        return False

    def staged_as(self, path: str) -> str:
        """Where that file lies until the switch."""
        return self._staged.get(path, path)

    def _make_room(self, sizes: Sequence[int], kept: Collection[str]) -> None:
        board, contents = self._board, self._contents
        block, _, free = board.space()
        # A folder takes two blocks, as may the manifest.
        folders = folders_above(self._staged) - contents.folders
        needed = sum(-(-size // block) for size in sizes) + 2 * len(folders) + 6
        if needed <= free:
            return
        stages = {path for path in contents.state.difference(kept) if path.startswith(STAGES)}
        free += sum(contents.files[path] // block for path in stages)
        if needed > free:
            what, cure = "The firmware", "give --erase, which saves them first"
            if not self._serves:
                what = "The model, with the firmware,"
                cure = "remove an earlier model with `espflock flash --port PORT`"
            raise UserError(
                f"{what} needs {size_text(needed * block)} of flash, and {size_text(free * block)} is free. "
                f"Delete some of your files, or {cure}."
            )
        for path in stages:
            board.remove(path)

    def prepare(self, save: Callable[[set[str], set[str]], None], folders: Collection[str] = ()) -> None:
        """`save` is called first, with the owner's files and folders that must go."""
        if not (self._staged or self._gone or self._displaced or self._hiding or folders):
            return
        save(self._displaced, self._hiding)
        gone = self._displaced | (self._gone if self._serves else set())
        _clear(
            self._contents, gone, self._hiding, folders_above([*self._files, *self._brought]) | set(folders)
        )
        installed = self._contents.installed
        old = {path: {digest, *self._hashes.get(path, ())} for path, digest in installed.items()}
        self._write_manifest(self._hashes | old)
        self._rename(
            path for path in self._staged if path.startswith((STAGES, MODEL_FOLDER)) and path != DEPLOYED
        )

    def switch(self) -> None:
        self._rename(self._staged)

    def tidy(self) -> None:
        if not self._serves:
            _clear(self._contents, self._gone, set(), folders_above([*self._files, *self._brought]))
        self._write_manifest(self._hashes)

    def _rename(self, paths: Iterable[str]) -> None:
        for path in list(paths):
            self._board.rename(self._staged.pop(path), path)

    def _write_manifest(self, hashes: Mapping[str, Collection[str]]) -> None:
        if self._manifest != (digest := sha256(manifest(hashes))):
            self._board.write(MANIFEST, manifest(hashes))
            self._manifest = digest


def restore(contents: Contents, copy: Copy) -> None:
    """Takes the firmware and the key off the board, and puts the owner's files back."""
    contents.report("Removing the firmware")
    needed = folders_above(copy.files) | copy.folders
    gone = {*contents.installed, *contents.state, *contents.replaced_by(copy.files, copy.folders)}
    _clear(contents, gone, contents.folders - contents.owners_folders | set(copy.files), needed)
    missing = {path: data for path, data in copy.files.items() if path not in contents.owners - gone}
    _write_files(contents, missing, "Putting your files back")
