"""Putting files on a board. The order of the steps makes a second run the cure for a cut at any point."""

from collections.abc import Callable, Collection, Iterator, Mapping

from espflock.devices.firmware import TIER_MARKER
from espflock.devices.flashing.backups import Copy
from espflock.devices.flashing.filesystem import Filesystem, folders_above, sha256
from espflock.devices.flashing.ownership import MAIN, MANIFEST, MODEL_FOLDER, STAGES, Contents, manifest
from espflock.devices.flashing.reporting import Report
from espflock.devices.settings import SETTINGS_PATH
from espflock.errors import UserError
from espflock.units import size_text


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


def read_files(
    board: Filesystem, contents: Contents, paths: Collection[str], report: Report
) -> dict[str, bytes]:
    sizes = {path: contents.files[path] for path in sorted(paths)}
    return {path: board.read(path, advance) for path, advance in _meter(sizes, report, "Copying your files")}


def _write_files(board: Filesystem, files: Mapping[str, bytes], report: Report, step: str) -> None:
    for path, advance in _meter({path: len(data) for path, data in files.items()}, report, step):
        board.write(path, files[path], advance)


def _clear(
    board: Filesystem, contents: Contents, paths: set[str], unwanted: set[str], needed: set[str]
) -> None:
    """Removes `paths`, then empty folders that were above them or are `unwanted`. Makes the `needed`."""
    # Nothing starts once main.py has gone, and the manifest is needed while any file of ours is left.
    for path in sorted(paths, key=lambda path: (path != MAIN, path == MANIFEST)):
        board.remove(path)
    folders = set(contents.folders)
    files = set(contents.files) - paths
    for folder in sorted((folders_above(paths) | unwanted) & (folders - needed), reverse=True):
        if not any(path.startswith(folder + "/") for path in files | folders):
            board.remove_folder(folder)
            folders.remove(folder)
    for folder in sorted(needed - folders):
        board.make_folder(folder)


def _room_to_make(
    board: Filesystem, contents: Contents, changed: Mapping[str, bytes], kept: Collection[str] = ()
) -> set[str]:
    """Stages can be uploaded again, so they give way when the flash is full."""
    block, _, free = board.space()
    blocks = {path: -(-len(data) // block) for path, data in changed.items()}
    growth = sum(max(count - -(-contents.files.get(path, 0) // block), 0) for path, count in blocks.items())
    # A file and its replacement exist together. A folder takes two blocks, as may the manifest.
    needed = growth + max(blocks.values(), default=0) + 2 * len(folders_above(changed) - contents.folders) + 4
    stages = {path for path in contents.state.difference(kept) if path.startswith(STAGES) and needed > free}
    free += sum(contents.files[path] // block for path in stages)
    if needed > free:
        raise UserError(
            f"The firmware needs {size_text(needed * block)} of flash, and {size_text(free * block)} is "
            "free. Delete some of your files, or give --erase, which saves them first."
        )
    return stages


def install(
    board: Filesystem,
    contents: Contents,
    files: Mapping[str, bytes],
    save: Callable[[set[str], set[str]], None],
    report: Report,
) -> None:
    """`save` is called with the owner's files and folders that must go, before anything changes.

    With main.py among `files`, the board is to serve, and a deployed model goes. Without, both stay.
    """
    displaced, hiding = contents.in_the_way(files), contents.folders_in_the_way(files)
    ours = {*contents.installed, *contents.state}
    changed = {
        path: data for path, data in files.items() if path not in ours or board.hash(path) != sha256(data)
    }
    main = {MAIN: files[MAIN]} if MAIN in files else {}
    gone = displaced | set(contents.installed) - {MAIN, *files}
    gone |= {path for path in contents.state if main and path.startswith(MODEL_FOLDER)}
    gone |= {TIER_MARKER} & contents.state
    hashes = {path: {sha256(data)} for path, data in files.items() if path != SETTINGS_PATH}
    if MAIN in contents.installed and not main:
        hashes[MAIN] = {contents.installed[MAIN]}
    if changed or gone or hiding:
        # main.py goes first and comes last, so that a half-installed firmware never starts.
        changed = {path: data for path, data in changed.items() if path != MAIN} | main
        gone |= _room_to_make(board, contents, changed) | set(main) & set(contents.files)
        save(displaced, hiding)
        report("Installing", 0)
        _clear(board, contents, gone, hiding, folders_above(files))
        old = {path: {digest, *hashes[path]} for path, digest in contents.installed.items() if path in hashes}
        board.write(MANIFEST, manifest(hashes | old))
        _write_files(board, changed, report, "Installing")
    elif MANIFEST not in contents.files:
        board.write(MANIFEST, manifest(hashes))
    if board.hash(MANIFEST) != sha256(manifest(hashes)):
        board.write(MANIFEST, manifest(hashes))


def add(
    board: Filesystem,
    contents: Contents,
    files: Mapping[str, bytes],
    folders: set[str],
    stale: set[str],
    report: Report,
) -> None:
    """Writes `files` in their order, and only then removes the `stale`. None of these is the owner's."""
    changed = {
        path: data
        for path, data in files.items()
        if path not in contents.files or board.hash(path) != sha256(data)
    }
    needed = folders_above([*files, *(folder + "/*" for folder in folders)])
    _clear(board, contents, _room_to_make(board, contents, changed, files), set(), needed | contents.folders)
    _write_files(board, changed, report, "Copying the model")
    for path in sorted(stale):
        board.remove(path)


def restore(board: Filesystem, contents: Contents, copy: Copy, report: Report) -> None:
    """Takes the firmware and the key off the board, and puts the owner's files back."""
    report("Removing the firmware")
    needed = folders_above(copy.files) | copy.folders
    gone = {*contents.installed, *contents.state, *contents.replaced_by(copy.files, copy.folders)}
    _clear(board, contents, gone, contents.folders - contents.owners_folders | set(copy.files), needed)
    missing = {path: data for path, data in copy.files.items() if path not in contents.owners - gone}
    _write_files(board, missing, report, "Putting your files back")
