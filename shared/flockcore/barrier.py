"""A point that several boards must all reach."""

if False:
    from collections.abc import Iterable


class Barrier:
    """Holds one answer for each ticket. Unknown and repeated tickets change nothing."""

    def __init__(self, tickets: "Iterable[int]") -> None:
        self.tickets = list(tickets)
        self.missing = set(self.tickets)
        self._answers: dict[int, bytes] = {}

    def arrive(self, ticket: int, answer: bytes) -> None:
        if ticket in self.missing:
            self.missing.remove(ticket)
            self._answers[ticket] = answer

    def answers(self) -> "list[bytes]":
        """In the order of the tickets, once none is missing."""
        return [self._answers[ticket] for ticket in self.tickets]
