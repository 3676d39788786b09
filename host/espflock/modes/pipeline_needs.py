"""How many boards of one kind a model takes, also where no cluster could run it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from espflock.cluster.links import Radio
from espflock.cluster.planner import Offer, Stages
from espflock.cluster.upload_costs import upload_seconds
from espflock.devices.profiles import MAX_BOARDS, Profile
from espflock.modes import division
from espflock.modes.interface import Job
from espflock.modes.pipeline_costs import PipelineCosts
from espflock.units import duration_text, size_text


@dataclass(frozen=True)
class Needs:
    profile: Profile
    boards: int  # counting a stage that is too large as if it could be divided
    file_bytes: int
    most_file_bytes: int  # on one board
    oversized: (
        tuple[str, int, str] | None
    )  # the largest stage that no such board holds, its bytes, and of what
    problems: tuple[str, ...]  # with the model's shape, whatever the boards

    @property
    def possible(self) -> bool:
        return self.obstacle is None

    @property
    def obstacle(self) -> str | None:
        if self.problems:
            return "beyond 32-bit integers"
        if self.oversized:
            return f"{self.oversized[0]} is too large"
        return f"over {MAX_BOARDS} boards" if self.boards > MAX_BOARDS else None

    def summary(self) -> dict[str, Any]:
        others = max(self.boards - 1, 1)
        shares = [self.most_file_bytes] + [(self.file_bytes - self.most_file_bytes) // others] * others * (
            self.boards > 1
        )
        return {
            "profile": self.profile.name,
            "boards": self.boards,
            "upload_bytes": self.file_bytes,
            **upload_seconds([(size, self.profile) for size in shares]),
            "oversized": self.oversized and {"stage": self.oversized[0], "bytes": self.oversized[1]},
            "obstacle": self.obstacle,
            "source": "estimate",
        }

    def text(self) -> str:
        """Why it cannot run, and what it would take."""
        name, summary = self.profile.name, self.summary()
        causes = [f"it is beyond 32-bit integers, as {problem}" for problem in self.problems[:1]]
        if self.oversized:
            causes.append(
                f"{self.oversized[0]} needs {size_text(self.oversized[1])} of {self.oversized[2]}, "
                f"more than one {name} has"
            )
        if self.boards > MAX_BOARDS:
            causes.append(f"a cluster has at most {MAX_BOARDS} boards")
        divisible = bool(self.oversized) and not self.problems and self.boards <= MAX_BOARDS
        return (
            f"No {'pipeline' if divisible else 'cluster'} can run it: {'; '.join(causes)}.\n"
            f"It would take {'about ' * bool(self.oversized)}{self.boards:,} x {name}"
            f"{', if a stage could be divided' * bool(self.oversized)}. "
            f"Uploading its {size_text(self.file_bytes)} would take {duration_text(summary['upload_s'])} "
            f"with every board on USB, or {duration_text(summary['upload_one_port_s'])} through one port."
        )


def needs_of(job: Job, offer: Offer, problems: Sequence[str] = ()) -> Needs:
    """With one token in flight. Among equal boards, filling each in turn takes the fewest."""
    costs = PipelineCosts(job, Radio([offer.profile]))  # memory does not depend on the link
    names = job.model.stage_names
    last = len(names) - 1

    fits = functools.partial(costs.fits, offer)

    def filled(lead: Stages) -> list[Stages]:
        shards = [lead]
        for stage in sorted(set(range(last)) - set(lead)):
            if fits((*shards[-1], stage)):
                shards[-1] += (stage,)
            else:
                shards.append((stage,))
        return shards

    def group_fits(count: int) -> bool:
        return costs.fits(division.grouped(job.model, [offer] * count, range(count))[0], costs.ends)

    sizes = range(2, min(MAX_BOARDS, division.most_members(job.model)) + 1)
    group = 1 if fits(costs.ends) else next(filter(group_fits, sizes), 0)

    def boards_for(stages: Stages) -> int:
        if fits(stages) or (0 in stages and group):
            return max(group, 1) if 0 in stages else 1
        heap = costs.least_heap_bytes(stages) / max(offer.room, 1)
        return math.ceil(max(heap, costs.file_bytes(stages) / offer.flash, 2))

    leads = [(last, 0), *filter(fits, [(last - 1, last, 0)])]
    shards = min(map(filled, leads), key=len)
    unfit = (stages for stages in shards if not (fits(stages) or (0 in stages and group)))
    oversized = None
    if largest := max(unfit, key=costs.file_bytes, default=()):
        name = "the embedding with the head" if 0 in largest else f"each {names[largest[0]].split()[0]} stage"
        files = costs.file_bytes(largest)
        oversized = (
            (name, files, "flash")
            if files > offer.flash
            else (name, costs.least_heap_bytes(largest), "memory")
        )
    return Needs(
        offer.profile,
        sum(map(boards_for, shards)),
        sum(map(costs.file_bytes, shards)),
        max(costs.file_bytes(stages) // boards_for(stages) for stages in shards),
        oversized,
        tuple(problems),
    )
