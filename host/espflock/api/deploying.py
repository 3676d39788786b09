"""Leaving a model on boards, and fetching what they learn."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock.cluster.connection import including_deployed
from espflock.cluster.where import Where
from espflock.devices.known import known_ports
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.modes.deployed.pulling import pull_adapters
from espflock.modes.deployed.stopped import stopping
from espflock.modes.deployed.update import Update
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.tasks.bases import with_base

LEARNED_FOLDER = "learned"


def deploy(
    model: FilePath | None = None,
    *,
    where: Where | None = None,
    adapter: FilePath | None = None,
    bare: bool = False,
    context: int | None = None,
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
    options = with_base(options | {"trust_tokenizer": trust_tokenizer})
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
