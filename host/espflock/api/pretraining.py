"""Making a base classifier on the PC."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espflock.data.rows import natural
from espflock.data.tables import Rows, read_rows
from espflock.models.classifier.fitting import fit
from espflock.models.classifier.model import Classifier


def rows_for(classifier: Classifier, path: str | Path, group: str | None = None) -> Rows:
    """The rows of a table or of recordings. Without `group`, they are all of one group."""
    return read_rows(
        path,
        features=classifier.features,
        labels=classifier.labels,
        label_column=classifier.label_column,
        group_column=group,
        window=classifier.window,
    )


def pretrain(
    table: str | Path,
    output: str | Path,
    *,
    label: str = "label",
    group: str | None = None,
    ignore: Sequence[str] = (),
    hidden: Sequence[int] = (32,),
    seed: int = 0,
    force: bool = False,
) -> dict[str, Any]:
    import pandas as pd  # type: ignore

    frame = pd.read_csv(table, dtype=str, keep_default_na=False)
    features = tuple(name for name in frame if name not in (label, group, *ignore))
    labels = tuple(sorted(set(frame[label]), key=natural))
    rows = read_rows(table, features=features, labels=labels, label_column=label, group_column=group)
    parts = fit(rows.values, rows.labels, hidden, seed)
    model = Classifier(
        Path(output).stem, features=features, labels=labels, label_column=label, group_column=group, **parts
    )
    model.save(output)
    return {"model": str(output), "sha256": model.sha256}


def import_classifier() -> None:
    raise NotImplementedError
