"""What each board gets of a language model that is to run with no PC."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from espflock.cluster.links import Radio, Wires, with_psram
from espflock.cluster.loading import key_of
from espflock.data.pairs import chat_template
from espflock.defaults import DEPLOYED_CONTEXTS
from espflock.devices.deployment import TEXT, Deployment
from espflock.devices.firmware import expected_capacity, reserve_bytes, unclaimed_heap
from espflock.devices.flashing.deployment import DeployedFiles, Outline
from espflock.devices.profiles import room_in, wiring
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.language import LanguageModel
from espflock.models.tokenizer import Tokenizer, byte_pairs
from espflock.models.tokenizer.conversion import board_file
from espflock.modes.deployed import classifier, relayed, writer
from espflock.modes.deployed.stopped import StoppedBoard, skip, still_open
from espflock.modes.deployed.update import Update
from espflock.modes.interface import Job
from espflock.modes.pipeline import loadings_of
from espflock.modes.pipeline_plan import DoesNotFitError, Plan, Shard, offer_of, plan_standalone
from espflock.modes.session import choose_context
from espflock.modes.staying import Earlier, Placement
from espflock.progress import Observer
from espflock.template import Template
from flockcore.frames import address_of
from flockcore.wire import IDLE_BAUD

_WORTH_A_BOARD_S = 60  # of uploading, for which a gadget may keep more boards than it needs
_SLOWEST = 2  # times the estimate, that a chunk may take before the lead begins again
_ANSWERING_BYTES = 4_000  # for `flock.answering` and its open file
_BYTES_TO_ENCODE_ONE = 5  # of a prompt; or to restrict one of an answer
_BYTE_PAIRS_BYTES = 4_500  # for `flock.byte_pairs` and `flock.words`
_COPIES = 3  # of a prompt there: trimmed, within its template, and as bytes
_BYTES_TO_MERGE_ONE, _LONGEST_WORD = 6, 1024


def deploy(
    update: Update,
    model: LanguageModel,
    adapter: Adapter | None,
    context: int | None,
    bare: bool,
    reopen: Callable[[str], LanguageModel],
) -> dict[str, Any]:
    """`reopen` gives the model as it was under that hash, at another width or before it was rescaled."""
    boards, outlines = update.boards, {}
    if len(update.writers) == 1 and (led := update.writers[0]).lead and led.absent:
        keeps = not (adapter or bare) and led.has_adapter
        base = _base_of(led, model, reopen) if keeps else model
        if base.sha256 == led.record.model and len(led.members) == len(boards):
            return _deploy_relayed(update, led, base, adapter, context, keeps)
    if not (adapter or bare):
        model, adapter = _with_boards_adapter(update, model, reopen)
    for note in model.notes:
        update.observer.note(note)
    for board in still_open(boards):
        with board.attempt():
            outlines[board] = board.visit.outline()
    for board in boards:
        if board.error:
            raise UserError(f"{board.port}: {board.error}")
    earlier = Earlier(model.sha256, [board.visit.mac for board in boards], update.remembers)
    tables = board_file(model.source.tokenizer, model.source.shape.vocabulary)
    members, plan = _placed(
        update, model, context, outlines, earlier, functools.partial(_plan, model, adapter, tables)
    )
    used = [members[shard.board] for shard in plan.shards]
    for board in used:
        if board is not members[0] and outlines[board].main != "ours":
            raise UserError(
                f"Only the lead runs its owner's program, and the board on {board.port} does not start "
                f"espflock. Run `espflock flash --port {board.port}`, or leave that board out."
            )
    is_wired = outlines[members[0]].link == "uart"
    asking = _asking(model, adapter.template if adapter else None, plan.workload.context, update.observer)
    files = _files(model, adapter, plan, is_wired, tables, asking)
    earlier.note(
        plan, {mac: {key: len(file) for key, file in each.stages.items()} for mac, each in files.items()}
    )
    _give(update, dict(zip(used, files.values(), strict=True)), members[0], adapter)
    spare = [board.port for board in boards if board not in used]
    return _result(model, adapter, plan, [board.summary() for board in used], spare)


def _result(
    model: LanguageModel, adapter: Adapter | None, plan: Plan, boards: list[dict[str, Any]], spare: list[str]
) -> dict[str, Any]:
    about: dict[str, Any] = {"model": model.sha256, "lead": boards[0]["port"], "spare": spare}
    about |= {"threshold": adapter.lexicon.threshold} if adapter and adapter.lexicon else {}
    summary = dataclasses.replace(plan, macs=()).summary()
    holding = zip(boards, summary["shards"], strict=True)
    return about | {
        "plan": summary,
        "boards": [board | {"holds": shard["holds"]} for board, shard in holding],
    }


def _deploy_relayed(
    update: Update,
    led: writer.Writer,
    model: LanguageModel,
    adapter: Adapter | None,
    context: int | None,
    keeps: bool,
) -> dict[str, Any]:
    """The stages stay where they are, and so does the context unless one is given."""
    assert led.lead
    lead, macs = led.lead, led.record.boards
    context = context or lead.visit.about["context"]
    with relayed.reaching(led, update.observer) as cluster:
        led.pull_relayed(model, cluster.read)
        if led.has_adapter and not led.adapter:
            update.observer.note(
                "The boards' adapter is damaged, and this PC has no copy. Its files stay on them."
            )
        adapter = led.adapter_for(model) if keeps else adapter
        outlines = dict(zip(macs, cluster.outlines(), strict=True))
        tables = board_file(model.source.tokenizer, model.source.shape.vocabulary)
        try:
            plan = _plan(model, adapter, tables, context, outlines, led.placement(model))
        except DoesNotFitError:
            raise DoesNotFitError(
                f"With this adapter, {model.name} does not fit where its stages are, at a context of "
                f"{context}. Give a smaller --context, or every one of its boards with --port."
            ) from None
        asking = _asking(model, adapter.template if adapter else None, context, update.observer)
        files = _files(model, adapter, plan, outlines[macs[0]].link == "uart", tables, asking)
        if adapter:
            writer.keep_copy(adapter)
        cluster.give(files)
    done = {"status": "deployed", "deployed": files[macs[0]].record.summary()}
    with lead.attempt():
        lead.visit.remove_model_files(files[macs[0]].uploaded())
    for board in led.members:
        board.end("deployed")
    on_usb = {board.visit.mac: board.summary() for board in led.members}
    boards = [(on_usb.get(mac) or lead.summary_of_relayed(mac)) | done for mac in macs]
    return _result(model, adapter, plan, boards, [])


def _placed(
    update: Update,
    model: LanguageModel,
    context: int | None,
    outlines: dict[StoppedBoard, Outline],
    earlier: Earlier,
    plan: Callable[..., Plan],
) -> tuple[list[StoppedBoard], Plan]:
    """The boards from the lead on, and a plan that leaves stages where they are, if that is worth it."""
    boards, count = update.boards, len(model.stages)
    by_mac = {board.visit.mac: board for board in boards}
    for mac, board in by_mac.items():
        earlier.confirm(mac, board.visit.stored())
    whole = [
        each for each in update.writers if each.record.model == model.sha256 and each.lead and not each.absent
    ]
    split, bounds = whole[0].placement(model) if whole else earlier.placement(by_mac, count) or ({}, [])
    members = _lead_first(boards, None if update.are_named else by_mac.get(next(iter(split), "")))
    offered = {board.visit.mac: outlines[board] for board in members}
    best, is_wired = plan(context, offered), outlines[members[0]].link == "uart"
    if not is_wired:
        best = earlier.with_least_upload(best, {shard.board: shard.offer for shard in best.shards[1:]})
    lead, led_by = members[0].visit.mac, next(iter(split), "")
    if not split or (lead != led_by and is_wired):
        return members, best
    split = {{lead: led_by, led_by: lead}.get(mac, mac): stages for mac, stages in split.items()}
    with contextlib.suppress(DoesNotFitError):
        staying = plan(best.workload.context, offered, Placement(split, bounds))
        if whole and lead == led_by and len(whole[0].members) == len(boards):
            return members, staying  # their flash may have no room for another plan beside this one
        is_lean = len(staying.shards) <= len(best.shards) or earlier.upload_seconds(best) > _WORTH_A_BOARD_S
        if is_lean and earlier.is_worth_staying(staying, best):
            return members, staying
    return members, best


def _with_boards_adapter(
    update: Update, model: LanguageModel, reopen: Callable[[str], LanguageModel]
) -> tuple[LanguageModel, Adapter | None]:
    """Boards that run this model already keep their adapter. The lead's comes first."""
    greeted = still_open(update.boards)
    lead = greeted and _lead_first(greeted)[0]
    for each in sorted(update.writers, key=lambda each: lead not in each.members):
        base = _base_of(each, model, reopen)
        if each.record.model == base.sha256:
            each.pull()
            return base, each.adapter_for(base)
    return model, None


