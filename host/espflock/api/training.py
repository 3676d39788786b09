"""Fine-tuning a model, and measuring it."""

from typing import Any

from espflock import defaults
from espflock.cluster.connection import demo_boards
from espflock.cluster.where import Where
from espflock.demo import COMMANDS, COMMANDS_HELD_OUT, SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.training.run import train


def federate(model: FilePath, *data: FilePath, mode: str = "federated", **options: Any) -> dict[str, Any]:
    """`train` with one group of the data to a board."""
    if not defaults.mode_named(mode).in_rounds:
        raise UserError(f"The mode is '{mode}'. Choose federated, local or experts.")
    return train(model, *data, mode=mode, **options)


def evaluate(
    model: FilePath | None,
    data: FilePath,
    *,
    where: Where,
    adapter: FilePath | None = None,
    context: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The integer model's loss on a text or a table, beside the float model's with the same adapter."""
    files = {"model": model, "data": data, "adapter": adapter, "tokenizer": tokenizer}
    columns = {"prompt_column": prompt_column, "answer_column": answer_column}
    task = open_task(
        files | columns | {"context": context, "trust_tokenizer": trust_tokenizer}, observer or Observer()
    )
    return task.evaluate(where)


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to turn requests into commands. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, COMMANDS, val=COMMANDS_HELD_OUT, where=where, **options)


def demo_text(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where, **options)
