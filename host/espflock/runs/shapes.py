"""What the JSON in a run's folder must look like. Anything else is damage. Further keys are let through."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

_Score = (
    tuple[int, int, int]
    | tuple[int, int, int, list[int], list[int], list[int]]
    | tuple[int, int, int, list[int], list[int], list[int], int]
)


class Step(TypedDict):
    step: int
    epoch: int
    ends_epoch: bool
    tokens: int
    loss: float
    smoothed_loss: float
    best_loss: float
    rate: float
    gradient_norm: float


class Round(TypedDict):
    round: int
    seconds: float
    batches: dict[str, int]
    loss: float
    tokens: int
    rate: float
    anchor: int
    drift: float
    sync_share: float
    batch_ms: dict[str, float]
    late: list[str]
    held_out_loss: float | None


class Tuned(TypedDict):
    """A client that has finished tuning alone."""

    board: str
    before: _Score
    after: _Score
    last: _Score
    kept: bool
    share_kept: float
    harmed_classes: list[str]
    batches: int
    loss: int
    units: int
    seconds: float
    adapter_sha256: str


class _Validation(TypedDict):
    step: int
    epoch: int
    tokens: int
    loss: float
    exact_match: typing.NotRequired[float]
    questions: typing.NotRequired[int]
    wrong: typing.NotRequired[list[int]]


class _ValidationInRounds(_Validation):
    accuracy: float | None
    scores: dict[str, _Score]


class Progress(TypedDict, total=False):
    """The keys of `run.json` that a resume goes on from."""

    status: typing.Required[str]
    validations: list[_Validation]
    recoveries: int
    resumed: list[dict[str, Any]]


class ProgressInRounds(TypedDict, total=False):
    validations: list[_ValidationInRounds]
    tuned: dict[str, Any]
    verdicts: dict[str, tuple[str, _Score, _Score, str]]


_hints = functools.cache(typing.get_type_hints)


def conforms(value: object, shape: Any) -> bool:
    """Whether parsed JSON has that type. Of a dataclass, a field may be missing if it has a default."""
    origin, inner = typing.get_origin(shape), typing.get_args(shape)
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, each) for each in inner)
    if origin is tuple and ... not in inner:
        return isinstance(value, list) and len(value) == len(inner) and all(map(conforms, value, inner))
    if origin in (list, tuple, Sequence):
        return isinstance(value, list) and all(conforms(each, inner[0]) for each in value)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(conforms(each, inner[1]) for each in value.values())
    if typing.is_typeddict(shape) or dataclasses.is_dataclass(shape):
        return isinstance(value, dict) and not misfits(value, shape)
    if shape is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return shape is Any or isinstance(value, shape)


def misfits(fields: Mapping[str, object], shape: Any) -> list[str]:
    """The keys that are missing, or hold the wrong type."""
    if typing.is_typeddict(shape):
        needed = shape.__required_keys__
    else:
        needed = {each.name for each in dataclasses.fields(shape) if each.default is dataclasses.MISSING}
    return [
        key
        for key, kind in _hints(shape).items()
        if not (conforms(fields[key], kind) if key in fields else key not in needed)
    ]