def _base_of(
    each: writer.Writer, model: LanguageModel, reopen: Callable[[str], LanguageModel]
) -> LanguageModel:
    """The model as those boards' adapter needs it."""
    try:
        return reopen(each.record.model) if each.has_adapter and each.record.model != model.sha256 else model
    except UserError as error:  # --bits names another width
        raise UserError(f"{error}\nThe boards have that adapter. To drop it, add --bare.") from None


def _lead_first(members: list[StoppedBoard], usual: StoppedBoard | None = None) -> list[StoppedBoard]:
    """The one board with its owner's main.py leads, else the `usual` or the first. A ring keeps its order."""
    owned = [at for at, board in enumerate(members) if board.visit.has_own_main]
    first = owned[0] if len(owned) == 1 else members.index(usual or members[0])
    return members[first:] + members[:first]


def _give(
    update: Update, files: dict[StoppedBoard, DeployedFiles], lead: StoppedBoard, adapter: Adapter | None
) -> None:
    """To all of them, or to none."""
    for board in files:
        with board.attempt():
            if update.may_take_writers_part(board, lead):
                classifier.pull(board)
            else:
                board.end("skipped")
        if board.status:
            skip(files)
            return
    if adapter:
        writer.keep_copy(adapter)
    replaced = [each for each in update.writers if files.keys() & each.members]
    idle = [board for each in replaced for board in each.members if board not in files]
    update.carry_out(dict(reversed(files.items())), [board for board in idle if not board.visit.has_own_main])


