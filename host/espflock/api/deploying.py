"""Leaving a model on boards, and fetching what they learn."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from espflock.api import shelving
from espflock.api.boards import Where, open_ports
from espflock.api.flashing import FlashObserver
from espflock.api.session import FilePath, Model, read_adapter
from espflock.devices.flashing.deployment import Parcel, Visit
from espflock.devices.flashing.target import Target
from espflock.devices.known import known_ports, update_known
from espflock.devices.names import given_name, shown
from espflock.devices.ports import find_again, port_named
from espflock.devices.whereabouts import check_board, remember_port
from espflock.errors import RunError, UserError
from espflock.models.classifier import deployed
from espflock.models.classifier.model import Classifier, is_classifier
from espflock.models.classifier.quantised import quantise_classifier

LEARNED_FOLDER = "learned"

Summary = dict[str, Any]
Work = Callable[[Target, Visit, Summary], str]  # gives the board's status


def deploy(
    model: FilePath,
    *,
    where: Where | None = None,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    output: FilePath = LEARNED_FOLDER,
    yes: bool = False,
    ask: Callable[[str], bool] | None = None,
    observer: FlashObserver | None = None,
) -> dict[str, Any]:
    """Each board gets a classifier whole, or its part of a language model, and the current firmware.

    What a board has learned is first saved under `output`. One board's failure to take its files raises
    nothing: see each board's `status` and `error`. The rest of a language model's boards are then skipped.
    """
    where, observer = including_deployed(where or Where()), observer or FlashObserver()
    if where.hand_split:
        raise UserError("`deploy` places the stages itself. Leave the split out.")
    courier = _Courier(Path(output), yes, ask, observer, remembers=not where.sim)
    if is_classifier(model):
        if context or tokenizer:
            raise UserError("--context and --tokenizer are for language models. Leave them out.")
        quantised = quantise_classifier(Classifier.load(model))
        start = read_adapter(adapter, quantised)
        parcel = Parcel(*deployed.contents(quantised, start), deployed.heap_bytes(quantised, start))
        boards = _visit_each(where, observer, functools.partial(courier.deliver, parcel))
        inputs, labels = parcel.about["inputs"], parcel.about["labels"]
        return {"model": quantised.sha256, "inputs": list(inputs), "labels": list(labels), "boards": boards}

    opened = Model.open(model, tokenizer, trust_tokenizer)
    tuned = opened.read_adapter(adapter)
    # Each board stays stopped from its survey to the end, so that none is greeted again while it boots.
    with open_ports(where, observer) as ports, contextlib.ExitStack() as stopped:
        targets = {port: stopped.enter_context(_stopped(port, observer)) for port in ports}
        visits, outlines = {}, {}
        for port, target in targets.items():
            try:
                visits[port] = _greet(port, target)
                outlines[port] = visits[port].outline()
            except UserError as error:
                raise UserError(f"{port}: {error}") from None
        parcels, plan = shelving.pack(opened, tuned, context, outlines)
        boards = []
        for (port, parcel), shard in zip(parcels.items(), plan["shards"], strict=True):
            goes_on = all(board["status"] == "deployed" for board in boards)
            work = functools.partial(courier.deliver, parcel) if goes_on else _skip
            boards.append(
                _visit(port, targets[port], work, observer, visits[port]) | {"holds": shard["holds"]}
            )
    spare = [port for port in ports if port not in parcels]
    about = {"model": opened.quantised.sha256, "lead": next(iter(parcels)), "spare": spare}
    return about | {"plan": plan, "boards": boards}


def _greet(port: str, target: Target) -> Visit:
    visit = Visit(target)
    check_board(port, visit.mac)
    remember_port(visit.mac, target.port)
    return visit


def _skip(target: Target, visit: Visit, summary: Summary) -> str:
    return "skipped"


@dataclasses.dataclass(frozen=True)
class _Courier:
    output: Path
    yes: bool
    ask: Callable[[str], bool] | None
    observer: FlashObserver
    remembers: bool  # the boards as deployed ones

    def deliver(self, parcel: Parcel, target: Target, visit: Visit, summary: Summary) -> str:
        if (displaced := visit.check(parcel)) and not self.yes:
            files = ", ".join(sorted(displaced))
            question = f"The firmware takes the place of your {files}. Save a copy, then replace?"
            if not self.ask:
                raise UserError(f"{question} There is no terminal to ask on. Give --yes.")
            if not self.ask(f"{target.port.name}: {question}"):
                return "skipped"
        if visit.about.get("kind") == deployed.KIND:
            _pull(visit, summary, self.output, self.observer)
        learns = parcel.about["kind"] == deployed.KIND
        if learns and visit.about.get("sha256") != parcel.about["sha256"]:  # it may have had this one earlier
            earlier = _save(visit, parcel.described(), self.output, self.observer)
            summary["copies"] += [earlier["adapter"]] if earlier else []
        visit.deploy(parcel)
        if self.remembers and (port := find_again(target.port)):
            update_known(add=[port], deployed=True)
        summary["copies"] += [str(path) for path in visit.backups.saved]
        rows = visit.exercise() if learns else None
        summary["rows"] = None if isinstance(rows, str) else rows
        # Wi-Fi outlasts our soft reset, but not the hard one to come.
        if isinstance(rows, str) and "before Wi-Fi" not in rows:
            raise RunError(f"The model is on the board, but does not load: {rows}")
        return "deployed"


def pull(
    *, where: Where | None = None, output: FilePath = LEARNED_FOLDER, observer: FlashObserver | None = None
) -> dict[str, Any]:
    """Saves each deployed board's adapter under `output`. Its rows stay on it."""
    where, observer = where or Where(), observer or FlashObserver()
    if not (where.ports or where.sim or where.reference):
        if not (ports := known_ports(deployed=True)):
            raise UserError("No board that this PC has deployed a model to is on USB. Give --port.")
        where = dataclasses.replace(where, ports=ports)

    def work(target: Target, visit: Visit, summary: Summary) -> str:
        if not visit.about:
            raise UserError("No model is deployed on this board. `espflock deploy MODEL` leaves one on it.")
        if visit.about["kind"] == deployed.KIND:  # a language model learns nothing there
            _pull(visit, summary, Path(output), observer)
        return "pulled"

    return {"boards": _visit_each(where, observer, work)}


