"""Which board has which client and which role. It decides, with no I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence

from espflock.devices.names import shown
from espflock.errors import UserError

CHECKPOINT, EVALUATION = "checkpoint", "evaluation"
MOST_FILES_OF_DATA = 40  # of each kind on a board, since their list must fit its heap


class Assignment:
    """`unit_s` gives each board's time for a token or a row, in the boards' order.

    `named` gives a role to a board, by its MAC or its number. `fixed` clients cannot leave their board.
    """

    def __init__(
        self,
        unit_s: Mapping[str, float],
        clients: Sequence[str],
        named: Mapping[str, str | None],
        fixed: bool = False,
    ) -> None:
        fastest = sorted(unit_s, key=unit_s.__getitem__)[: len(clients)]
        used = [board for board in unit_s if board in fastest]
        self._fixed = fixed
        self._homes = {name: name if fixed else used[at % len(used)] for at, name in enumerate(clients)}
        self.boards: dict[str, str] = {}  # by client
        self.roles = {role: _board_named(role, name, list(unit_s)) for role, name in named.items() if name}
        self.unit_s: dict[str, float] = {}
        self.settle(unit_s)

    def settle(self, unit_s: Mapping[str, float]) -> None:
        """For the boards now alive. A client returns to its first board; a role stays where it is."""
        self.unit_s = dict(unit_s)
        places = {name: self.boards.get(name) for name in self._homes} | {
            name: home for name, home in self._homes.items() if home in unit_s
        }
        load = Counter(places.values())
        for name, board in places.items():
            if board not in unit_s and not self._fixed:
                places[name] = min(unit_s, key=lambda each: (load[each] + 1) * unit_s[each])
                load[places[name]] += 1
        self.boards = {name: board for name, board in places.items() if board and board in unit_s}
        self.hand_on_roles(unit_s)

    def hand_on_roles(self, alive: Mapping[str, float]) -> None:
        for role in (CHECKPOINT, EVALUATION):
            if self.roles.get(role) not in alive:
                self.roles[role] = min(alive, key=alive.__getitem__)

    def clients_of(self, board: str) -> list[str]:
        return [name for name, place in self.boards.items() if place == board]


def _board_named(role: str, name: str, boards: Sequence[str]) -> str:
    known = {board: board for board in boards} | {str(number): board for number, board in enumerate(boards)}
    if (board := known.get(name.strip().lower().replace("-", ":"))) is None:
        raise UserError(
            f"--{role}-board is '{shown(name)}', and there is no such board. "
            f"Give a number from 0 to {len(boards) - 1}, or a name or MAC that `espflock discover` lists."
        )
    return board
