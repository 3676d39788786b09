"""A classifier as `flock.sensor` finds it on a board, and the adapter and the rows that it keeps there."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, Self

from espflock.models.adapter import Adapter
from espflock.models.classifier.model import ClassifierModel
from espflock.models.classifier.reference import BATCHES, RANK, RATE, row_workload
from espflock.models.classifier.windowing import STATISTICS
from espflock.models.model import adapter_of, stages_of
from espflock.models.reference.fixed import rate_to_fixed
from flockcore import formats
from flockcore.adapters import ADAPTER_START
from flockcore.learned import ADAPTER_LAYOUT, ADAPTER_MAGIC

SEED = 0
UNTUNED = -1  # in place of the rows given, so that the board tunes again

_STATE = struct.Struct(ADAPTER_LAYOUT)
_BLOCK = 4088  # bytes of rows that one block of flash holds, beside their header
_ROOM = (32, 128)  # the least and the most rows that a class keeps
_API_BYTES = 5400  # of 32-bit heap, for the modules that `cost` leaves out
# The loader's code is in the heap with the whole model, and the holes that it leaves suit only short objects.
LOADING_BYTES = 6500
_WINDOWING_BYTES = 2400  # the module `flock.features`
_FEATURE_BYTES = 64  # its scaling and its name, and its value in the owner's sample
_CLASS_BYTES = 96  # its label, and its counts of rows
_FACTOR_ONE = 1 << 13
_TWO = Fraction(2)

About = Mapping[str, Any]  # a model as its board describes it


def contents(model: ClassifierModel, adapter: Adapter | None) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the board is told, and the files that this names. Tuning starts from the `adapter`."""
    files: dict[str, bytes] = {}

    def named(data: bytes | None) -> str | None:
        if data is None:
            return None
        files[name := hashlib.sha256(data).hexdigest()[:16]] = data
        return name

    source, start = model.source, adapter or bare(model)
    about = {
        "name": source.name,
        "sha256": model.sha256,
        "sizes": source.sizes,
        "labels": source.labels,
        "inputs": source.window.channels if source.window else source.features,
        "window": source.window and source.window.spec,
        "scaling": astuple(source.scaling),
        "stages": [[named(stage.blob()), named(start.blob(i))] for i, stage in enumerate(model.stages)],
        "stand_ins": named(source.stand_ins_blob()),
        "room": rows_a_class(len(source.features)),
        "recipe": [SEED, BATCHES, rate_to_fixed(RATE)],
    }
    return about, files


def rows_a_class(features: int) -> int:
    return min(max(_BLOCK // (2 * features), _ROOM[0]), _ROOM[1])


def heap_bytes(model: ClassifierModel, adapter: Adapter | None) -> int:
    """The heap in which `flock.sensor.Model` loads, learns and saves, and never makes it grow."""
    source, window, rank = model.source, model.source.window, adapter.rank if adapter else RANK
    adapters = 3 * sum(stage.adapter_bytes(rank) for stage in model.stages)  # with the gaps that they leave
    # A ring a channel for `predict` and for `learn`, and two more since short stretches hold none.
    windows = _WINDOWING_BYTES + 4 * window.length * (len(window.channels) + 1) if window else 0
    names = sum(len(name.encode()) for name in (*source.features, *source.labels))
    description = _FEATURE_BYTES * len(source.features) + _CLASS_BYTES * len(source.labels) + 2 * names
    stages = model.cost(row_workload(rank)).heap_bytes
    return _API_BYTES + LOADING_BYTES + stages + adapters + windows + description


@dataclass(frozen=True)
class State:
    """A board's adapter file."""

    live: Adapter  # which it predicts with
    start: Adapter  # of each tuning
    tuned: int  # the rows that it had been given by then

    @classmethod
    def read(cls, about: About, file: bytes) -> Self:
        """Raises ValueError if it is damaged."""
        rest = file[_STATE.size :]
        if not file.startswith(ADAPTER_MAGIC) or len(rest) < ADAPTER_START:
            raise ValueError("not a board's adapter")
        rank, adapters = formats.rank_and_omitted(rest)[0], []
        stages = stages_of(formats.Header("dense", False, *sizes) for sizes in pairwise(about["sizes"]))
        for _ in range(2):
            parts = {}
            for index, stage in enumerate(stages):
                size = stage.adapter_bytes(rank)
                parts[index], rest = (stage.header, rest[:size]), rest[size:]
            adapters.append(adapter_of(about["sha256"], parts))
        return cls(adapters[0], adapters[1], _STATE.unpack_from(file)[2])

    @property
    def changes_the_model(self) -> bool:
        return any(each.any() for name, each in self.live.masters.items() if name.endswith("B"))

    def file(self) -> bytes:
        stages = range(len(self.live.model.stages))
        blobs = [adapter.blob(index) or b"" for adapter in (self.live, self.start) for index in stages]
        return b"".join([_STATE.pack(ADAPTER_MAGIC, 0, self.tuned), *blobs])


def bare(model: ClassifierModel) -> Adapter:
    return Adapter.fresh(model, RANK, SEED)


def is_same_task(old: About, new: About) -> bool:
    """The same inputs and windows, and the same labels, or the labels of one and some more."""
    if set(old.get("inputs", ())) != set(new["inputs"]):
        return False
    fewer, more = sorted((set(old["labels"]), set(new["labels"])), key=len)
    return _window_length(old) == _window_length(new) and fewer <= more


def conversion(old: About, new: About, bits: int) -> list[tuple[int, int, int]] | None:
    """Of stored rows. For each new value: the old one's place, and a gain and a bias in Q`bits`."""
    if not is_same_task(old, new):
        return None
    before, after = _scales(old), _scales(new)
    found = []
    for feature, (step, zero) in after.items():
        old_step, old_zero = before[feature]
        gain, bias = old_step / step, (old_zero - zero) / step + Fraction(1, 2)
        found.append((list(before).index(feature), round(gain * 2**bits), round(bias * 2**bits)))
    return found


def _window_length(about: About) -> int | None:
    return int(about["window"][0]) if about["window"] else None


def _scales(about: About) -> dict[tuple[str, str], tuple[Fraction, Fraction]]:
    """By input and statistic: what one step of a stored value is in the input's unit, and what zero is."""
    inputs, window = about["inputs"], about["window"]
    features = [(name, statistic) for statistic in (STATISTICS if window else [""]) for name in inputs]
    scales = {}
    for at, (feature, shift, offset, factor) in enumerate(zip(features, *about["scaling"], strict=True)):
        step, zero = Fraction(_FACTOR_ONE, factor) / _TWO**shift, offset / _TWO**shift
        if window:
            count, centre = _TWO ** -window[2][at % len(inputs)], window[3][at % len(inputs)]
            step, zero = step * count, (zero + centre * (feature[1] != "std")) * count
        scales[feature] = step, zero
    return scales