def _files(
    model: LanguageModel,
    adapter: Adapter | None,
    plan: Plan,
    is_wired: bool,
    tables: bytes,
    asking: dict[str, Any],
) -> dict[str, DeployedFiles]:
    """By MAC, for the boards that are needed. The first leads."""
    tokenizer = model.source.tokenizer
    macs = tuple(plan.macs[shard.board] for shard in plan.shards)
    record = Deployment(model.sha256, TEXT, model.name, adapter.sha256 if adapter else None, macs)
    files, listed, parts = {}, [], {}
    addresses = [address_of(bytes.fromhex(mac.replace(":", ""))) for mac in macs]
    loadings = loadings_of(plan, model, adapter, addresses)
    for mac, address, loading in zip(macs, addresses, loadings, strict=True):
        listed.append([address, mac, loading.held])
        if loading.settings:
            parts[mac] = {"mode": loading.mode, **loading.settings}
        stages = {key_of(file): file for file in loading.files}
        files[mac] = DeployedFiles(record, {}, {}, 0, stages)
    leading = {
        "context": plan.workload.context,
        "chunk": plan.workload.chunk,
        "in_flight": plan.workload.in_flight,
        "claim": _needs_claim(plan.shards[0], is_wired),
        **({"takes_reserve": True} if is_wired and _needs_reserve(plan.shards[0]) else {}),
        "boards": listed,
        "owners": loadings[0].owners,
        "tokenizer": key_of(tables),
        "start": tokenizer.start,
        "unknown": tokenizer.unknown,
        "ends": sorted(tokenizer.end_tokens),
        **asking,
    }
    if parts:  # such boards are slow
        leading |= {"parts": parts, "trip_ms": round(_SLOWEST * 1000 * plan.workload.chunk / plan.rate)}
    if tables.startswith(byte_pairs.MAGIC):
        leading["byte_level"] = True
    if adapter:
        leading["base"] = dict(adapter.base)
    own = {key_of(tables): tables}
    if adapter and adapter.lexicon:
        lines = adapter.lexicon.text.encode()
        leading["lexicon"], own[key_of(lines)] = key_of(lines), lines
    lead = dataclasses.replace(files[macs[0]], about=leading, files=own)
    return files | {macs[0]: lead}


def _needs_reserve(lead: Shard) -> bool:
    """Whether a lead on wires must also take what its owner's Wi-Fi would keep free."""
    return lead.heap_bytes > room_in(lead.offer.capacity - reserve_bytes(lead.offer.profile))


