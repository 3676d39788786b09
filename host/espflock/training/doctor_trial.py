"""A short training run in which every board computes a part, for `doctor --full`."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from espflock import defaults
from espflock.cluster import measurements
from espflock.cluster.board import Board
from espflock.cluster.cluster import Cluster
from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.cluster.where import Where
from espflock.data.corpus import Window
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.llama import Block, Floats, Llama, Shape, block_sizes
from espflock.models.model import Model, Source
from espflock.models.quantise import outline, quantise
from espflock.modes import pipeline
from espflock.modes.interface import Checkpoints, Job
from espflock.modes.pipeline_plan import Plan
from espflock.modes.recovering import Recovering
from espflock.modes.reference import OnThePC
from espflock.settings import Settings
from espflock.training.schedule import Course

_TOKENS = 256
_SIZES = (  # width, context, rank and targets. The last suits ESP32-C3s with their radios on.
    (48, 32, defaults.RANK, defaults.TARGETS),
    (32, 32, defaults.RANK, defaults.TARGETS),
    (16, 16, 1, ("q", "down")),
    (8, 4, 1, ("down",)),
)
_FOR_NEIGHBOURS = 1000  # bytes that every plan keeps, and a lone board has no use for
_SHARE = 0.8  # of a capacity, since a board keeps some for its neighbours
_LAYERS_IN_PSRAM = 3  # a board; fewer would stay in its cache, and the estimate takes them to be read
_MAX_LAYERS = 24  # more take long to plan
# No checkpoint on flash, where it would replace that of the owner's last run.
_NEVER = Checkpoints(lambda *_: None, _TOKENS, every_s=math.inf)


@dataclass(frozen=True)
class Outcome:
    adapter_sha256: str
    tokens_per_s: float
    estimated_tokens_per_s: float
    restarted: list[Board]


def plan_evenly(job: Job, offers: Sequence[Offer], link: Link, share: float = 1) -> Plan:
    """As if all were as small as the smallest. Otherwise a large board may leave it no stage that fits."""
    capacity = int(share * min(offer.capacity for offer in offers)) + _FOR_NEIGHBOURS * (len(offers) == 1)
    return pipeline.plan(job, [dataclasses.replace(offer, capacity=capacity) for offer in offers], link)


def job_for(offers: Sequence[Offer], link: Link) -> Job:
    """The largest that fits with room to spare, with so many layers that each board has a stage."""
    layers = max(len(offers) // 2, 1)
    if all(offer.profile.psram for offer in offers):
        layers = min(_LAYERS_IN_PSRAM * len(offers), _MAX_LAYERS)
    for dim, context, rank, targets in _SIZES:
        shape = Shape(dim, 2 * dim, layers, 2, 1, dim // 2, 2 * dim, context, tied=True)
        workload = Workload(context, context, streams=1, rank=rank, training=True, targets=targets)
        job = Job(outline("The test's model", shape), workload, every_board=True)
        with contextlib.suppress(UserError):
            plan_evenly(job, offers, link, _SHARE)
            return job
    # So small a board takes one stage of a block. With one too many, the first attention stage is left out.
    return dataclasses.replace(job, model=_shortened(job.model, max(len(offers), 2) + 1))


def _shortened(model: Model[Source], count: int) -> Model[Source]:
    """To so many stages: its first, and its last ones."""
    return dataclasses.replace(model, stages=model.stages[:1] + model.stages[1 - count :])


def _random_model(shape: Shape, random: np.random.Generator) -> Llama:
    def weights(*size: int) -> Floats:
        if len(size) == 1:
            return random.uniform(0.5, 1.5, size).astype(np.float32)
        return random.normal(0, size[1] ** -0.5, size).astype(np.float32)

    sizes = block_sizes(shape)
    blocks = tuple(
        Block(**{name: weights(*size) for name, size in sizes.items()}) for _ in range(shape.layers)
    )
    embedding = weights(shape.vocabulary, shape.dim)
    return Llama(shape, embedding, blocks, weights(shape.dim), embedding)


class Trial:
    """Of a model with random weights."""

    def __init__(self, cluster: Cluster, boards: list[Board], link: Link) -> None:
        self._cluster, self._boards, self._link = cluster, boards, link
        self._job = job_for(measurements.offers(boards, {}), link)
        random, workload, shape = np.random.default_rng(0), self._job.workload, self._job.model.source
        assert isinstance(shape, Shape)  # of an outline
        self._model = _shortened(quantise(_random_model(shape, random)), len(self._job.model.stages))
        self._fresh = Adapter.fresh(self._model, workload.rank, 0, workload.targets)
        size = (_TOKENS // workload.context, workload.context + 1)
        windows = [Window(row) for row in random.integers(shape.vocabulary, size=size).tolist()]
        self._steps = [each.step for each in Course(windows, _TOKENS, Settings()).ahead]

    def reference_sha256(self) -> str:
        reference = OnThePC(self._model, self._fresh)
        list(reference.train(self._steps, _NEVER))
        return reference.adapter().sha256

    def run(self, where: Where, reboot: bool = False) -> Outcome:
        """With `reboot`, the PC copies the adapter half-way, and the last board restarts one step later."""
        cluster, window = self._cluster, self._job.workload.context
        job, where = dataclasses.replace(self._job, model=self._model), dataclasses.replace(where, split=None)
        mode = Recovering(cluster, self._boards, self._link, where, job, self._plan)
        mode.start(self._fresh)
        boots = {board.mac: board.about["boots"] for board in self._boards}
        cluster.observer.phase("Training through a reboot" if reboot else "Training", _TOKENS)
        half = len(self._steps) // 2
        parts = (self._steps[:half], self._steps[half:]) if reboot else (self._steps,)
        times = []
        for _ in itertools.chain.from_iterable(mode.train(part, _NEVER) for part in parts):
            times.append(cluster.seconds())
            cluster.observer.advance(window)
            if reboot and len(times) == half + 1:
                cluster.restart(cluster.boards[-1])
        return Outcome(
            mode.adapter().sha256,
            (_TOKENS - window) / (times[-1] - times[0]),
            mode.plan.estimate.tokens_per_s,
            [board for board in cluster.boards if board.about["boots"] > boots[board.mac]],
        )

    def _plan(self, offers: Sequence[Offer], link: Link) -> Plan:
        if len(offers) != len(self._boards):
            raise UserError(f"The test began with {len(self._boards)} boards, and now has {len(offers)}.")
        return plan_evenly(self._job, offers, link)
