"""Fine-tuning a model, and measuring it."""

from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.connection import demo_boards
from espflock.cluster.where import Where
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run
from espflock.tasks import open_task
from espflock.training import run as life_cycle
from espflock.training.trainer import Callback, Hooks


def train(
    model: FilePath,
    data: FilePath | None = None,
    *more_data: FilePath,
    where: Where,
    val: FilePath | None = None,
    adapter: FilePath | None = None,
    preset: str | None = None,
    context: int | None = None,
    prompt: str = "",
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    checkpoint_seconds: float | None = None,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    on_round: Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Hands back the adapter that scored best on held-out data; in `local` and `experts`, one a client.

    `options` are the others of the command, such as `mode` and `rank`. Without `data`, deployed boards
    train on the rows that `learn` gave them. `on_step` gets each line of steps.jsonl, and `on_epoch` the last
    of each whole pass over the text. `on_round`, or else `on_step`, gets each line of rounds.jsonl.
    """
    hooks = Hooks(observer or Observer(), checkpoint_seconds, on_round or on_step, on_epoch)
    options |= {"model": model, "data": data, "more_data": more_data, "val": val, "adapter": adapter}
    options |= {"preset": preset, "context": context, "prompt": prompt}
    options |= {"tokenizer": tokenizer, "trust_tokenizer": trust_tokenizer}
    return life_cycle.begin(options, where, Path(runs), hooks)


def federate(
    model: FilePath,
    data: FilePath | None = None,
    *more_data: FilePath,
    where: Where,
    mode: str = "federated",
    clients: int | None = None,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    on_round: Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`train` with one group of the data to a board."""
    if not defaults.mode_named(mode).in_rounds:
        raise UserError(f"The mode is '{mode}'. Choose federated, local or experts.")
    options |= {"mode": mode, "clients": clients}
    return train(
        model, data, *more_data, where=where, runs=runs, observer=observer, on_round=on_round, **options
    )


def resume(
    run: FilePath,
    *,
    where: Where | None = None,
    checkpoint_seconds: float | None = None,
    observer: Observer | None = None,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    **moved: Any,
) -> dict[str, Any]:
    """Goes on from a run's last checkpoint; or from the checkpoint file that `run` names, as a new run.

    It uses the same boards, unless `where` names others. `model`, `tokenizer`, `data`, `more_data`, `val`,
    `adapter` and `aggregate` give the new place of a file that has moved.
    """
    hooks = Hooks(observer or Observer(), checkpoint_seconds, on_step, on_epoch)
    return life_cycle.resume(*Run.holding(Path(run)), where, hooks, **moved)


def replay(
    run: FilePath,
    *,
    where: Where | None = None,
    checkpoint_seconds: float | None = None,
    observer: Observer | None = None,
    on_round: Callback | None = None,
    **moved: Any,
) -> dict[str, Any]:
    """Repeats a run's rounds exactly, as a new run beside it. `where` and `moved` are as for `resume`."""
    hooks = Hooks(observer or Observer(), checkpoint_seconds, on_round)
    return life_cycle.replay(Run.open(Path(run)), where, hooks, **moved)


def evaluate(
    model: FilePath,
    data: FilePath,
    *,
    where: Where,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The integer model's loss on a text or a table, beside the float model's with the same adapter."""
    files = {"model": model, "data": data, "adapter": adapter, "tokenizer": tokenizer}
    task = open_task(files | {"context": context, "trust_tokenizer": trust_tokenizer}, observer or Observer())
    return task.evaluate(where)


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where, **options)
