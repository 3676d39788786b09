"""Runs on a bare interpreter under callgrind, which closes a count at each `mkdir`."""

import json
import os

from flock import stages
from flock.kernels.sequencer import run_steps
from flock.modes.training import TrainingWorker
from flock.stages import records

if False:
    from typing import Any

_RESULT = 2  # the sequencer's word


class Node:
    """Stands in for the board's loop, whose own work is not counted."""

    plan = tokens = 0
    caller = (0, 0, 0)

    def __init__(self) -> None:
        self.endpoint = self

    def backlog(self, peer: int) -> int:
        return 0

    def recycle(self, message: object) -> None:
        pass

    def answer(self, *_: object) -> None:
        pass


def run(
    name: str, files: "list[tuple[str, str | None]]", training: bool, tokens: int, temperature: int
) -> None:
    loaded = stages.load(files, tokens, 1, 1, training, bool, True)  # as on a board with PSRAM
    plan = {"context": tokens, "chunk": 1, "streams": 1, "in_flight": 1, "owners": [0] * len(loaded)}
    node: Any = Node()
    worker = TrainingWorker(node, dict(enumerate(loaded)), plan)
    outcomes: list[tuple[int, int]] = []

    def noting(words: "Any", *rest: "Any") -> int:
        outcomes.append((run_steps(words, *rest), words[_RESULT]))
        return outcomes[-1][0]

    def repeating(words: "Any", code: int, addresses: object, objects: object) -> int:
        """The viper tier's sequencer calls into the interpreter, which the other tiers' does not."""
        state, words[_RESULT] = outcomes.pop(0)
        return state

    for stand_in in (noting, repeating):
        records.run_steps = stand_in  # type: ignore[attr-defined]
        if training:
            worker.score([1] * (tokens + 1), 0, 256)
        else:
            worker.generate(0, 0, [1], tokens, temperature, 0, 0, 0, 0, [], 0)
        if stand_in is repeating:
            os.mkdir(name + " begins")
        while worker.jobs[0]:
            worker.work()
    os.mkdir(name + " ends")


with open("runs.json") as file:
    for arguments in json.load(file):
        run(*arguments)
