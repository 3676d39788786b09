"""Finding boards, naming them, checking them, and leaving a model on them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock.cluster import doctor_file
from espflock.cluster.connection import connect, including_deployed, mac_on, source_of
from espflock.cluster.doctor import Doctor
from espflock.cluster.locating import board_meant
from espflock.cluster.where import Where
from espflock.devices import names
from espflock.devices.known import known_ports, remembered_port
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.modes.deployed.pulling import pull_adapters
from espflock.modes.deployed.stopped import stopping
from espflock.modes.deployed.update import Update
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.tasks.bases import with_base
from espflock.training.doctor_checks import Acceptance

_POWERS_DBM = (2, 20)  # what the chips take
LEARNED_FOLDER = "learned"


def discover(where: Where, observer: Observer | None = None) -> dict[str, Any]:
    with connect(where, observer or Observer(), reserves=False) as (_, boards):
        return {"boards": [board.summary() for board in boards], "source": source_of(boards, where.paced)}


def name(
    board: str | None = None,
    name: str | None = None,
    *,
    remove: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Gives or removes the name of `board`: a port, a MAC or its present name. Lists the names."""
    if (board is not None) + (name is not None) + remove not in (0, 2) or (board is None and remove):
        raise UserError(
            "Give a board and its new name, or a board and --remove, or nothing to list the names."
        )
    if board is not None:
        if name is not None:
            names.check_name(name)
        mac = board_meant(board) or mac_on(board, observer or Observer())
        if remove and mac not in names.names():
            raise UserError(f"Board {mac} has no name to remove. `espflock name` lists the names.")
        names.rename(mac, name)
    listed = sorted(names.names().items(), key=lambda pair: pair[1].casefold())
    return {"boards": [{"name": each, "mac": mac, "port": remembered_port(mac)} for mac, each in listed]}


def doctor(
    where: Where | None = None,
    *,
    power: float | None = None,
    full: bool = False,
    output: str | Path | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`power` first sets the highest transmit power of every board, in dBm.

    `full` adds the acceptance suite, and writes a new file to attach to a report: `output`, if given.
    """
    examine = Doctor(where or Where(), observer or Observer()).examine
    if power is not None:
        check_range("--power", power, *_POWERS_DBM)
    if not full:
        if output is not None:
            raise UserError("--output names the file of --full. Add --full, or use --json.")
        return examine(power)
    if power is not None:
        raise UserError("--full leaves the boards as they are. Run `espflock doctor --power` first.")
    with doctor_file.reserved(output) as write:
        report = examine(suite=lambda cluster, boards, where: Acceptance(cluster, boards, where).run())
        return report | {"file": write(report)}


def deploy(
    model: FilePath | None = None,
    *,
    where: Where | None = None,
    adapter: FilePath | None = None,
    bare: bool = False,
    context: int | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    output: FilePath = LEARNED_FOLDER,
    yes: bool = False,
    ask: Callable[[str], bool] | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Each board gets a classifier whole, or its part of a language model, and the current firmware.

    The adapter that boards have is first saved under `output`, and stays unless `adapter` or `bare` is given.
    They switch together, once each has its files. One board's failure raises nothing: see each board's
    `status` and `error`.
    """
    where, observer = where or Where(), observer or Observer()
    if where.hand_split:
        raise UserError("`deploy` places the stages itself. Leave the split out.")
    if bare and adapter:
        raise UserError("--bare deploys the model with no adapter. Leave it out, or --adapter.")
    options = {"model": model, "adapter": adapter, "context": context, "tokenizer": tokenizer}
    options = with_base(options | {"trust_tokenizer": trust_tokenizer, "bits": bits})
    work = open_task(options | {"adapter": None} if bare else options, observer).deployment(bare)
    with stopping(including_deployed(where), observer, Path(output)) as boards:
        return work(Update(boards, where, (lambda question: True) if yes else ask, observer))


def pull(
    *, where: Where | None = None, output: FilePath = LEARNED_FOLDER, observer: Observer | None = None
) -> dict[str, Any]:
    """Saves each deployed board's adapter under `output`. Its rows stay on it."""
    where, observer = where or Where(), observer or Observer()
    if not (where.ports or where.only or where.sim or where.reference):
        if not (ports := known_ports(deployed=True)):
            raise UserError("No board that this PC has deployed a model to is on USB. Give --port.")
        where = dataclasses.replace(where, ports=ports)
    with stopping(where, observer, Path(output)) as boards:
        return pull_adapters(boards)
