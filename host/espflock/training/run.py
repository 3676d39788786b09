"""A run's life cycle in any mode: it begins, and may be resumed or replayed."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.where import Where
from espflock.devices import names
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.runs import shapes
from espflock.runs.history import last_part
from espflock.runs.record import RUNS, START_FILE, Run, has_older_gradient
from espflock.settings import Settings, flag
from espflock.tasks import open_task
from espflock.tasks.bases import with_base
from espflock.tasks.task import Task
from espflock.tasks.text import TextTask
from espflock.training.federated import FederatedTrainer
from espflock.training.local import LocalTrainer
from espflock.training.steps import StepTrainer
from espflock.training.trainer import Hooks, Trainer

_FILES = ("model", "data", "val", "adapter", "tokenizer")
_FINGERPRINTS = {
    "model_sha256": "model",
    "windows_sha256": "text or the tokenizer",
    "start_sha256": "earlier adapter",
    "aggregate_sha256": "file of --aggregate",
    "data_sha256": "data",
}
_MOVABLE = (*_FILES, "more_data", "aggregate")
_MADE_BY_A_RUN = ("client_count", "learned_rows", "replay")
_ADDED_LATER = ("learned_rows", "replay", "prompt_column", "answer_column", "bits")  # older runs lack them
_OF_OLDER_RUNS = {"held_out_pairs": 2048, "even_batches": False}  # as they were before they became settings
_NEW_GRADIENT = "That run began under espflock 0.1.0, and language models now learn by the exact gradient."


def train(
    model: FilePath | None,
    data: FilePath | None = None,
    *more_data: FilePath,
    where: Where,
    runs: FilePath = RUNS,
    **options: Any,
) -> dict[str, Any]:
    """Hands back the adapter that scored best on held-out data; in `local` and `experts`, one a client.

    `options` are those of the command, and fields of `Hooks`. Without `data`, deployed boards train on the
    rows that `learn` gave them.
    """
    given, hooks = _apart(with_base(options | {"model": model, "data": data}))
    if unknown := given.keys() & {*_MADE_BY_A_RUN, *_OF_OLDER_RUNS}:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    if given.get("boards") and not where.reference:
        raise UserError("--boards names the boards that --reference stands for. Add that, or use --sim.")
    if len(lengths := [flag(name) for name in ("rounds", "epochs", "tokens") if name in given]) > 1:
        raise UserError(f"Both {lengths[0]} and {lengths[1]} say how long to train. Give one of them.")
    settings = given | _located(**{name: given.get(name) for name in _FILES})
    settings["more_data"] = [*map(_absolute, more_data)]
    settings["client_count"] = settings.pop("clients", None)
    for role in given.keys() & {"checkpoint_board", "evaluation_board"}:  # a name may change
        settings[role] = names.mac_of(given[role]) or given[role]
    task = open_task(settings, hooks.observer)
    for name in defaults.MODE_OPTIONS:
        if given.get(name, "") != "" and name not in task.mode.options:
            owner = next(each for each, mode in defaults.MODES.items() if name in mode.options)
            raise UserError(f"{flag(name)} is for --mode {owner}. Leave it out.")
    trainer = _trainer(task, hooks)
    with trainer.connected(where, None):
        return trainer.carry_on(Run.create(Path(runs), task.name, _record(trainer, where)))


def resume(run: FilePath, *, where: Where | None = None, **options: Any) -> dict[str, Any]:
    """Goes on from a run's last checkpoint; or from the checkpoint file that `run` names, as a new run.

    It uses the same boards, unless `where` names others. `options` are fields of `Hooks`; and `model`,
    `tokenizer`, `data`, `more_data`, `val`, `adapter` and `aggregate` give the new place of a moved file.
    """
    moved, hooks = _apart(options, kept_by="A resumed run keeps its own")
    opened, step = Run.holding(Path(run))
    with opened.locked():
        if not (opened.in_rounds or "windows_sha256" in opened.record["settings"]):
            raise UserError(f"{run} is not a run of `train`, so it cannot be resumed.")
        if opened.record.get("status") == "finished" and step is None:
            return opened.result()
        stored = _stored(opened, **moved)
        if (replayed := stored.get("replay")) and not Path(replayed).exists():  # both may have moved
            stored |= _located(replay=opened.folder.absolute().parent / last_part(replayed))
        trainer, where = _reopened(opened, stored, hooks), _same_boards(stored, where)
        restored, adapter = trainer.restore(opened, step)
        if isinstance(trainer.task, TextTask) and has_older_gradient(opened.record):
            hooks.observer.note(f"{_NEW_GRADIENT} It trains on, but to another adapter than it would have.")
        with trainer.connected(where, adapter):
            _check_inputs(trainer, stored)
            resumed = opened if step is None else opened.fork(trainer.task.name)
            resumed.resume(restored, _record(trainer, where))
            return trainer.carry_on(resumed)


def replay(run: FilePath, *, where: Where | None = None, **options: Any) -> dict[str, Any]:
    """Repeats a run's rounds exactly, as a new run beside it. `where` and `options` are as for `resume`."""
    moved, hooks = _apart(options, kept_by="A replay keeps the run's own")
    earlier = Run.open(folder := Path(run))
    if not earlier.in_rounds:
        raise UserError(f"{run} has no rounds. Its command and seed are enough to repeat it exactly.")
    stored = _stored(earlier, replay=folder, **moved)
    trainer, where = _reopened(earlier, stored, hooks), _same_boards(stored, where)
    if isinstance(trainer.task, TextTask) and has_older_gradient(earlier.record):
        raise UserError(
            f"{_NEW_GRADIENT} So its rounds cannot be repeated.\n"
            "Train anew, or train on from its adapter with --adapter."
        )
    with trainer.connected(where, trainer.task.start):
        _check_inputs(trainer, stored)
        runs = folder.absolute().parent if folder.name in ("", "..") else folder.parent
        return trainer.carry_on(Run.create(runs, trainer.task.name, _record(trainer, where)))


