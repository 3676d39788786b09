"""A whole model on one board, with the adapter of one expert at a time, and perhaps the router."""

import os

from flock.modes import pipeline
from flock.stages import path_of
from flockcore import const, messages
from flockcore.adapters import is_sealed

if False:
    from typing import Any

_HISTORY = const(3)
_BUCKETS = const(8191)


class ExpertsWorker(pipeline.PipelineWorker):
    CALLS = pipeline.PipelineWorker.CALLS + ("route", "wear")

    def route(self, key: str, experts: int, tokens: "list[int]") -> None:
        """Answers with the expert whose text the tokens are most like. The table stays on flash."""
        penalties = [0] * experts
        with open(path_of(key), "rb") as file:
            for end in range(1, len(tokens)):
                place = 0
                for back in range(min(_HISTORY, end + 1)):
                    place = (place * 1021 + tokens[end - back] + 1) % 1048573
                    file.seek(place % _BUCKETS * experts)
                    for expert, penalty in enumerate(file.read(experts)):
                        penalties[expert] += penalty
        self.node.answer(self.node.caller, messages.REPLY, penalties.index(min(penalties)))

    def wear(self, held: "list[list[Any]]") -> None:
        """Reads another expert's adapter over the one in place."""
        for stage, _, key in held:
            for blob in self.stages[stage].blobs if key else ():
                with open(path_of(key), "rb") as file:
                    is_whole = file.readinto(blob) == len(blob)
                if not is_whole or not is_sealed(blob):
                    os.remove(path_of(key))  # once it is gone, the host sends it again
                    raise ValueError("damaged or foreign adapter")
        self.node.answer(self.node.caller, messages.REPLY, None)


Worker = ExpertsWorker
