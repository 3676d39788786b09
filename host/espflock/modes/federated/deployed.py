"""Deployed boards, which have rows and an adapter of their own."""

from collections.abc import Sequence

from espflock.models.classifier import deployed
from espflock.models.classifier.reference import BATCHES, RATE
from espflock.models.reference.fixed import rate_to_fixed
from espflock.modes.federated.boards import OnBoards
from espflock.modes.federated.interface import Masters, Score, Turn


class DeployedBoards(OnBoards):
    """A board predicts with an adapter that it has tuned from its origin, on all its rows.

    Each method works on the masters that a board holds for the run. Only `adopt` changes what it predicts.
    """

    def counts(self) -> dict[str, list[int]]:
        """The clients' rows now, since their owners' programs go on learning."""
        about = zip(self._supervisor.boards, self._cluster.call_all("describe"), strict=True)
        return {
            board.key: each["deployed"]["rows"]
            for board, each in about
            if board.key in self.assignment.boards
        }

    def own(self, names: Sequence[str], *, origin: bool = False) -> dict[str, Masters]:
        """The adapters that they predict with, or their origins. Each then holds its own for the run."""
        self._shared = None
        self._call(names, "own", origin)
        return self.held(names)

    def held(self, names: Sequence[str]) -> dict[str, Masters]:
        return {name: self._fetch(self._supervisor.with_key(name), -1) for name in names}

    def tune(self, names: Sequence[str]) -> dict[str, Score]:
        """As a board tunes by itself, but without its held-out rows. Returns its score on those."""
        turns = dict.fromkeys(names, Turn(deployed.SEED, 0, BATCHES))
        self.train(turns, rate_to_fixed(RATE), falls=True, waits=True)
        return self.score([name for name in names if name in self._supervisor.held_out])

    def adopt(self, names: Sequence[str]) -> None:
        """The masters that each holds become its origin."""
        self._call(names, "adopt")

    def _call(self, names: Sequence[str], *call: object) -> None:
        self._cluster.replies([self._cluster.ask(self._supervisor.with_key(name), *call) for name in names])
