"""Finding boards."""

from typing import Any

from espflock.cluster.connection import connect, source_of
from espflock.cluster.where import Where
from espflock.progress import Observer


def discover(where: Where, observer: Observer | None = None) -> dict[str, Any]:
    with connect(where, observer or Observer(), reserves=False) as (_, boards):
        return {"boards": [board.summary() for board in boards], "source": source_of(boards, where.paced)}
