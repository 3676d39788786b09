"""Each board holds the whole model and its own clients' data. Only adapters travel."""

from collections.abc import Callable
from typing import TypeVar

from espflock.cluster.recovery import Failure
from espflock.modes.federated.boards import OnBoards
from espflock.modes.federated.interface import Masters, Score
from espflock.modes.federated.reference import OnThePC

# The reference says what each method does. On boards, any but `tally` may raise Failure.
Federation = OnThePC | OnBoards
Result = TypeVar("Result")


def persist(federation: Federation, masters: Masters, work: Callable[[], Result]) -> Result:
    """Does the work on boards that hold these masters, and again after each failure."""
    while True:
        try:
            federation.prepare(masters)
            return work()
        except Failure as failure:
            assert isinstance(federation, OnBoards)
            federation.recover(failure)


def score_held_out(federation: Federation, masters: Masters) -> dict[str, Score]:
    return persist(federation, masters, lambda: federation.score(list(federation.held_out)))
