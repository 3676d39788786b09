"""Giving each board its part in a plan: the files on its flash, and then the call for `flock.loading`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.sending import SLOWEST_READ_BYTES_PER_MS, Transfer, send
from espflock.devices.stored import PART, File
from espflock.devices.stored import key_of as key_of
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.units import size_text

_SPARE_BLOCKS = 8  # for littlefs's own bookkeeping, and the boot count
_IMPORTING_MS = 3000  # for which a small board is silent, as it collects often while a plan's modules come
_MAX_UNUSED_FILES = 48  # their list must fit a small board's heap
_MAX_UNUSED_WITH_PSRAM = 256  # littlefs reads their list to find any file
_SEARCHED_BYTES_PER_MS = 1000  # of files, while littlefs looks for free blocks

Held = tuple[int, str, str | None]  # a stage's number, and the keys of its weights and its adapter


def flash_blocks(size: int, block: int) -> int:
    """littlefs spends two pointers a block, on average, on a file's skip list."""
    return size // (block - 8) + 1


def plan_transfer(
    name: str,
    files: Mapping[str, File],
    block: int,
    free: int,
    stored: dict[str, int],
    kept: Collection[str] = (),
    most_unused: int = _MAX_UNUSED_FILES,
) -> Transfer:
    """`files` are by key. `stored` lists only our own files, so nothing of the owner's can be evicted."""
    lacking = {key: file for key, file in files.items() if key not in stored}
    begun = {key: stored[key + PART] for key in lacking if key + PART in stored}
    used = {*files, *kept, *(key + PART for key in begun)}
    unused = sorted(stored.keys() - used, key=lambda key: (stored[key], key))
    short = sum(flash_blocks(len(file), block) for file in lacking.values()) + _SPARE_BLOCKS - free // block
    short -= sum(size // block for size in begun.values())
    evict = []
    while lacking and unused and short > 0:
        # The smallest that is enough, since it is the quickest to bring back.
        evict.append(next((key for key in unused if stored[key] // block >= short), unused[-1]))
        unused.remove(evict[-1])
        short -= stored[evict[-1]] // block
    if lacking and short > 0:
        raise UserError(
            f"Board {name} is {size_text(short * block)} short of flash for its stages. "
            "Remove some of your own files from it, or add a board."
        )
    return Transfer(evict + unused[: max(len(unused) - most_unused, 0)], lacking, begun)


def upload(
    cluster: Cluster,
    wanted: Mapping[Board, Sequence[File]],
    room: Mapping[Board, list[int]] | None = None,
    kept: Mapping[Board, Collection[str]] | None = None,
) -> dict[Board, int]:
    """Checks every board's flash before it changes any. A file that a board has is not sent again.

    Returns the bytes sent to each. `room` lists the sizes of files that each board will write itself, and
    `kept` the keys of others that must stay.
    """
    stored = cluster.call_all("inventory", boards=wanted)
    if cluster.kept_files is not None:
        for board, listed in stored.items():
            first = cluster.kept_files.setdefault(board.mac, set(listed))
            stored[board] = {key: size for key, size in listed.items() if key not in first}
    files = {board: {key_of(file): file for file in own} for board, own in wanted.items()}
    cluster.on_upload(
        {board.key: {key: len(file) for key, file in own.items()} for board, own in files.items()}
    )
    lacking = [board for board in wanted if files[board].keys() - stored[board].keys()]
    search_ms = max((board.profile.filesystem for board in lacking), default=0) // _SEARCHED_BYTES_PER_MS
    spaces = cluster.answers([cluster.ask(board, "space") for board in lacking], search_ms)
    transfers = {board: Transfer([], {}, {}) for board in wanted}
    for board, (block, free) in zip(lacking, spaces, strict=True):
        free -= block * sum(flash_blocks(size, block) for size in (room or {}).get(board, ()))
        most = _MAX_UNUSED_WITH_PSRAM if board.profile.psram else _MAX_UNUSED_FILES
        staying = (kept or {}).get(board, ())
        transfers[board] = plan_transfer(board.name, files[board], block, free, stored[board], staying, most)
    if total := sum(transfer.size for transfer in transfers.values()):
        if any(transfer.begun for transfer in transfers.values()):
            cluster.observer.note("An earlier upload stopped part-way. It goes on from there.")
        cluster.observer.phase("Uploading", total, "bytes")
    send(cluster, transfers, search_ms)
    return {board: transfer.size for board, transfer in transfers.items()}


@dataclass
class Loading:
    """What one board is sent, and then told to load."""

    files: list[File]
    held: list[Held]
    owners: list[int]  # the address of each stage's board
    mode: str = "pipeline"  # a module of `flock.modes`
    settings: Mapping[str, object] = field(
        default_factory=dict
    )  # of that mode, and `held` if weights stay on flash
    adapter_sizes: list[int] = field(default_factory=list)


def load_plan(
    cluster: Cluster, loadings: Mapping[Board, Loading], workload: Workload, fast_radio: bool
) -> None:
    """The files must be on the boards. Returns once all serve the plan, so that no vector moves before."""
    names = ("context", "chunk", "in_flight", "streams", "training")
    common = {name: getattr(workload, name) for name in names}
    common |= {"penalises": True} if workload.penalises else {}
    tickets = []
    for board, each in loadings.items():
        own = {"fast_radio": fast_radio, "mode": each.mode, "stages": each.held, "owners": each.owners}
        tickets.append(cluster.ask(board, "load", {**common, **own, **each.settings}))
    largest = max(sum(map(len, each.files)) for each in loadings.values())
    cluster.replies(tickets, _IMPORTING_MS + largest // SLOWEST_READ_BYTES_PER_MS)
    # A board that restarts is sent what it has not acknowledged. It must not load the plan again.
    cluster.wait(lambda: not any(map(cluster.backlog, loadings)))
