"""The texts that boards are writing for the host, and what their keys and values hold afterwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.modes.interface import Prompt, Sampling


@dataclass
class _Text:
    board: Board
    stream: int
    number: int
    prompt: Prompt
    kept: int
    others: list[int]  # the tickets of its followers' calls, or else of the one that stops it
    written: list[int] = field(default_factory=list)

    @property
    def fed(self) -> Sequence[int]:
        """Once it has ended. A token is surely fed only if another was drawn after it."""
        known = [*self.prompt.tokens, *self.written]
        if len(self.written) < self.prompt.count and self.prompt.wanted():
            return known  # and the other was an end token
        return known[: len(known) - 1 if self.written else self.kept]


class Texts:
    """Each has a stream of a board to itself. It lasts as long as a plan stays loaded."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._running: dict[int, _Text] = {}  # by ticket
        self._cached: dict[tuple[Board, int], Sequence[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._running)

    def is_free(self, board: Board, stream: int) -> bool:
        return all((text.board, text.stream) != (board, stream) for text in self._running.values())

    def begin(
        self,
        board: Board,
        stream: int,
        number: int,
        prompt: Prompt,
        sampling: Sampling,
        followers: Sequence[Board] = (),
    ) -> None:
        """The `followers` write it too, in step. Such a text runs to its end even if it is not wanted."""
        kept = prompt.reusable(self._cached.pop((board, stream), ()))
        settings = (sampling.temperature, sampling.seed, *sampling.limits, list(sampling.end_tokens), kept)
        call = ("generate", stream, number, prompt.tokens, prompt.count, *settings)
        ticket, *others = (self._cluster.ask(each, *call) for each in (board, *followers))
        self._running[ticket] = _Text(board, stream, number, prompt, kept, others)

    def news(self) -> Iterator[tuple[int, int]]:
        """Waits for the next ids of any text, and yields each after its prompt's number."""
        cluster, watcher = self._cluster, self._cluster.watcher

        def watch() -> None:
            watcher()
            self._stop_unwanted()

        self._stop_unwanted()
        cluster.watcher = watch
        try:
            ticket, tokens, is_last = cluster.tokens(self._running)
        finally:
            cluster.watcher = watcher
        text = self._running[ticket]
        for token in tokens:
            if text.prompt.wanted():
                text.written.append(token)
                yield text.number, token
        if is_last:
            del self._running[ticket]
            self._cached[text.board, text.stream] = text.fed
            cluster.replies(text.others)

    def abandon(self) -> None:
        """Ends any text whose reader went away, as after an exception."""
        for text in self._running.values():
            text.prompt = Prompt(text.prompt.tokens, text.prompt.count, is_wanted=bool)
        while self._running:
            list(self.news())

    def _stop_unwanted(self) -> None:
        for text in self._running.values():
            if not (text.others or text.prompt.wanted()):
                text.others.append(self._cluster.ask(text.board, "stop", text.stream))