def _apart(options: Mapping[str, Any], kept_by: str = "") -> tuple[dict[str, Any], Hooks]:
    """The settings that are not None, and the hooks. With `kept_by`, only files that moved may be given."""
    given = {name: value for name, value in options.items() if value is not None}
    hooks = Hooks(**{name: given.pop(name) for name in Hooks._fields if name in given})
    if kept_by and (others := given.keys() - _MOVABLE):
        raise UserError(f"{kept_by} {flag(min(others))}. Leave it out.")
    return given, hooks


def _trainer(task: Task[Any], hooks: Hooks) -> Trainer:
    if task.mode.in_rounds:
        return (LocalTrainer if task.mode.alone else FederatedTrainer)(task, hooks)
    assert isinstance(task, TextTask)
    return StepTrainer(task, hooks)


def _record(trainer: Trainer, where: Where) -> dict[str, Any]:
    settings = {name: getattr(trainer.task.settings, name) for name in Settings.recorded(trainer.task.mode)}
    return settings | trainer.fingerprints() | {"where": asdict(where)}


def _fields_of(run: Run) -> list[str]:
    return Settings.recorded(defaults.mode_named(run.record["settings"].get("mode", Settings.mode)))


def _reopened(run: Run, stored: Mapping[str, Any], hooks: Hooks) -> Trainer:
    settings = {name: stored.get(name) for name in _fields_of(run)}
    if stored["data"] is None:  # the boards are the clients
        settings["client_count"] = None
    if stored.get("learned_rows"):  # their adapters gave the start
        settings["adapter"] = str(run.folder / START_FILE)
    task = open_task(settings, hooks.observer, stored.get("model_sha256"))
    task.change(adapter=stored["adapter"])
    _check_inputs(trainer := _trainer(task, hooks), stored)
    return trainer


def _check_inputs(trainer: Trainer, stored: Mapping[str, Any]) -> None:
    found = trainer.fingerprints()
    for key, what in _FINGERPRINTS.items():
        if key in found and found[key] != stored.get(key):
            older = (
                "\nIf nothing has changed, that run trained on the data of its --val, which espflock no "
                "longer does. Give a new run its latest checkpoint as --adapter."
            ) * (trainer.dataset.val_repeats and key in ("windows_sha256", "data_sha256"))
            raise UserError(
                f"The {what} has changed since that run began. Put it back, or train anew.{older}"
            )


def _stored(run: Run, **moved: Any) -> dict[str, Any]:
    """The run's settings. `moved` gives the new place of a file, or of `more_data`."""
    stored = _OF_OLDER_RUNS | run.record["settings"]
    wrong = shapes.misfits(run.record, shapes.Progress)
    wrong += shapes.misfits(run.record, shapes.ProgressInRounds) if run.in_rounds else []
    wrong += shapes.misfits(stored, Settings)
    # A default in the place of a lost setting would give another adapter.
    wrong += [name for name in _fields_of(run) if name not in (*stored, *_ADDED_LATER)]
    where = stored.get("where")
    if not (shapes.conforms(where, Where) and where.keys() <= vars(Where()).keys()):
        wrong.append("where")
    if wrong:
        raise run.damage(f"at `{wrong[0]}`")
    if rule := moved.get("aggregate"):
        if not (own := stored.get("aggregate")):
            raise UserError("That run has no rule of its own. Leave --aggregate out.")
        if str(rule).rpartition(":")[2] != (name := own.rpartition(":")[2]):
            raise UserError(f"That run's rule is `{name}`, and it keeps it. Give --aggregate FILE:{name}.")
    texts = [*map(_absolute, moved.pop("more_data", ()))]
    if texts and len(texts) != (count := len(stored.get("more_data", ()))):
        raise UserError(f"That run has {count + 1} file(s) of data. Give as many, in the same order.")
    return dict(stored) | _located(**moved) | ({"more_data": texts} if texts else {})


def _same_boards(stored: Mapping[str, Any], where: Where | None) -> Where:
    """Those of the earlier run, unless `where` names others. Its faults are not carried over."""
    where = where or Where()
    if where.sim is not None or where.ports or where.reference:
        return where
    kept = {name: getattr(where, name) for name in ("faults", "retries", "wait", "samples")}
    kept |= {"only": where.only} if where.only else {}
    return Where(**stored["where"] | kept | ({} if where.split is None else {"split": where.split}))


def _located(**files: FilePath | None) -> dict[str, Any]:
    return {name: _absolute(path) for name, path in files.items() if path is not None}


def _absolute(path: FilePath) -> str:
    """So that a run resumes from any folder. A model may be a name."""
    return os.path.abspath(path) if os.path.exists(path) else str(path)
