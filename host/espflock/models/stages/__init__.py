"""One module for each of `formats.KINDS`, with that kind's file, its reference and its cost."""

import importlib

from espflock.models.stages.spec import StageSpec


def spec_class(kind: str) -> type[StageSpec]:
    spec: type[StageSpec] = importlib.import_module(f"{__name__}.{kind}").Spec
    return spec
