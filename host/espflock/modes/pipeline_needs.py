"""How many boards of one kind a model takes, also where no cluster could run it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from espflock.cluster.links import Radio
from espflock.cluster.planner import Offer, Stages
from espflock.devices import speeds
from espflock.devices.profiles import MAX_BOARDS, Profile
from espflock.modes.interface import Job
from espflock.modes.pipeline_costs import PipelineCosts
from espflock.units import duration_text, size_text


@dataclass(frozen=True)
class Needs:
    profile: Profile
    boards: int  # counting a stage that is too large as if it could be divided
    file_bytes: int
    most_file_bytes: int  # on one board
    oversized: tuple[str, int] | None  # the largest stage that no such board holds, and its bytes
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
        return {
            "profile": self.profile.name,
            "boards": self.boards,
            "upload_bytes": self.file_bytes,
            "upload_s": self.most_file_bytes / speeds.CONSOLE_BYTES_PER_S,
            "upload_one_port_s": self.file_bytes / speeds.CONSOLE_BYTES_PER_S,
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
                f"{self.oversized[0]} needs {size_text(self.oversized[1])}, more than one {name} holds"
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

    def fits(stages: Stages) -> bool:
        return costs.seconds(offer, stages) < math.inf

    def filled(lead: Stages) -> list[Stages]:
        shards = [lead]
        for stage in sorted(set(range(last)) - set(lead)):
            if fits((*shards[-1], stage)):
                shards[-1] += (stage,)
            else:
                shards.append((stage,))
        return shards

    def boards_for(stages: Stages) -> int:
        if fits(stages):
            return 1
        heap = costs.heap_bytes(stages) / max(offer.room, 1)
        return math.ceil(max(heap, costs.file_bytes(stages) / offer.flash, 2))

    leads = [(last, 0), *filter(fits, [(last - 1, last, 0)])]
    shards = min(map(filled, leads), key=len)
    largest = max((stages for stages in shards if not fits(stages)), key=costs.heap_bytes, default=())
    oversized = None
    if largest:
        name = "the embedding with the head" if 0 in largest else f"each {names[largest[0]].split()[0]} stage"
        oversized = name, costs.heap_bytes(largest)
    return Needs(
        offer.profile,
        sum(map(boards_for, shards)),
        sum(map(costs.file_bytes, shards)),
        max(costs.file_bytes(stages) // boards_for(stages) for stages in shards),
        oversized,
        tuple(problems),
    )
