"""A classifier, which learns from a file of rows or from those that `learn` gave a deployed board."""

import numpy as np

from espflock.cluster.upload import key_of
from espflock.data.rows import Rows
from espflock.devices import speeds
from espflock.devices.firmware import tier_of
from espflock.devices.profiles import Profile
from espflock.models.adapter import Adapter
from espflock.models.classifier import costs
from espflock.models.classifier.quantised import IntegerRows, QuantisedClassifier
from espflock.models.classifier.reference import BATCH, Learner
from espflock.modes.federated.interface import ClientData, Masters, Score
from espflock.modes.federated.trainable import ROUND_BYTES, Loading, Trainable

# On 32 bits, where the learner is loaded already. 4,000 are for frames and calls to find room.
_DEPLOYED_ROUND_BYTES = 9700
_TEXT_CODE_BYTES = 3300  # of ROUND_BYTES, which a classifier does not need


class RowsModel(Trainable):
    """A `deployed` board has the model already."""

    unit = "rows"

    def __init__(self, model: QuantisedClassifier, start: Adapter, deployed: bool = False) -> None:
        super().__init__(model.source.name, start, BATCH)
        self._model, self._deployed = model, deployed
        self.labels = model.source.labels
        self._rows: dict[str, IntegerRows] = {}  # by key

    def share_of(self, rows: Rows) -> ClientData:
        encoded = self._model.encode(rows.values, rows.labels)
        file = encoded.blob()
        self._rows[key_of(file)] = encoded
        return ClientData(len(rows), len(rows), file, key_of(file))

    def trainee(self, masters: Masters, share: ClientData) -> "_Trainee":
        return _Trainee(
            self, Learner(self._model, self.adapter(masters), self._rows[share.key], stand_ins=True)
        )

    def unit_seconds(self, profile: Profile) -> float:
        work = costs.step_work(
            self._model.source.sizes, self._start.rank, profile.architecture, tier_of(profile)
        )
        return speeds.compute_seconds(work, profile) / BATCH

    def heap_bytes(self) -> int:
        masters = np.dtype(np.int16).itemsize * sum(self.parts)
        if self._deployed:  # the round's masters, their start, and room to set the owner's aside
            return 3 * masters + _DEPLOYED_ROUND_BYTES
        learner = costs.heap_bytes(self._model.source.sizes, self._start.rank)
        return learner + masters + ROUND_BYTES - _TEXT_CODE_BYTES

    def loading(self) -> Loading:
        if self._deployed:
            return Loading([], [], 1, ["rows", None])
        stand_ins = self._model.stand_ins_blob()
        files = self.stage_files() + ([stand_ins] if stand_ins else [])
        return Loading(files, self.held(), 1, ["rows", key_of(stand_ins) if stand_ins else None])


class _Trainee:
    def __init__(self, model: RowsModel, learner: Learner) -> None:
        self._model, self._learner = model, learner

    def step(self, seed: int, number: int, rate: int) -> tuple[int, int]:
        return self._learner.step(seed, number, rate), BATCH

    def score(self) -> Score:
        rows = self._learner.rows
        tops = self._learner.network.predict(rows.values)[0]
        by_class = (tops[tops == rows.labels], rows.labels, tops)
        counts = (np.bincount(each, minlength=len(rows.counts)).tolist() for each in by_class)
        return Score(*self._learner.score(), len(rows), *counts)

    def masters(self, is_whole_tuning: bool) -> Masters:
        if is_whole_tuning:
            self._learner.shrink()
        return self._model.masters(self._learner.adapter)
