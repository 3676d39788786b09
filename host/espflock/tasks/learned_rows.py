"""A classifier on deployed boards, which learns from the rows that `learn` gave them."""

import operator
import statistics
from collections.abc import Mapping, Sequence

from espflock.cluster import discovery
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.loading import Loading
from espflock.cluster.where import Where
from espflock.data.rows import HELD_OUT_SHARE, TABLE_OVERLAP, Rows
from espflock.devices.names import shown
from espflock.errors import UserError
from espflock.models.stages.spec import StageSpec
from espflock.modes.federated.clients import fitting
from espflock.modes.federated.interface import ClientData, Division
from espflock.tasks.rows import RowsTask
from espflock.tasks.task import ALL, Dataset

# On 32 bits, where the learner is loaded already. 4,000 are for frames and calls to find room.
_ROUND_BYTES = 14_000  # of heap, with the holes among the model's objects, which suit only short ones


class LearnedRowsTask(RowsTask):
    is_deployed = True
    _usual_mode = "federated"

    @property
    def overlap(self) -> int:
        """Rows so close to one another may share samples."""
        window = self.model.source.window
        return (window.length - 1) // window.hop if window else TABLE_OVERLAP

    def read(self) -> Dataset[Rows]:
        if self.mode.alone or self.settings.group or self.settings.client_count:
            raise UserError("--mode local, --group and --clients are for a table. Give one after MODEL.")
        return Dataset({}, self._read_val())

    def divide(self, dataset: Dataset[Rows], boards: int) -> Division:
        """With --val, that judges the rounds. Each board's own held-out rows still judge the result."""
        counts = self.settings.learned_rows or {}
        clients, held_out = self.divide_counts(counts)
        if dataset.held_out:
            held_out = {ALL: self._packed(dataset.held_out[ALL])}
        if not (clients and held_out):
            raise UserError(
                f"The boards have learned {sum(map(sum, counts.values()))} rows, which is too few to train "
                f"on and to test. Give `learn` at least {self.overlap + HELD_OUT_SHARE} of a label."
            )
        return clients, held_out

    def divide_counts(self, counts: Mapping[str, Sequence[int]]) -> Division:
        """The latest rows of each class are held out. The `overlap` rows before them are in neither part."""
        clients, held_out = {}, {}
        for name, stored in counts.items():
            held = [max(count - self.overlap, 0) // HELD_OUT_SHARE for count in stored]
            kept = [count - (part and part + self.overlap) for count, part in zip(stored, held, strict=True)]
            firsts = [count - part for count, part in zip(stored, held, strict=True)]
            if any(kept):
                clients[name] = ClientData(sum(kept), sum(kept), None, [[0] * len(kept), kept])
            if any(held):
                held_out[name] = ClientData(sum(held), sum(held), None, [firsts, held])
        return clients, held_out

    def heap_bytes(self) -> int:
        # The round's masters and their start, and as much again, since each needs a long stretch.
        return 4 * 2 * sum(self.parts) + _ROUND_BYTES

    @property
    def loaded_stages(self) -> Sequence[StageSpec]:
        return ()  # the owner's program has them already

    def loading(self) -> Loading:
        return Loading([], [], [], settings={"trainee": "learned", "stand_ins": None})

    def _choose_boards(self, cluster: Cluster, found: list[Board], where: Where) -> list[Board]:
        """The first time, it also settles the run's rank and its rows."""
        running = discovery.usable(
            cluster, self._running(discovery.find_deployed(cluster, found), where), deployed=True
        )
        boards = fitting(self, self._taking_part(running), self.observer.note)
        if not self.settings.learned_rows:
            self.change(learned_rows={board.key: _rows(board) for board in boards if any(_rows(board))})
        return boards

    def _running(self, found: list[Board], where: Where) -> list[Board]:
        """Those that run the model. With --port, no other that they hear."""
        boards = []
        for board in found:
            if not board.deployed:
                continue
            if where.ports and not (board.on_usb or board.key in [*where.ports, *where.only]):
                self.observer.note(f"Board {board.name} is left alone: --port does not name it.")
            elif board.deployed["model"] != self.model.sha256:
                self.observer.note(f"Board {board.name} is left out: it runs another model.")
            else:
                boards.append(board)
        if not boards:
            raise UserError(
                f"No board that runs {self.name} answers. Deploy it, and call `poll` of "
                "`flock.rounds.Model` in main.py. Or give a table to train on."
            )
        return boards

    def _taking_part(self, boards: list[Board]) -> list[Board]:
        """Those with rows, and with adapters of the run's rank, which by default is the commonest."""
        ranks = {board: board.about["deployed"]["rank"] for board in boards}
        if not (self.earlier or "rank" in self._given):
            self.change(
                rank=statistics.mode(ranks[b] for b in [b for b in boards if any(_rows(b))] or boards)
            )
            self.start_from(self.fresh())
        rank, began = self.settings.rank, self.settings.learned_rows
        if rank not in ranks.values():
            raise UserError(
                f"Board {boards[0].name} has an adapter of rank {ranks[boards[0]]}, and this run's is "
                f"{rank}. Train anew, without --rank and --adapter."
            )
        taking_part = []
        for board in boards:
            if ranks[board] != rank:
                reason = f"its adapter has rank {ranks[board]}, and this run's is {rank}"
            elif began and any(map(operator.lt, _rows(board), began.get(board.key, ()))):
                raise UserError(
                    f"Board {board.name} no longer has all the rows that this run used. Train anew."
                )
            elif board.key in began if began else any(_rows(board)):
                taking_part.append(board)
                continue
            else:
                reason = "it had no part in this run" if began else "it has learned no rows"
            self.observer.note(f"Board {board.name} keeps its adapter: {reason}.")
        if began and not taking_part:
            raise UserError(f"No board of this run answers. It had {', '.join(map(shown, began))}.")
        if taking_part and boards[0].has_radio:
            return taking_part
        return [board for board in boards if ranks[board] == rank]  # on wires, the others pass frames on


def _rows(board: Board) -> list[int]:
    return list(board.about["deployed"]["rows"])
