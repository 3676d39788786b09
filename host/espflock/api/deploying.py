"""Leaving a model on boards, and fetching what they learn."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock.api import shelving
from espflock.api.boards import Where, open_ports
from espflock.api.flashing import FlashObserver
from espflock.api.session import FilePath, Model, base_of, read_adapter
from espflock.cluster import locating
from espflock.devices.deployment import CLASSIFIER
from espflock.devices.known import known_ports
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.classifier import conversion, deployed, fidelity
from espflock.models.classifier.model import Classifier, is_classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.modes.deployed import classifier, writer
from espflock.modes.deployed.update import Update
from espflock.modes.deployed.visits import Stop, Visits, visiting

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
        wish = classifier.Wish(quantised, given, Path(adapter) if adapter else None)
        with open_ports(where, observer) as ports, visiting(ports, observer, Path(output)) as visits:
            return _deploy_classifier(visits, Update(visits, yes, ask, not where.sim), wish, are_named)
    open_model = functools.partial(Model.open, model, tokenizer, trust_tokenizer)
    opened = open_model(base_of(adapter))
    tuned = opened.read_adapter(adapter)
    with open_ports(where, observer) as ports, visiting(ports, observer, Path(output)) as visits:
        update = Update(visits, yes, ask, not where.sim)
        lead = visits.open and _lead_first(visits.open)[0]
        for each in () if tuned or bare else sorted(update.writers, key=lambda each: lead not in each.stops):
            # An adapter from before a model was rescaled needs it as it was.
            base = open_model(each.record.model) if opened.notes and each.has_adapter else opened
            if each.record.model == base.quantised.sha256:
                update.save(each)
                opened, tuned = base, each.adapter_for(base.quantised)
                break
        for note in opened.notes:
            observer.note(note)
        return _deploy_writer(visits, update, opened, tuned, context)


def _deploy_classifier(visits: Visits, update: Update, wish: classifier.Wish, named: bool) -> dict[str, Any]:
    about, parcels = deployed.contents(wish.model, None)[0], {}
    # Among boards that differ, one that was not named may be another gadget.
    are_alike = named or len({stop.visit.about.get("sha256") for stop in visits.open}) == 1
    for stop in visits.open:
        with visits.attempt(stop):
            if update.is_agreed(
                stop, None, not (are_alike or conversion.is_same_task(stop.visit.about, about))
            ):
                stop.visit.check(parcel := classifier.parcel_for(visits, stop, wish))
                parcels[stop] = parcel
            else:
                visits.end([stop], "skipped")
    update.carry_out(parcels)
    names = {"inputs": list(about["inputs"]), "labels": list(about["labels"])}
    return {"model": wish.model.sha256, **names, "boards": [stop.summary for stop in visits.all]}


def _deploy_writer(
    visits: Visits, update: Update, model: Model, adapter: Adapter | None, context: int | None
) -> dict[str, Any]:
    outlines = {}
    for stop in visits.open:
        with visits.attempt(stop):
            outlines[stop.port] = stop.visit.outline()
    for stop in visits.all:
        if error := stop.summary["error"]:
            raise UserError(f"{stop.port}: {error}")
    stops = _lead_first(visits.all)
    by_port, plan = shelving.pack(model, adapter, context, {stop.port: outlines[stop.port] for stop in stops})
    used = [stop for port in by_port for stop in stops if stop.port == port]
    for stop, shard in zip(used, plan["shards"], strict=True):
        stop.summary["holds"] = shard["holds"]
    for stop in used:
        with visits.attempt(stop):
            if not update.is_agreed(stop, stops[0]):
                visits.end([stop], "skipped")
            elif stop.visit.about.get("kind") == CLASSIFIER:
                classifier.pull(visits, stop)
        if stop.summary["status"]:
            visits.end(used, "skipped")
            break
    else:
        if adapter:
            writer.keep_copy(adapter)
        replaced = [each for each in update.writers if set(each.stops) & set(used)]
        idle = [stop for each in replaced for stop in each.stops if stop not in used]
        freed = [stop for stop in idle if not stop.visit.has_own_main]
        update.carry_out({stop: by_port[stop.port] for stop in reversed(used)}, freed)
    spare = [stop.port for stop in visits.all if stop not in used]
    about = {"model": model.quantised.sha256, "lead": stops[0].port, "spare": spare}
    return about | {"plan": plan, "boards": [stop.summary for stop in used]}


def _lead_first(stops: list[Stop]) -> list[Stop]:
    """The one board with a main.py of its owner's leads, or else the first. A ring keeps its order."""
    owned = [at for at, stop in enumerate(stops) if stop.visit.has_own_main]
    first = owned[0] if len(owned) == 1 else 0
    return stops[first:] + stops[:first]


def pull(
    *, where: Where | None = None, output: FilePath = LEARNED_FOLDER, observer: FlashObserver | None = None
) -> dict[str, Any]:
    """Saves each deployed board's adapter under `output`. Its rows stay on it."""
    where, observer = where or Where(), observer or FlashObserver()
    if not (where.ports or where.only or where.sim or where.reference):
        if not (ports := known_ports(deployed=True)):
            raise UserError("No board that this PC has deployed a model to is on USB. Give --port.")
        where = dataclasses.replace(where, ports=ports)
    with open_ports(where, observer) as ports, visiting(ports, observer, Path(output)) as visits:
        for each in writer.writers(visits.open):
            for stop in each.stops:
                stop.summary["deployed"] = each.record.summary()
            with visits.attempt(each.lead or each.stops[0]):
                if not each.pull(visits):
                    raise UserError(each.missing)
        for stop in visits.open:
            with visits.attempt(stop):
                if not stop.visit.record:
                    cause = (
                        "Its model's description is damaged" if stop.visit.is_damaged else "It has no model"
                    )
                    raise UserError(f"{cause}. `espflock deploy MODEL` leaves one on it.")
                if stop.visit.record.kind == CLASSIFIER:
                    classifier.pull(visits, stop)
                visits.end([stop], "pulled")
        return {"boards": [stop.summary for stop in visits.all]}


def including_deployed(where: Where) -> Where:
    """For a command that is asked to use deployed boards. No other opens their ports."""
    if where.ports or locating.ports_of(where.only) or where.sim is not None or where.reference:
        return where
    return dataclasses.replace(where, ports=known_ports() + known_ports(deployed=True))
