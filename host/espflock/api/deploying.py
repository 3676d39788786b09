"""Leaving a model on boards, and fetching what they learn."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from espflock.api.boards import Where, open_ports
from espflock.api.flashing import FlashObserver
from espflock.api.session import FilePath, read_adapter
from espflock.devices.flashing.deployment import Parcel, Visit
from espflock.devices.flashing.target import Target
from espflock.devices.known import known_ports, update_known
from espflock.devices.ports import find_again, port_named
from espflock.errors import RunError, UserError
from espflock.models.classifier import deployed
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier

LEARNED_FOLDER = "learned"

Summary = dict[str, Any]


def deploy(
    model: FilePath,
    *,
    where: Where | None = None,
    adapter: FilePath | None = None,
    output: FilePath = LEARNED_FOLDER,
    yes: bool = False,
    ask: Callable[[str], bool] | None = None,
    observer: FlashObserver | None = None,
) -> dict[str, Any]:
    """Also brings the firmware up to date. What each board has learned is first saved under `output`.

    One board's failure raises nothing: see each board's `status` and `error`.
    """
    where, observer = including_deployed(where or Where()), observer or FlashObserver()
    quantised = quantise_classifier(Classifier.load(model))
    start = read_adapter(adapter, quantised)
    parcel = Parcel(*deployed.contents(quantised, start), deployed.heap_bytes(quantised, start))

    def work(target: Target, visit: Visit, summary: Summary) -> str:
        if displaced := visit.check(parcel):
            files = ", ".join(sorted(displaced))
            question = f"The firmware takes the place of your {files}. Save a copy, then replace?"
            if not (yes or ask):
                raise UserError(f"{question} There is no terminal to ask on. Give --yes.")
            if not (yes or (ask and ask(f"{target.port.name}: {question}"))):
                return "skipped"
        if visit.about:
            _pull(visit, summary, Path(output), observer)
        if visit.about.get("sha256") != quantised.sha256:  # it may have had this model earlier
            earlier = _save(visit, parcel.described(), Path(output), observer)
            summary["copies"] += [earlier["adapter"]] if earlier else []
        visit.deploy(parcel)
        if not where.sim and (port := find_again(target.port)):
            update_known(add=[port], deployed=True)
        summary["copies"] += [str(path) for path in visit.backups.saved]
        summary["rows"] = rows = visit.exercise()
        if isinstance(rows, str):
            summary["rows"] = None
            if "before Wi-Fi" not in rows:  # which outlasts our soft reset, but not the hard one to come
                raise RunError(f"The model is on the board, but does not load: {rows}")
        return "deployed"

    boards = _visit_each(where, observer, work)
    inputs, labels = parcel.about["inputs"], parcel.about["labels"]
    return {"model": quantised.sha256, "inputs": list(inputs), "labels": list(labels), "boards": boards}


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
        observer.note(f"Board {visit.mac} could not finish tuning, so its latest rows may not count: {rows}")
    else:
        summary["rows"] = rows
    summary.update(_save(visit, visit.about, folder, observer))


def _save(visit: Visit, about: Mapping[str, Any], folder: Path, observer: FlashObserver) -> dict[str, str]:
    """The file is named by its hash, so nothing that an earlier pull saved is replaced."""
    try:
        state = visit.learned(about)
        adapter = state and deployed.learned_adapter(dict(about), state)
    except (KeyError, TypeError, ValueError):
        observer.note(f"The adapter on board {visit.mac} is damaged. The board tunes another from its rows.")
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


def _visit_each(
    where: Where, observer: FlashObserver, work: Callable[[Target, Visit, Summary], str]
) -> list[Summary]:
    summaries = []
    with open_ports(where, observer) as ports:
        for port in ports:
            summary: Summary = {"port": port, "copies": []}
            summary |= dict.fromkeys(
                ("status", "mac", "own_main", "rows", "adapter", "adapter_sha256", "adapter_of", "error")
            )
            try:
                with _stopped(port, observer) as target:
                    visit = Visit(target)
                    summary |= {"mac": visit.mac, "own_main": visit.has_own_main}
                    summary["status"] = work(target, visit, summary)
            except (UserError, RunError, OSError) as error:
                summary |= {
                    "status": "refused" if isinstance(error, UserError) else "failed",
                    "error": str(error),
                }
            observer.step(port, summary["status"].capitalize(), float(not summary["error"]))
            summaries.append(summary)
    return summaries


@contextlib.contextmanager
def _stopped(port: str, observer: FlashObserver) -> Iterator[Target]:
    def report(step: str, share: float | None = None) -> None:
        observer.step(port, step, share)

    target = Target(port_named(port), "mpremote", report)
    try:
        yield target
    finally:
        target.release()
