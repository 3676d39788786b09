"""The lead of a speculative pipeline. It feeds guessed tokens behind the known ones, in the same chunks.

Nothing undoes a wrong guess in the stages: its keys and values lie beyond the position that attention reads
up to, until the right token's take their place.
"""

from flock.jobs import Text
from flock.modes import pipeline
from flock.stages import path_of
from flockcore import const, messages

if False:
    from typing import Any

    from flock.node import Node

_HISTORY = const(6)
_RECALL = const(64)
_COPY_CONFIDENCE = const(3)  # for each token that matches
_LONGEST_MATCH = const(4)
_PIECE_BYTES = const(2048)
_ONE = const(4096)  # a share


def guess(table: "list[bytes]", tokens: "list[int]") -> int:
    """The next token, above 4 bits of confidence. The host's `speculative/table.py` describes the table."""
    entries = ((len(table) - 1) * _PIECE_BYTES + len(table[-1])) >> 2
    last = len(tokens) - 1
    place = check = found = 0
    for back in range(_HISTORY):
        token = tokens[last - back] + 1 if back <= last else 0
        place = (place * 1021 + token) % 1048573
        check = (check * 251 + token) % 65521
        at = place % entries << 2
        piece = table[at // _PIECE_BYTES]
        at %= _PIECE_BYTES
        word = piece[at + 2] | piece[at + 3] << 8
        if word and word >> 4 == check & 4095:
            found = (piece[at] | piece[at + 1] << 8) << 4 | word & 15
    longest = copied = 0
    at = tokens.index(tokens[last], max(last + 1 - _RECALL, 0))
    while at < last:
        length = 1
        while length < _LONGEST_MATCH and length <= at and tokens[at - length] == tokens[last - length]:
            length += 1
        if length >= longest:
            longest, copied = length, tokens[at + 1]
        at = tokens.index(tokens[last], at + 1)
    sure = _COPY_CONFIDENCE * longest
    if copied == found >> 4:
        return found + ((16 - (found & 15)) * sure >> 4)
    return copied << 4 | sure if sure > found & 15 else found


class Drafted(Text):
    def __init__(self, *settings: "Any") -> None:
        super().__init__(*settings)
        self.drafts: list[int] = []  # guesses at what follows `tokens`, of which the last may not be fed
        self.flying = 0  # chunks

    def feed(self) -> None:
        """Only when nothing waits here, since a chunk that has come back may prove a guess wrong."""
        lead, tokens, drafts = self.worker, self.tokens, self.drafts
        is_full = self.flying and (self.flying + lead.stale) * lead.length >= lead.in_flight
        if lead.inbox or lead.kind or is_full or not self.ready():
            return
        known, end, chance = len(tokens), min(self.fed + lead.length, self.length - 1), _ONE
        while len(tokens) < end:  # for a moment, the guesses count as tokens
            at = len(tokens) - known
            if at == len(drafts):
                drafts.append(guess(lead.table, tokens))
            chance = chance * lead.trust * (drafts[at] & 15) >> 16
            if chance < lead.least or drafts[at] >> 4 >= lead.vocabulary:
                break
            tokens.append(drafts[at] >> 4)
        end = min(end, len(tokens))
        if self.fed < end:
            self.post(messages.ACTIVATION, 0, self.fed, self.body(self.fed, end - self.fed))
            lead.drafted += max(end - max(self.fed, known), 0)
            self.fed = end
            self.flying += 1
        while len(tokens) > known:
            tokens.pop()

    def at_head(self) -> None:
        lead, tokens, drafts = self.worker, self.tokens, self.drafts
        self.flying -= 1
        for at in range(len(tokens) - 1 - lead.position, lead.count):
            known = len(tokens)
            self.write(lead.tokens[at])
            if not drafts:
                return
            draft = drafts.pop(0)
            right = len(tokens) > known and tokens[known] == draft >> 4
            lead.checked += 1
            lead.right += right
            lead.trust = min(lead.trust + (_ONE * right - (lead.trust * (draft & 15) >> 4) >> 5), _ONE)
            if not right:
                lead.stale += self.flying
                self.fed, self.flying = known, 0
                drafts.clear()
                return


class SpeculativeWorker(pipeline.PipelineWorker):
    CALLS = pipeline.PipelineWorker.CALLS + ("guesses",)

    def __init__(self, node: "Node", stages: "dict[int, Any]", plan: "dict[str, Any]") -> None:
        super().__init__(node, stages, plan)
        self.vocabulary: int = plan["vocabulary"]
        self.stale = 0  # chunks behind a wrong guess that are still on their way
        self.least: int = plan["least"]  # the chance that a guess and all before it are right, to feed it
        self.trust: int = plan["trust"]  # the share of the guesses' confidence that has lately come true
        self.checked = self.right = self.drafted = 0
        self.table = []
        with open(path_of(plan["table"]), "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                self.table.append(piece)
                node.pause()

    def generate(self, *settings: "Any") -> None:
        Drafted(self, *settings)

    def guesses(self) -> None:
        self.node.answer(self.node.caller, messages.REPLY, [self.checked, self.right, self.drafted])

    def work(self) -> bool:
        inbox = self.inbox
        while self.stale and inbox and inbox[0][0] == messages.ACTIVATION:
            if messages.word(inbox[0], messages.STAGE) < self.tail:
                break
            inbox.pop(0)
            self.stale -= 1
        return super().work()


Worker = SpeculativeWorker
