"""What differs between learning from text and learning from rows."""

from collections.abc import Mapping
from typing import Any

from espflock.defaults import INT8
from espflock.errors import UserError
from espflock.models.classifier.model import is_classifier
from espflock.progress import Observer
from espflock.tasks.bases import with_base
from espflock.tasks.learned_rows import LearnedRowsTask
from espflock.tasks.rows import RowsTask
from espflock.tasks.task import Task
from espflock.tasks.text import TextTask


def open_task(options: Mapping[str, Any], observer: Observer, trained_on: str | None = None) -> Task[Any]:
    """`options` are fields of `Settings`, and one that is None has its default.

    `trained_on` is the hash of the model that an earlier run was made with.
    """
    given = {name: value for name, value in with_base(options).items() if value is not None}
    if not is_classifier(given["model"]):
        return TextTask(given, observer, trained_on)
    if given.pop("bits", INT8) != INT8:
        raise UserError("--bits is for language models. A classifier's weights have 8 bits, so leave it out.")
    return (RowsTask if "data" in given else LearnedRowsTask)(given, observer)
