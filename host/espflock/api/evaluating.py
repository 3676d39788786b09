"""Measuring quality."""

from typing import Any

from espflock.cluster.where import Where
from espflock.files import FilePath
from espflock.progress import Observer
from espflock.tasks import open_task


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
