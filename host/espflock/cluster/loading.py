"""The `load` call, which gives a board its part in a plan. `flock.loading` takes it up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.upload import FLASH_BYTES_PER_MS
from espflock.models.cost import Workload

Held = tuple[int, str, str | None]  # a stage's number, and the keys of its weights and its adapter


@dataclass
class Loading:
    """What one board is sent, and then told to load."""

    files: list[bytes]
    held: list[Held]
    owners: list[int]  # the address of each stage's board
    mode: str = "pipeline"  # a module of `flock.modes`
    settings: Mapping[str, object] = field(default_factory=dict)  # of that mode
    adapter_sizes: list[int] = field(default_factory=list)


def load_plan(
    cluster: Cluster, loadings: Mapping[Board, Loading], workload: Workload, fast_radio: bool
) -> None:
    """The files must be on the boards. Returns once all serve the plan, so that no vector moves before."""
    common = {name: getattr(workload, name) for name in ("context", "in_flight", "streams", "training")}
    tickets = []
    for board, each in loadings.items():
        own = {"fast_radio": fast_radio, "mode": each.mode, "stages": each.held, "owners": each.owners}
        tickets.append(cluster.ask(board, "load", {**common, **own, **each.settings}))
    largest = max(sum(map(len, each.files)) for each in loadings.values())
    cluster.replies(tickets, largest // FLASH_BYTES_PER_MS)
    # A board that restarts is sent what it has not acknowledged. It must not load the plan again.
    cluster.wait(lambda: not any(map(cluster.backlog, loadings)))
