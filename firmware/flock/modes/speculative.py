"""The lead of a speculative pipeline. It feeds guessed tokens behind the known ones.

Nothing undoes a wrong guess on the other boards: its keys and values lie beyond the position that attention
reads up to, until the right token's take their place.
"""

import os

from flock.jobs import Text
from flock.modes import pipeline
from flock.stages import path_of
from flockcore import const, messages

if False:
    from typing import Any

    from flock.node import Node

_HISTORY = const(6)
_PIECE_ENTRIES = const(512)
_ONE = const(256)  # a share
_LEAST_PROBABILITY = const(24)  # that a guess and all before it are right, for it to be worth feeding


class Drafted(Text):
    def __init__(self, *settings: "Any") -> None:
        super().__init__(*settings)
        self.drafts: list[int] = []  # fed after `tokens`

    def feed(self) -> None:
        """Only when nothing waits here, since a vector that has come back may prove the guess wrong."""
        lead, live = self.worker, self.fed - self.done
        if lead.inbox or lead.kind or not self.ready() or (live and live + lead.stale >= lead.in_flight):
            return
        if self.fed < len(self.tokens):
            super().feed()
            return
        probability = lead.acceptance
        for _ in self.drafts:
            probability = probability * lead.acceptance >> 8
        if probability < _LEAST_PROBABILITY or self.fed + 1 >= self.length:
            return
        token = lead.guess(self.tokens[-_HISTORY:] + self.drafts)
        if token >= 0:
            self.drafts.append(token)
            lead.drafted += 1
            self.post(messages.ACTIVATION, 0, self.fed, token.to_bytes(2, "little"))
            self.fed += 1

    def at_head(self) -> None:
        lead, tokens, drafts = self.worker, self.tokens, self.drafts
        known = len(tokens)
        if lead.position + lead.count < known:
            super().at_head()
            return
        guess = drafts.pop(0) if drafts else lead.guess(tokens)
        super().at_head()
        right = len(tokens) > known and tokens[known] == guess
        lead.checked += 1
        lead.right += right
        lead.acceptance += _ONE * right - lead.acceptance >> 4
        if not right:
            lead.stale += self.fed - self.done
            self.fed = self.done
            drafts.clear()


class SpeculativeWorker(pipeline.PipelineWorker):
    CALLS = pipeline.PipelineWorker.CALLS + ("guesses",)

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        super().__init__(node, stages, plan)
        self.vocabulary = stages[0].inner
        self.stale = 0  # vectors of wrong guesses that are still on their way
        self.acceptance = _ONE * 3 // 4
        self.checked = self.right = self.drafted = 0
        path = path_of(plan["table"])
        self.entries = os.stat(path)[6] // 3
        self.table = []
        with open(path, "rb") as file:
            while piece := file.read(3 * _PIECE_ENTRIES):
                self.table.append(piece)
                node.pause()

    def generate(self, *settings: "Any") -> None:
        Drafted(self, *settings)

    def guesses(self) -> None:
        self.node.answer(self.node.caller, messages.REPLY, [self.checked, self.right, self.drafted])

    def guess(self, tokens: "list[int]") -> int:
        """The host's `speculative/drafters.py` describes the table. -1 if it has no entry."""
        place = check = found = 0
        for back in range(1, _HISTORY + 1):
            token = tokens[-back] + 1 if back <= len(tokens) else 0
            place = (place * 1021 + token) % 1048573
            check = (check * 251 + token) % 65521
            at = place % self.entries
            piece = self.table[at // _PIECE_ENTRIES]
            at = at % _PIECE_ENTRIES * 3
            if piece[at] == check & 255:
                found = piece[at + 1] | piece[at + 2] << 8 or found
        return found - 1 if found <= self.vocabulary else -1

    def work(self) -> bool:
        while self.stale and self.inbox and messages.word(self.inbox[0], messages.STAGE) >= self.tail:
            self.inbox.pop(0)
            self.stale -= 1
        return super().work()


Worker = SpeculativeWorker
