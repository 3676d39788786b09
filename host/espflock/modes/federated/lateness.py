"""How long a round waits for a board. It decides, with no I/O."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

_LATE = 3  # times what it should have taken


class Load(NamedTuple):
    """A board's work in a round."""

    batches: int
    seconds: float  # by its profile


def limit_ms(load: Load, finished: Sequence[tuple[Load, int]], boards: int, slack_ms: int) -> int | None:
    """From the loads and milliseconds of the boards that are done. None until half of them are.

    Profiles may misjudge boards, so it goes by their batches where that gives more time.
    """
    if 2 * len(finished) < boards:
        return None
    due = (ms * max(load.batches / other.batches, load.seconds / other.seconds) for other, ms in finished)
    return round(_LATE * statistics.median(due)) + slack_ms