def _needs_claim(lead: Shard, is_wired: bool) -> bool:
    """Whether the lead's heap, if it grew by itself, would take the memory that Wi-Fi needs."""
    profile = lead.offer.profile
    gained = expected_capacity(profile, is_wired) - expected_capacity(profile, False)
    return lead.heap_bytes > room_in(lead.offer.capacity - gained - profile.heap + unclaimed_heap(profile))


def _asking(
    model: LanguageModel, template: Template | None, context: int, observer: Observer
) -> dict[str, Any]:
    """The lead applies the `frame`, and keeps the `template` for `pull`."""
    if not template:
        return _chatting(model.source.tokenizer, context, observer)
    frame = template.frame(model.source.tokenizer)
    if (length := len(frame.encode(model.source.tokenizer, "a"))) >= context:
        raise UserError(
            f"With the adapter's template, a question has at least {length} tokens, and the context "
            f"{context}. Give a larger --context, and more boards if it needs them."
        )
    return {"frame": frame, "template": template.summary()}


def _chatting(tokenizer: Tokenizer, context: int, observer: Observer) -> dict[str, Any]:
    """A model whose chat template cannot serve still continues prompts."""
    if not tokenizer.chat:
        return {}
    try:
        frame = chat_template(tokenizer).frame(tokenizer)
    except UserError as error:
        observer.note(f"{str(error).splitlines()[0]} So the boards take no `chat=True`.")
        return {}
    if (length := len(frame.encode(tokenizer, "a"))) < context:
        return {"chat": frame}
    observer.note(f"The boards take `chat=True` only with a --context of over {length} tokens.")
    return {}


def _encoding_bytes(tables: bytes, text_bytes: int) -> int:
    """Of the lead's heap, for a prompt of that size."""
    if tables.startswith(byte_pairs.MAGIC):
        return _BYTE_PAIRS_BYTES + _COPIES * text_bytes + _BYTES_TO_MERGE_ONE * min(text_bytes, _LONGEST_WORD)
    return _BYTES_TO_ENCODE_ONE * text_bytes


def _plan(
    model: LanguageModel,
    adapter: Adapter | None,
    tables: bytes,
    context: int | None,
    by_mac: Mapping[str, Outline],
    placement: Placement | None = None,
) -> Plan:
    """The first board leads. With a `placement`, the stages go there."""
    macs, boards, (split, bounds) = tuple(by_mac), list(by_mac.values()), placement or ({}, [])
    given = tuple((macs.index(mac), stages) for mac, stages in split.items())
    if len({board.network for board in boards}) > 1:
        raise UserError(
            "These boards differ in key, channel or link. Give --only those of one cluster, "
            "or run `espflock flash --cluster default` once for all of them."
        )
    name, shape, profiles = model.name, model.source.shape, [board.profile for board in boards]
    wired = boards[0].link == "uart"
    ring = [(wire.source, wire.target) for wire in wiring(profiles, "ring")]
    wires = Wires(ring, max(boards[0].baud, IDLE_BAUD), with_psram(profiles))
    offers = [
        dataclasses.replace(offer_of(each.profile, wired), filesystem=each.filesystem) for each in boards
    ]
    link = wires if wired else Radio(profiles)
    longest = max(len(model.source.tokenizer.spelling(token)) for token in range(shape.vocabulary))

    def at(length: int) -> Plan:
        workload = Workload.for_generating(length, adapter.rank if adapter else 0, 1)
        workload = dataclasses.replace(workload, targets=adapter.targets) if adapter else workload
        heap = _encoding_bytes(tables, longest * length) + _ANSWERING_BYTES * bool(
            adapter and adapter.lexicon
        )
        plan = plan_standalone(Job(model, workload), offers, link, heap, len(tables), given, bounds)
        return dataclasses.replace(plan, macs=macs)

    *longer, shortest = (choose_context(name, shape, context, default) for default in DEPLOYED_CONTEXTS)
    fitting = []
    for length in [*longer, shortest]:
        with contextlib.suppress(DoesNotFitError):
            fitting.append(at(length))
            if not any(shard.weights_on_flash for shard in fitting[-1].shards):
                return fitting[-1]
    return fitting[0] if fitting else at(shortest)  # weights stay on flash even with the shortest
