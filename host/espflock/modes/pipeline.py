"""The pipeline on boards. The host sends ids and gets ids and losses; vectors stay among the boards."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.loading import Loading, key_of, load_plan, upload
from espflock.data.corpus import Window
from espflock.devices.stored import Remade
from espflock.models.adapter import Adapter
from espflock.models.model import Model
from espflock.modes import division
from espflock.modes.adapter_copy import IMPORTANCE, MASTERS, AdapterCopy, Checkpointing
from espflock.modes.exchanges import star
from espflock.modes.interface import READ_AHEAD, Checkpoints, Learned, Prompt, Sampling, Step
from espflock.modes.pipeline_costs import queued_windows
from espflock.modes.pipeline_plan import Plan
from espflock.modes.pipeline_plan import plan as plan
from espflock.modes.texts import Texts

_LONG_KERNEL = 4  # chunks at the estimated rate, for which a board may be silent
_LONGEST_SILENCE_MS = 4000  # since heartbeats go on between the pieces of a large matrix


def loading_of(
    model: Model, adapter: Adapter | None, stages: Iterable[int], owners: list[int], rows: range | None = None
) -> Loading:
    """With `rows`, the embedding and the head have only those."""
    loading = Loading([], [], owners)
    divided = division.ends_of(model, rows, with_weights=True) if rows else {}
    for index in sorted(stages):
        weights = Remade(divided.get(index, model.stages[index]).blob)
        tuned = adapter.board_file(index) if adapter else None
        loading.held.append((index, key_of(weights), key_of(tuned) if tuned else None))
        loading.files += [weights, tuned] if tuned else [weights]
        loading.adapter_sizes += [len(tuned)] if tuned else []
    return loading


def loadings_of(
    plan: Plan, model: Model, adapter: Adapter | None, addresses: Sequence[int], lead_mode: str = "pipeline"
) -> list[Loading]:
    """For each of the plan's shards, whose boards have those addresses."""
    placed = list(zip(plan.shards, addresses, strict=True))
    by_stage = {stage: address for shard, address in reversed(placed) for stage in shard.stages}
    owners, group = [*map(by_stage.__getitem__, model.indices)], [at for shard, at in placed if shard.rows]
    loadings = []
    for place, shard in enumerate(plan.shards):
        loadings.append(loading := loading_of(model, adapter, shard.stages, owners, shard.rows))
        loading.mode = "training" if plan.workload.training else "pipeline" if place else lead_mode
        loading.settings = shard.stored.settings | ({"keeps": True} if shard.keeps else {})
        if shard.rows:
            own = {"place": place, "steps": star(len(group))[place], "first_token": shard.rows.start}
            loading.settings = {**loading.settings, "group": group, "leading": loading.mode, **own}
            loading.mode = "tensor_vocabulary"
    return loadings


