"""Leaving a model on boards, and fetching what they learn."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock.api import shelving
from espflock.api.flashing import FlashObserver
from espflock.cluster.connection import including_deployed, open_ports
from espflock.cluster.where import Where
from espflock.devices.deployment import CLASSIFIER
from espflock.devices.known import known_ports
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed, fidelity
from espflock.models.classifier.model import Classifier, is_classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.modes.deployed import classifier, writer
from espflock.modes.deployed.stopped import StoppedBoard, StoppedBoards, stopping
from espflock.modes.deployed.update import Update
from espflock.modes.opened import Model, base_of, read_adapter

LEARNED_FOLDER = "learned"


def deploy(
    model: FilePath,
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
    observer: FlashObserver | None = None,
) -> dict[str, Any]:
    """Each board gets a classifier whole, or its part of a language model, and the current firmware.

    The adapter that boards have is first saved under `output`, and stays unless `adapter` or `bare` is given.
    They switch together, once each has its files. One board's failure raises nothing: see each board's
    `status` and `error`.
    """
    are_named = bool(where and (where.ports or where.only))
    where, observer = including_deployed(where or Where()), observer or FlashObserver()
    if where.hand_split:
        raise UserError("`deploy` places the stages itself. Leave the split out.")
    if bare and adapter:
        raise UserError("--bare deploys the model with no adapter. Leave it out, or --adapter.")
    if is_classifier(model):
        if context or tokenizer:
            raise UserError("--context and --tokenizer are for language models. Leave them out.")
        quantised = quantise_classifier(Classifier.load(model))
        fidelity.check_saved(quantised.source)
        given = deployed.bare(quantised) if bare else read_adapter(adapter, quantised)
        request = classifier.Request(quantised, given, Path(adapter) if adapter else None)
        with open_ports(where, observer) as ports, stopping(ports, observer, Path(output)) as boards:
            return _deploy_classifier(boards, Update(boards, yes, ask, not where.sim, are_named), request)
    open_model = functools.partial(Model.open, model, tokenizer, trust_tokenizer)
    opened = open_model(base_of(adapter))
    tuned = opened.read_adapter(adapter)
    with open_ports(where, observer) as ports, stopping(ports, observer, Path(output)) as boards:
        update = Update(boards, yes, ask, not where.sim, are_named)
        lead = boards.open and _lead_first(boards.open)[0]
        earlier = sorted(update.writers, key=lambda each: lead not in each.members)
        for each in () if tuned or bare else earlier:
            # An adapter from before a model was rescaled needs it as it was.
            base = open_model(each.record.model) if opened.notes and each.has_adapter else opened
            if each.record.model == base.quantised.sha256:
                update.save(each)
                opened, tuned = base, each.adapter_for(base.quantised)
                break
        for note in opened.notes:
            observer.note(note)
        return _deploy_writer(boards, update, opened, tuned, context)


def _deploy_classifier(boards: StoppedBoards, update: Update, request: classifier.Request) -> dict[str, Any]:
    about, files_by_board = deployed.contents(request.model, None)[0], {}
    for board in boards.open:
        with boards.attempt(board):
            if update.may_take_classifier(board, about):
                board.visit.check(deployed_files := classifier.files_for(boards, board, request))
                files_by_board[board] = deployed_files
            else:
                boards.end([board], "skipped")
    update.carry_out(files_by_board)
    names = {"inputs": list(about["inputs"]), "labels": list(about["labels"])}
    return {"model": request.model.sha256, **names, "boards": [board.summary for board in boards.all]}


def _deploy_writer(
    boards: StoppedBoards, update: Update, model: Model, adapter: Adapter | None, context: int | None
) -> dict[str, Any]:
    outlines = {}
    for board in boards.open:
        with boards.attempt(board):
            outlines[board.port] = board.visit.outline()
    for board in boards.all:
        if error := board.summary["error"]:
            raise UserError(f"{board.port}: {error}")
    members = _lead_first(boards.all)
    by_port, plan = shelving.pack(
        model, adapter, context, {board.port: outlines[board.port] for board in members}
    )
    used = [board for port in by_port for board in members if board.port == port]
    for board, shard in zip(used, plan["shards"], strict=True):
        board.summary["holds"] = shard["holds"]
    for board in used:
        with boards.attempt(board):
            if not update.may_take_writers_part(board, members[0]):
                boards.end([board], "skipped")
            elif board.visit.about.get("kind") == CLASSIFIER:
                classifier.pull(boards, board)
        if board.summary["status"]:
            boards.end(used, "skipped")
            break
    else:
        if adapter:
            writer.keep_copy(adapter)
        replaced = [each for each in update.writers if set(each.members) & set(used)]
        idle = [board for each in replaced for board in each.members if board not in used]
        freed = [board for board in idle if not board.visit.has_own_main]
        update.carry_out({board: by_port[board.port] for board in reversed(used)}, freed)
    spare = [board.port for board in boards.all if board not in used]
    about = {"model": model.quantised.sha256, "lead": members[0].port, "spare": spare}
    return about | {"plan": plan, "boards": [board.summary for board in used]}


def _lead_first(members: list[StoppedBoard]) -> list[StoppedBoard]:
    """The one board with a main.py of its owner's leads, or else the first. A ring keeps its order."""
    owned = [at for at, board in enumerate(members) if board.visit.has_own_main]
    first = owned[0] if len(owned) == 1 else 0
    return members[first:] + members[:first]


def pull(
    *, where: Where | None = None, output: FilePath = LEARNED_FOLDER, observer: FlashObserver | None = None
) -> dict[str, Any]:
    """Saves each deployed board's adapter under `output`. Its rows stay on it."""
    where, observer = where or Where(), observer or FlashObserver()
    if not (where.ports or where.only or where.sim or where.reference):
        if not (ports := known_ports(deployed=True)):
            raise UserError("No board that this PC has deployed a model to is on USB. Give --port.")
        where = dataclasses.replace(where, ports=ports)
    with open_ports(where, observer) as ports, stopping(ports, observer, Path(output)) as boards:
        for each in writer.writers(boards.open):
            for board in each.members:
                board.summary["deployed"] = each.record.summary()
            with boards.attempt(each.lead or each.members[0]):
                if not each.pull(boards):
                    raise UserError(each.missing)
        for board in boards.open:
            with boards.attempt(board):
                if not board.visit.record:
                    cause = (
                        "Its model's description is damaged" if board.visit.is_damaged else "It has no model"
                    )
                    raise UserError(f"{cause}. `espflock deploy MODEL` leaves one on it.")
                if board.visit.record.kind == CLASSIFIER:
                    classifier.pull(boards, board)
                boards.end([board], "pulled")
        return {"boards": [board.summary for board in boards.all]}
