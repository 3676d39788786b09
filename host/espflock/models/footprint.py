# TRANSITION
from typing import Any

from espflock.models.cost import Work as Work
from espflock.models.cost import Workload as Workload
from espflock.models.quantise import outline


def stage_work(shape: Any, kind: str, workload: Workload, architecture: str, tier: str, psram: bool) -> Work:
    stage = next(stage for stage in outline("", shape).stages if stage.kind == kind)
    return stage.cost(workload).work(architecture, tier, psram)
