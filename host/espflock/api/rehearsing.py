"""Virtual boards on which to try one's own main.py."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.connection import virtual_boards
from espflock.cluster.where import Where
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.sim import kept
from espflock.sim.cluster import VirtualCluster
from espflock.sim.interpreter import find_interpreter
from espflock.sim.peripherals import Output, Recording
from espflock.sim.recordings import read_motion, read_voltages, voltages

__all__ = [
    "Output",
    "Recording",
    "VirtualCluster",
    "as_kept",
    "own_boards",
    "read_motion",
    "read_voltages",
    "voltages",
]


def as_kept(folder: str | Path | None, **given: Any) -> Where:
    """`given` holds fields of `Where`. The boards and their link are the folder's unless they are given."""
    if folder is not None and (held := kept.read_boards(Path(folder))):
        stored: dict[str, Any] = {"sim": ",".join(held.profiles)}
        if held.link == "uart" and given.get("link") != "espnow":
            stored |= {"link": held.link, "baud": held.baud, "topology": held.topology}
        given = stored | {name: value for name, value in given.items() if value is not None}
    if given.get("sim") is None:
        raise UserError(
            "Name the boards, as in `espflock sim 6xesp32-s3`, or a --keep folder that holds some."
        )
    return Where(**given)


@contextlib.contextmanager
def own_boards(
    where: Where | str, keep: str | Path | None = None, **options: Any
) -> Iterator[VirtualCluster]:
    """As `virtual_boards`, with MACs that no others have. They live on in the folder `keep`."""
    where = Where(where) if isinstance(where, str) else where
    names = [profile.name for profile in parse_boards(where.sim or "")]
    link = (where.link or "espnow", where.baud or defaults.BAUD, where.topology or "ring")
    boards = kept.Boards(names, *link, find_interpreter().architecture, kept.new_macs(len(names)))
    with contextlib.ExitStack() as stack:
        if keep is not None:
            options["kept"] = Path(keep).absolute()
            boards = stack.enter_context(kept.keep_boards(Path(keep), boards))
        macs = [bytes.fromhex(mac.replace(":", "")) for mac in boards.macs]
        yield stack.enter_context(virtual_boards(where, bytes.fromhex(boards.key), macs=macs, **options))
