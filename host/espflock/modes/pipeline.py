"""The pipeline on boards. The host sends ids and gets ids and losses; vectors stay among the boards."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.upload import FLASH_BYTES_PER_MS, key_of, upload
from espflock.models.adapter import Adapter
from espflock.models.quantise import QuantisedModel
from espflock.modes.interface import Prompt, Sampling, Window
from espflock.modes.pipeline_costs import QUEUED_WINDOWS
from espflock.modes.pipeline_plan import Plan

_ADAPTER_PIECE = 800  # bytes read in one call


class Pipeline:
    """Uploads and loads the plan. `boards` are those that it was made for, in the same order."""

    def __init__(
        self,
        cluster: Cluster,
        boards: Sequence[Board],
        plan: Plan,
        model: QuantisedModel,
        adapter: Adapter | None,
        fast_radio: bool = True,
    ) -> None:
        self._cluster = cluster
        self._plan = plan
        self._adapter = adapter
        self._owners = {stage: boards[shard.board] for shard in plan.shards for stage in shard.stages}
        cluster.boards = [boards[shard.board] for shard in plan.shards]
        for board, shard in zip(cluster.boards, plan.shards, strict=True):
            board.stages = plan.describe(shard)
        cluster.next_plan()
        cluster.call_all("release")
        self._load(model, fast_radio)

    def _load(self, model: QuantisedModel, fast: bool) -> None:
        cluster, workload = self._cluster, self._plan.workload
        held: dict[Board, list[tuple[int, str, str | None]]] = {board: [] for board in cluster.boards}
        files: dict[Board, list[bytes]] = {board: [] for board in cluster.boards}
        for index, board in sorted(self._owners.items()):
            weights = model.stages[index].blob()
            adapter = self._adapter.blob(index) if self._adapter else None
            held[board].append((index, key_of(weights), key_of(adapter) if adapter else None))
            files[board] += [weights, adapter] if adapter else [weights]
        self._uploaded = upload(cluster, files)

        cluster.observer.phase("Loading shards")
        owners = [board.address for _, board in sorted(self._owners.items())]
        settings = (owners, workload.context, workload.in_flight, workload.streams, workload.training, fast)
        largest = max(sum(map(len, blobs)) for blobs in files.values())
        # Replies are the barrier: no vector moves before every board serves the plan.
        tickets = [cluster.ask(board, "load", stages, *settings) for board, stages in held.items()]
        cluster.replies(tickets, largest // FLASH_BYTES_PER_MS)

    def _run(self, calls: Iterable[tuple[object, ...]]) -> Iterator[Any]:
        """The next call is on its way while the boards work, so that they never wait for the console."""
        tickets: deque[int] = deque()
        for call in calls:
            tickets.append(self._cluster.ask(self._owners[0], *call))
            if len(tickets) == QUEUED_WINDOWS:
                yield from self._cluster.answers([tickets.popleft()])
        while tickets:
            yield from self._cluster.answers([tickets.popleft()])

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        return ((loss, tops) for loss, tops in self._run(("score", window) for window in windows))

    def train(self, steps: Iterable[tuple[Window, int]]) -> Iterator[int]:
        return self._run(("train", window, rate) for window, rate in steps)

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """As many at once as the plan has streams."""
        waiting = deque(prompts.items())
        free = deque(range(self._plan.workload.streams))
        running: dict[int, tuple[int, int]] = {}  # by ticket: the stream, and the prompt's number
        settings = (sampling.temperature, sampling.seed, list(sampling.end_tokens))
        while waiting or running:
            while waiting and free:
                stream, (number, prompt) = free.popleft(), waiting.popleft()
                call = ("generate", stream, number, prompt.tokens, prompt.count, *settings)
                running[self._cluster.ask(self._owners[0], *call)] = (stream, number)
            ticket, tokens, is_last = self._cluster.tokens(running)
            yield from ((running[ticket][1], token) for token in tokens)
            if is_last:
                free.append(running.pop(ticket)[0])

    def adapter(self) -> Adapter:
        assert self._adapter
        blobs = {}
        for index, board in self._owners.items():
            if first := self._adapter.blob(index):
                blobs[index] = b"".join(
                    self._cluster.replies([self._cluster.ask(board, "adapter", index, at, _ADAPTER_PIECE)])[0]
                    for at in range(0, len(first), _ADAPTER_PIECE)
                )
        return self._adapter.with_blobs(blobs)

    def report(self) -> dict[str, Any]:
        boards = self._cluster.boards
        rows = []
        for board, statistics in zip(boards, self._cluster.call_all("statistics"), strict=True):
            console = board.gateway.console
            traffic = {"to_board": console.bytes_sent, "to_host": console.bytes_received}
            extra = {"uploaded": self._uploaded[board], "console_bytes": traffic if board.on_usb else None}
            rows.append(board.summary() | statistics | extra)
        plan = self._plan.summary()
        for shard, board in zip(plan["shards"], boards, strict=True):
            shard["mac"] = board.name
        return {"plan": plan, "boards": rows}
