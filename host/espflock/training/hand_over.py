"""Where rounds on deployed boards start, and which boards take the result.

A board's adapter was tuned on its held-out rows too, so it can neither be judged on them nor begin a run
that is. And a board that takes the result tunes on from it. So both sides of each comparison are tuned as
the board would tune them, without those rows: one from the board's origin, and one from the result.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from espflock.errors import RunError
from espflock.modes.federated import reference
from espflock.modes.federated.boards import DeployedBoards, persist, score_held_out
from espflock.modes.federated.interface import Masters, Score
from espflock.runs.record import EARLIER_FOLDER, ORIGINS_FOLDER, Run
from espflock.tasks.learned_rows import LearnedRowsTask
from espflock.tasks.rows import harmed_classes
from espflock.tasks.task import Task


def choose_start(task: Task[Any], boards: DeployedBoards) -> Masters:
    """The mean of the boards' adapters, by their rows.

    Factors from different origins do not line up, so there is a mean for each origin, and the best is taken.
    """

    def means() -> list[Masters]:
        names = list(boards.assignment.boards)
        families: dict[bytes, dict[str, int]] = defaultdict(dict)
        for name, origin in boards.own(names, origin=True).items():
            families[origin.tobytes()][name] = boards.clients[name].examples
        boards.tune(names)
        tuned = boards.held(names)
        return [reference.mean(tuned, reference.weights_of(rows)) for rows in families.values()]

    def held_out_merit(masters: Masters) -> tuple[float, float]:
        if not (scores := score_held_out(boards, masters)):
            raise RunError("No board with held-out rows answers. Check their power, and train again.")
        return task.merit(*scores.values())

    return max(persist(boards, task.masters(task.start), means), key=held_out_merit)


class _Verdict(NamedTuple):
    """As `run.json` holds it."""

    outcome: str  # "adopted", or why not
    before: Score | None = None
    last: Score | None = None  # with the result
    earlier: str | None = None  # the copy of the adapter that the result replaces


class HandOver:
    """A verdict and a board's copy reach the disk before that board changes, so this can be done again."""

    def __init__(self, task: LearnedRowsTask, boards: DeployedBoards, run: Run) -> None:
        self._task, self._boards, self._run = task, boards, run

    def offer(self, result: Masters) -> None:
        """Unless --val has judged it, the run's figures become those of the boards, before and afterwards."""
        verdicts = persist(self._boards, result, lambda: self._attempt(result))
        task, clients = self._task, []
        scores: dict[str, list[Score]] = {"before": [], "after": []}
        for client in self._run.record["clients"]:
            outcome, before, last, earlier = verdicts.get(client["name"], _Verdict("absent"))
            own = {"before": before, "after": last if outcome == "adopted" else before, "last": last}
            figures = task.comparison(**{when: [each] if each else [] for when, each in own.items()})
            harmed = harmed_classes(task.labels, before, last) if before and last else []
            clients.append(
                client | figures | {"outcome": outcome, "harmed_classes": harmed, "earlier": earlier}
            )
            for when, each in scores.items():
                each += filter(None, [own[when]])
        self._run.update(
            **(task.comparison(**scores) if task.settings.val is None and scores["before"] else {}),
            clients=clients,
            adopted=[each["name"] for each in clients if each["outcome"] == "adopted"],
            earlier=str(self._run.folder / EARLIER_FOLDER),
        )

    def _attempt(self, result: Masters) -> dict[str, _Verdict]:
        boards, run = self._boards, self._run
        counts = boards.counts()
        boards.use(*self._task.divide_counts(counts))
        recorded: dict[str, Any] = run.record.get("verdicts", {})
        origins = boards.own(list(counts), origin=True)
        verdicts = {
            name: _Verdict(outcome, Score(*before), Score(*last), earlier)
            for name, (outcome, before, last, earlier) in recorded.items()
            if name in origins and np.array_equal(origins[name], result)
        }
        names = [name for name in boards.held_out if name not in verdicts]
        before = boards.tune(names)
        live = boards.own(names)
        untuned = [name for name in names if np.array_equal(live[name], origins[name])]
        for name, score in boards.score(untuned).items():  # it holds until the board's next row
            before[name] = max(before[name], score, key=self._task.merit)
        boards.prepare(result)
        last = boards.tune(names)
        takers = {}
        for name in before.keys() & last.keys():
            verdicts[name] = _Verdict(self._outcome(before[name], last[name]), before[name], last[name])
            if verdicts[name].outcome == "adopted":
                self._save(ORIGINS_FOLDER, name, origins[name])
                takers[name] = verdicts[name]._replace(earlier=self._save(EARLIER_FOLDER, name, live[name]))
        if takers:
            run.update(verdicts=recorded | takers)
            boards.prepare(result)
            boards.adopt([name for name in takers if name in boards.assignment.boards])
        judged = dict.fromkeys(counts, _Verdict("too few rows")) | verdicts | takers
        return {name: each for name, each in judged.items() if name in boards.assignment.boards}

    def _outcome(self, before: Score, last: Score) -> str:
        if self._task.merit(last) <= self._task.merit(before):
            return "no better"
        return "harms a class" if harmed_classes(self._task.labels, before, last) else "adopted"

    def _save(self, folder: str, name: str, masters: Masters) -> str:
        """Under its hash too: after an interruption, the board may have another that needs a copy."""
        adapter = self._task.adapter(masters)
        path = self._run.folder / folder / f"{name.replace(':', '-')}-{adapter.sha256[:8]}.safetensors"
        path.parent.mkdir(exist_ok=True)
        adapter.save(path, board=name)
        return str(path)
