"""The ids of a text, for the head's repetition penalty. Only a text that has one imports this."""

from array import array

import uctypes

if False:
    from typing import Any


class History:
    def __init__(self, length: int) -> None:
        # By position. An id that came before is -1 here, since it is penalised only once.
        self.ids = array("i", range(length))

    def note(self, tokens: "list[int]", first: int, count: int) -> None:
        """Takes in so many of the text's tokens, from that position on."""
        for at in range(first, first + count):
            self.ids[at] = tokens[at] if tokens.index(tokens[at]) == at else -1

    def lend(self, head: "Any") -> None:
        """Makes these the head's `history`. After the set-up, an object can only take another's place."""
        sequencer = head.sequencer
        if head.history is None:
            raise ValueError("this plan has no penalty")
        index = -sequencer.words[head.at + (sequencer.names["history"] >> 2 & 255)]
        sequencer.objects[index], sequencer.addresses[index] = self.ids, uctypes.addressof(self.ids)
