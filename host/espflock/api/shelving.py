"""What each board gets of a language model that is to run with no PC."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from espflock.api.planning import generating_workload
from espflock.cluster.links import Radio, Wires
from espflock.cluster.upload import key_of
from espflock.devices.deployment import TEXT, Deployment
from espflock.devices.flashing.deployment import DeployedFiles, Outline
from espflock.devices.wiring import wiring
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.tokenizer.board_file import board_file
from espflock.modes import standalone
from espflock.modes.opened import Model
from espflock.modes.pipeline import loading_of
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, offer_of
from espflock.modes.session import choose_context
from flockcore.frames import address_of
from flockcore.wire import IDLE_BAUD

_CONTEXTS = (128, 96, 64, 48, 32)  # the longest that fits is taken


def pack(
    model: Model, adapter: Adapter | None, context: int | None, boards: Mapping[str, Outline]
) -> tuple[dict[str, DeployedFiles], dict[str, Any]]:
    """By port, for the boards that are needed; and the plan's summary. The first board leads."""
    tokenizer, quantised = model.loaded.tokenizer, model.quantised
    tables = board_file(tokenizer, quantised.shape.vocabulary)
    ports = list(boards)
    plan = _plan(model, adapter, context, [boards[port] for port in ports])
    used = {ports[shard.board]: shard for shard in plan.shards}
    addresses = {port: address_of(bytes.fromhex(boards[port].mac.replace(":", ""))) for port in used}
    by_stage = {stage: addresses[port] for port, shard in used.items() for stage in shard.stages}
    macs = tuple(boards[port].mac for port in used)
    record = Deployment(quantised.sha256, TEXT, model.loaded.name, adapter.sha256 if adapter else None, macs)
    files_by_board, listed = {}, []
    for port, shard in used.items():
        if port != ports[0] and boards[port].main != "ours":
            raise UserError(
                f"Only the lead runs its owner's program, and the board on {port} does not start espflock. "
                f"Run `espflock flash --port {port}`, or leave that board out."
            )
        loading = loading_of(quantised, adapter, shard.stages, [])
        listed.append([addresses[port], boards[port].mac, loading.held])
        files_by_board[port] = DeployedFiles(
            record, {}, {}, 0, {key_of(file): file for file in loading.files}
        )
    leading = {
        "context": plan.workload.context,
        "in_flight": plan.workload.in_flight,
        "boards": listed,
        "owners": [by_stage[stage] for stage in sorted(by_stage)],
        "tokenizer": key_of(tables),
        "start": tokenizer.start,
        "unknown": tokenizer.unknown,
        "ends": sorted(tokenizer.end_tokens),
    }
    lead = dataclasses.replace(files_by_board[ports[0]], about=leading, files={key_of(tables): tables})
    return files_by_board | {ports[0]: lead}, plan.summary()


def _plan(model: Model, adapter: Adapter | None, context: int | None, boards: list[Outline]) -> Plan:
    if len({board.network for board in boards}) > 1:
        raise UserError(
            "These boards differ in key, channel or link. Give --only those of one cluster, "
            "or run `espflock flash --cluster default` once for all of them."
        )
    name, shape, profiles = model.loaded.name, model.quantised.shape, [board.profile for board in boards]
    wired = boards[0].link == "uart"
    wires = Wires([(wire.source, wire.target) for wire in wiring(profiles, "ring")], IDLE_BAUD)
    offers = [
        dataclasses.replace(offer_of(each.profile, wired), filesystem=each.filesystem) for each in boards
    ]
    longest = max(len(model.loaded.tokenizer.spelling(token)) for token in range(shape.vocabulary))

    def at(length: int) -> Plan:
        workload = generating_workload(length, adapter.rank if adapter else 0, 1)
        workload = dataclasses.replace(workload, targets=adapter.targets) if adapter else workload
        return standalone.plan(name, shape, workload, offers, wires if wired else Radio(profiles), longest)

    *longer, shortest = (choose_context(name, shape, context, default) for default in _CONTEXTS)
    for length in longer:
        try:
            return at(length)
        except DoesNotFitError:
            continue
    return at(shortest)
