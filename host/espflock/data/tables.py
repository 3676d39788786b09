"""A table of features, or raw recordings, into rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from espflock.data.rows import Rows

__all__ = ["ALL", "Rows", "read_rows"]

ALL = "all"  # the one group of rows without a group column


def read_rows(
    path: str | Path,
    *,
    features: Sequence[str],
    labels: Sequence[str],
    label_column: str,
    group_column: str | None,
    window: Any = None,
) -> Rows:
    import pandas as pd  # type: ignore

    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    return Rows(
        table[list(features)].to_numpy(np.float64),
        np.array([labels.index(label) for label in table[label_column]]),
        np.array(list(table[group_column]) if group_column else [ALL] * len(table)),
    )
