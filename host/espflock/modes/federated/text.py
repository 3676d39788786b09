"""A language model that one board holds whole, and the file of windows that it learns from."""

import itertools
import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from espflock.cluster.links import Radio
from espflock.cluster.upload import key_of
from espflock.data.corpus import Window
from espflock.devices import speeds
from espflock.devices.firmware import tier_of
from espflock.devices.profiles import Profile
from espflock.errors import UserError
from espflock.models import footprint
from espflock.models.adapter import Adapter
from espflock.models.quantise import QuantisedModel, stage_kinds
from espflock.models.reference import Reference
from espflock.models.reference.fixed import WEIGHT_ONE, Update, to_16_bits
from espflock.modes.federated.interface import ClientData, Masters, Score
from espflock.modes.federated.trainable import ROUND_BYTES, Loading, Trainable
from espflock.modes.pipeline_costs import PipelineCosts

_MAGIC = b"FLKW\x01"  # with the version
_HEADER = struct.Struct("<5sI")  # and the number of windows
_ENTRY = struct.Struct("<IHIHH")  # where a window's ids lie, their number and CRC-32, unscored, Q8 weight
_FULL_WINDOW = 64
_MAX_VOCABULARY = 1 << 16


def share_of(windows: Sequence[Window]) -> ClientData:
    entries, ids = [], []
    place = _HEADER.size + _ENTRY.size * len(windows)
    for window in windows:
        ids.append(np.array(window.tokens, "<u2").tobytes())
        weight = to_16_bits(window.weight, WEIGHT_ONE)
        entries.append(_ENTRY.pack(place, len(window.tokens), zlib.crc32(ids[-1]), window.unscored, weight))
        place += len(ids[-1])
    file = b"".join([_HEADER.pack(_MAGIC, len(windows)), *entries, *ids])
    return ClientData(len(windows), sum(window.targets for window in windows), file, key_of(file))


class TextModel(Trainable):
    unit = "tokens"

    def __init__(
        self,
        name: str,
        model: QuantisedModel,
        start: Adapter,
        context: int,
        batch: int,
        decay: float,
        clip: int,
    ) -> None:
        if model.shape.vocabulary > _MAX_VOCABULARY:
            raise UserError(f"{name} has too many tokens to fit one board. Use --mode pipeline.")
        super().__init__(name, start, batch)
        self._model, self._shape = model, model.shape
        self._decay, self._clip = to_16_bits(decay, 1 << 8), clip
        self._workload = footprint.Workload(context, 1, 1, start.rank, True, start.targets)

    def trainee(self, masters: Masters, share: ClientData) -> "_Trainee":
        return _Trainee(self, Reference(self._model, self.adapter(masters)), share)

    def update(self, rate: int) -> Update:
        return Update(rate, min(rate * self._decay >> 6, 65535), 0, self._clip)

    def unit_seconds(self, profile: Profile) -> float:
        setting = (self._workload, profile.architecture, tier_of(profile), profile.psram)
        works = (footprint.stage_work(self._shape, kind, *setting) for _, kind in stage_kinds(self._shape))
        return sum(speeds.compute_seconds(work, profile) for work in works)

    def heap_bytes(self) -> int:
        costs = PipelineCosts(self._shape, self._workload, Radio([]))
        return costs.heap_bytes(tuple(range(len(self._model.stages)))) + ROUND_BYTES

    def loading(self) -> Loading:
        settings = ["text", self.batch, self._decay, self._clip]
        return Loading(self.stage_files(), self.held(), self._workload.context, settings)


class _Trainee:
    def __init__(self, model: TextModel, reference: Reference, share: ClientData) -> None:
        assert share.file
        self._model, self._reference, self._file, self._count = model, reference, share.file, share.examples

    def _window(self, index: int) -> tuple[Window, int]:
        place, length, _, unscored, weight = _ENTRY.unpack_from(
            self._file, _HEADER.size + _ENTRY.size * index
        )
        return Window(np.frombuffer(self._file, "<u2", length, place).tolist(), unscored), weight

    def step(self, seed: int, number: int, rate: int) -> tuple[int, int]:
        places = range(number * self._model.batch, (number + 1) * self._model.batch)
        batch = [self._window(drawn(seed, place, self._count)) for place in places]
        targets = sum(window.targets for window, _ in batch)
        quality = sum(window.targets * weight for window, weight in batch) // targets
        heaviest = max(weight for _, weight in batch)
        loss = 0
        for window, weight in batch:
            share = max(weight * WEIGHT_ONE // heaviest, 1)
            loss += sum(self._reference.learn(window.tokens, window.unscored, share))
        size = math.isqrt(65536 * min(targets, _FULL_WINDOW) // _FULL_WINDOW)
        self._reference.update(self._model.update((rate * size >> 8) * quality >> 8))
        return loss, targets

    def score(self) -> Score:
        loss = right = count = 0
        for window, _ in map(self._window, range(self._count)):
            losses, tops = self._reference.score(window.tokens)
            loss += sum(losses[window.unscored :])
            right += int(np.equal(tops, window.tokens[1:])[window.unscored :].sum())
            count += window.targets
        return Score(loss, right, count)

    def masters(self, is_whole_tuning: bool) -> Masters:
        adapter = self._reference.adapter
        assert adapter
        return self._model.masters(adapter)


def drawn(seed: int, place: int, count: int) -> int:
    """The window at that place in a client's passes. Each pass has an offset and a stride of its own."""
    epoch, place = divmod(place, count)
    offset, least = divmod(zlib.crc32(struct.pack("<II", seed, epoch)), 65536)
    stride = next(stride for stride in itertools.count(least + 1) if math.gcd(stride, count) == 1)
    return (offset + place * stride) % count