def including_deployed(where: Where) -> Where:
    """For a command that is asked to use deployed boards. No other opens their ports."""
    if where.ports or where.sim is not None or where.reference:
        return where
    return dataclasses.replace(where, ports=known_ports() + known_ports(deployed=True))


def _pull(visit: Visit, summary: Summary, folder: Path, observer: FlashObserver) -> None:
    rows = visit.exercise()
    if isinstance(rows, str):
        name = shown(visit.mac)
        observer.note(f"Board {name} could not finish tuning, so its latest rows may not count: {rows}")
    else:
        summary["rows"] = rows
    summary.update(_save(visit, visit.about, folder, observer))


def _save(visit: Visit, about: Mapping[str, Any], folder: Path, observer: FlashObserver) -> dict[str, str]:
    """The file is named by its hash, so nothing that an earlier pull saved is replaced."""
    try:
        state = visit.learned(about)
        adapter = state and deployed.learned_adapter(dict(about), state)
    except (KeyError, TypeError, ValueError):
        observer.note(f"The adapter on board {shown(visit.mac)} is damaged. It tunes another from its rows.")
        return {}
    if not adapter:
        return {}
    path = folder / f"{visit.mac.replace(':', '-')}-{adapter.sha256[:12]}.safetensors"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror}. Name another with -o.") from None
    adapter.save(path)
    return {"adapter": str(path), "adapter_sha256": adapter.sha256, "adapter_of": about["name"]}


def _visit_each(where: Where, observer: FlashObserver, work: Work) -> list[Summary]:
    summaries = []
    with open_ports(where, observer) as ports:
        for port in ports:
            with _stopped(port, observer) as target:
                summaries.append(_visit(port, target, work, observer))
    return summaries


def _visit(
    port: str, target: Target, work: Work, observer: FlashObserver, visit: Visit | None = None
) -> Summary:
    summary: Summary = {"port": port, "copies": []}
    summary |= dict.fromkeys(
        ("status", "mac", "name", "own_main", "rows", "adapter", "adapter_sha256", "adapter_of", "error")
    )
    try:
        visit = visit or _greet(port, target)
        summary |= {"mac": visit.mac, "name": given_name(visit.mac), "own_main": visit.has_own_main}
        summary["status"] = work(target, visit, summary)
    except (UserError, RunError, OSError) as error:
        summary |= {"status": "refused" if isinstance(error, UserError) else "failed", "error": str(error)}
    observer.step(port, summary["status"].capitalize(), float(not summary["error"]))
    return summary


@contextlib.contextmanager
def _stopped(port: str, observer: FlashObserver) -> Iterator[Target]:
    def report(step: str, share: float | None = None) -> None:
        observer.step(port, step, share)

    target = Target(port_named(port), "mpremote", report)
    try:
        yield target
    finally:
        target.release()