class Pipeline:
    """Uploads and loads the plan. `boards` are those that it was made for, in the same order."""

    lead_mode = "pipeline"

    def __init__(
        self,
        cluster: Cluster,
        boards: Sequence[Board],
        plan: Plan,
        model: Model,
        adapter: Adapter | None,
        fast_radio: bool = True,
    ) -> None:
        self._cluster = cluster
        self._plan = plan
        self._adapter = adapter
        self._texts = Texts(cluster)
        self._owners = {stage: boards[shard.board] for shard in plan.shards[::-1] for stage in shard.stages}
        cluster.boards = [boards[shard.board] for shard in plan.shards]
        for board, shard in zip(cluster.boards, plan.shards, strict=True):
            board.stages = plan.describe(shard)
        cluster.next_plan()
        cluster.grace_ms = min(
            int(1000 * _LONG_KERNEL * plan.workload.chunk / plan.rate), _LONGEST_SILENCE_MS
        )
        cluster.call_all("release")
        self._load(model, fast_radio)

    def _loadings(self, model: Model) -> list[Loading]:
        """For each of the plan's boards. A mode that builds on this one adds its own."""
        addresses = [board.address for board in self._cluster.boards]
        return loadings_of(self._plan, model, self._adapter, addresses, self.lead_mode)

    def _load(self, model: Model, fast: bool) -> None:
        cluster, workload = self._cluster, self._plan.workload
        loadings = dict(zip(cluster.boards, self._loadings(model), strict=True))
        checkpoints = {board: each.adapter_sizes * workload.training for board, each in loadings.items()}
        files = {board: each.files for board, each in loadings.items()}
        self._uploaded = upload(cluster, files, checkpoints)

        cluster.observer.phase("Loading shards")
        load_plan(cluster, loadings, workload, fast)

    def _run(
        self,
        calls: Iterable[tuple[object, ...]],
        beside: Callable[[], object],
        is_ahead: Callable[[], bool] = bool,
    ) -> Iterator[Any]:
        """The next calls are on their way while the boards work, so that they never wait for the console."""
        cluster = self._cluster
        tickets: deque[int] = deque()

        def answered() -> bool:
            beside()
            return cluster.is_answered(tickets[0])

        def answer() -> Any:
            cluster.wait(answered)
            return json.loads(cluster.take(tickets.popleft()))

        for call in calls:
            tickets.append(cluster.ask(self._owners[0], *call))
            while len(tickets) == queued_windows(self._plan.workload) or is_ahead():
                yield answer()
        while tickets:
            yield answer()

    def score(self, windows: Iterable[Window]) -> Iterator[tuple[int, list[int]]]:
        answers = self._run(
            (("score", window.tokens, window.unscored) for window in windows), beside=lambda: None
        )
        return ((loss, tops) for loss, tops in answers)

    def _learn(
        self, steps: Iterable[Step], saves: Callable[[int], int], beside: Callable[[], object]
    ) -> Iterator[Learned]:
        """`saves` tells from a step's number whether it is to end in a checkpoint."""
        updating: deque[bool] = deque()

        def calls() -> Iterator[tuple[object, ...]]:
            for number, step in enumerate(steps, 1):
                for place, (window, weight) in enumerate(zip(step.windows, step.weights, strict=True), 1):
                    updating.append(place == len(step.windows))
                    ending = ([*map(int, step.update)], saves(number)) if updating[-1] else ()
                    yield ("train", window.tokens, window.unscored, weight, *ending)

        summed = 0
        for loss, squares in self._run(calls(), beside, lambda: sum(updating) == READ_AHEAD):
            summed += loss
            if updating.popleft():
                yield Learned(summed, tuple(squares))
                summed = 0

    def train(self, steps: Iterable[Step], checkpoints: Checkpoints) -> Iterator[Learned]:
        assert self._adapter
        copier = Checkpointing(self._cluster, self._owners, self._adapter, checkpoints)
        for number, learned in enumerate(self._learn(steps, copier.wanted, copier.advance), 1):
            yield learned
            copier.finished(number)

    def consolidate(self, steps: Sequence[Step]) -> Adapter:
        assert self._adapter and self._adapter.prior
        prior = self._adapter.prior
        for _ in self._learn(steps, saves=lambda _: 0, beside=lambda: None):
            pass
        self._adapter = self._adapter.with_prior(prior.adapter, self._copy(prior.importance, IMPORTANCE))
        return self._adapter

    def generate(self, prompts: Mapping[int, Prompt], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """As many at once as the plan has streams."""
        texts, lead, waiting = self._texts, self._owners[0], deque(prompts.items())
        texts.abandon()
        while waiting or texts:
            for stream in range(self._plan.workload.streams):
                if waiting and texts.is_free(lead, stream):
                    texts.begin(lead, stream, *waiting.popleft(), sampling)
            yield from texts.news()

    def adapter(self) -> Adapter:
        assert self._adapter
        return self._copy(self._adapter, MASTERS)

    def _copy(self, like: Adapter, source: int) -> Adapter:
        copy = AdapterCopy(self._cluster, self._owners, like, source)
        self._cluster.wait(copy.advance)
        return copy.adapter()

    def report(self) -> dict[str, Any]:
        rows = []
        for board, statistics in self._cluster.call_all("statistics").items():
            console = board.gateway.console
            traffic = {"to_board": console.bytes_sent, "to_host": console.bytes_received}
            extra = {"uploaded": self._uploaded[board], "console_bytes": traffic if board.on_usb else None}
            rows.append(board.summary() | statistics | extra)
        return {"boards": rows}


load = Pipeline
