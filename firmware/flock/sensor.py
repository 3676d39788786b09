"""The classifier that `espflock deploy` left on this board, for the owner's own main.py.

    from flock.sensor import Model  # before Wi-Fi starts

    model = Model()  # after it
    label, confidence = model.predict(sample)
    model.learn(sample, "walking")
    model.poll()  # in the main loop; or `model.save()`, which waits
    model.undo()

The adapter is always made anew from one start and all the stored rows, so the order in which classes
arrive does not matter, and tuning that a power cut ended is simply done again.
See docs/guides/sensors.md.
"""

import math
import time
from array import array

from flock import borrow, densely, deployed  # noqa: F401  # the last brings the kernels
from flockcore import const

if False:
    from collections.abc import Iterator, Sequence
    from typing import Any

_LOAD = const("flock.deployed.load")
_REACH = const(0x40000)  # of a shifted value from its offset
_SLICE_MS = const(4)
# Each batch reads every class's file, and opening one takes as long as learning from 20 rows. So `save`
# keeps so many open, which take less heap than `_history` does.
_OPEN_FILES = const(10)
_BREAK_MS = const(10000)  # with no call of `learn`, which ends a lesson


def _history() -> "Any":
    return borrow("flock.deployed.history", False)  # a collection would cost more than the write


class _Learned:
    """A file for each class, which holds its latest `room` rows, the oldest first.

    `flock.deployed.history` changes the files.
    """

    shared: "Any" = None  # the only one, however many models are open

    def __init__(self, folder: str, classes: int, features: int, room: int, start: int) -> None:
        self.folder = folder
        self.start = start  # of the rows in a file
        self.size = 2 * features
        self.room = room
        self.open: dict[int, Any] = {}  # files, by class
        self.max = 1  # of those
        self.given = [0] * classes  # with those that were dropped
        self.counts = [0] * classes
        self.changes = 0  # of the files, that a model has to read again
        self.lesson = self.taught_at = 0  # the number of the change that further rows belong to
        self.kept: list[int] = []  # the classes whose files that change has copied

    def path(self, label: int) -> str:
        return self.folder + "/rows" + str(label)

    def close(self) -> None:
        while self.open:
            self.open.popitem()[1].close()
        self.open.clear()  # which frees its table

    def read(self, label: int, index: int, into: "Any") -> None:
        files = self.open
        if label not in files:
            if len(files) >= self.max:
                self.close()
            files[label] = open(self.path(label), "rb")  # noqa: SIM115
        files[label].seek(self.start + self.size * index)
        files[label].readinto(into)


class Model:
    """`labels` names the classes, and `sha256` is the hash of the base model."""

    def __init__(self) -> None:
        _history().finish()  # an update, which may change the model itself
        load = borrow(_LOAD)
        about, self._features, self._learner = densely(load.load, _Learned.shared, _Learned)
        self.labels: list[str] = about["labels"]
        self.sha256: str = about["sha256"]
        self._inputs, self._scaling, self._recipe = about["inputs"], about["scaling"], about["recipe"]
        self._learned = _Learned.shared = self._learner.rows
        self._single = array("f", (0,))
        self._blobs = [stage.blobs[0] for stage in self._learner.network.stages]
        self._spare = list(map(bytearray, self._blobs))  # the adapter that is being tuned
        # For one blob at a time. It is made now: later, a full heap has no long stretch.
        aside = memoryview(bytearray(max(map(len, self._blobs))))
        self._aside = [aside[: len(blob)] for blob in self._blobs]
        self._missed = [0, 0]  # for `predict` and for `learn`: the samples that only the other has had since
        self._tuning: Iterator[bool] | None = None
        self._tuned = self._tuning_for = 0  # rows given
        self._learning = self._seen = -1
        self._restore(load)

    def predict(self, sample: "Sequence[float]") -> "tuple[str | None, float]":
        """A label, and a confidence from 0 to 1. A raw sample that ends no window gives (None, 0.0)."""
        self._refresh()
        if not self._take(sample, 0):
            return None, 0.0
        network = self._learner.network
        network.score(0)
        return self.labels[network.top], min(network.probabilities[network.top] / 0x20000000, 1.0)

    def learn(self, sample: "Sequence[float]", label: "str | int") -> bool:
        """Stores a row, for `poll` or `save` to tune on. False for a raw sample that ends no window."""
        if str(label) not in self.labels:
            raise ValueError("no label %r; the model has %s" % (label, ", ".join(self.labels)))
        index = self.labels.index(str(label))
        if index != self._learning:
            self._learning, self._missed[1] = index, 2
        self._refresh()
        learned = self._learned
        if not 0 <= time.ticks_diff(time.ticks_ms(), learned.taught_at) < _BREAK_MS:
            learned.lesson = 0
        is_row = self._take(sample, 1)
        if is_row:
            _history().add(learned, index, self._learner.values)
        learned.taught_at = time.ticks_ms()
        return is_row

    def pause(self) -> None:
        """After a gap in the raw samples, so that no window spans it."""
        self._missed = [2, 2]

    def inputs(self) -> "list[str]":
        """The names of a sample's values, in their order."""
        return list(borrow(_LOAD).description()["inputs"])

    def rows(self) -> "dict[str, int]":
        """How many are stored, by label."""
        self._refresh()
        return dict(zip(self.labels, self._learned.counts))

    def poll(self) -> bool:
        """Tunes for a few milliseconds. True while there is more to do."""
        return self._tune(_SLICE_MS)

    def save(self) -> None:
        """Returns once `predict` and the flash have an adapter that is tuned on every row. Ends a lesson."""
        learned = self._learned
        learned.lesson = 0
        if self._tuning_for != sum(learned.given):
            self._tuning = None
        learned.max = _OPEN_FILES
        try:
            while self._tune(_SLICE_MS):
                pass
        finally:
            learned.max = 1

    def undo(self) -> bool:
        """Takes back the latest lesson, with its rows, or whatever else came last. False if nothing did."""
        self._refresh()
        return bool(_history().undo(self._learned))

    def reset(self) -> None:
        """Back to the base model: drops every row and the adapter."""
        self._refresh()
        self._tuning = None
        borrow(_LOAD).read_base(self._spare, self._learner.network)
        _history().reset(self._learned, self._spare)

    def _refresh(self) -> None:
        """Another model, or a step back, may have changed the files."""
        if self._seen != self._learned.changes:
            _history().finish()
            self._restore(borrow(_LOAD))

    def _restore(self, load: "Any") -> None:
        self._tuning = None
        tuned = load.restore(self._learned, self._blobs, self._aside)
        if tuned is None:
            if self._seen >= 0:  # a new model has that already, and spares the heap its description
                load.read_deployed(self._spare)
            self._write(0, None)
        else:
            self._tuned, self._seen = tuned, self._learned.changes

    def _take(self, sample: "Sequence[float]", use: int) -> bool:
        """Fills the network's row. Only a shift touches the float, so a chip agrees with the PC."""
        if len(sample) != self._inputs:
            borrow(_LOAD).refuse(None)
        if self._features:
            if self._missed[use] > 1:
                self._features[use].reset()
            self._missed[use] = 0
            self._missed[1 - use] = min(self._missed[1 - use] + 1, 2)
            sample = self._features[use].add(sample)
            if sample is None:
                return False
        row, single = self._learner.network.row, self._single
        shifts, offsets, factors = self._scaling
        for index, value in enumerate(sample):
            single[0] = value
            if not math.isfinite(single[0]):
                borrow(_LOAD).refuse(index)
            single[0] = max(-1e38, min(math.ldexp(single[0], shifts[index]), 1e38))
            centred = max(-_REACH, min(int(single[0]) - offsets[index], _REACH))
            row[index] = max(-32767, min(centred * factors[index] + 4096 >> 13, 32767))
        row[-1] = -8
        return True

    def _tune(self, slice_ms: int) -> bool:
        """With a negative slice, to the end of a batch."""
        learned = self._learned
        self._refresh()
        if not self._tuning:
            self._tuning_for = sum(learned.given)
            if self._tuning_for == self._tuned:
                return False
            list(_history().starts(learned, self._spare))
            self._tuning = self._batches()
        tuning, self._tuning = self._tuning, None  # after an error, it begins again
        started = time.ticks_ms()
        self._swap()
        try:
            for ends_batch in tuning:
                if ends_batch if slice_ms < 0 else time.ticks_diff(time.ticks_ms(), started) >= slice_ms:
                    self._tuning = tuning
                    return True
        finally:
            self._swap()
        self._write(self._tuning_for, self._learner)
        return self._tuned != sum(learned.given)

    def _batches(self) -> "Iterator[bool]":
        """After each row, yields whether that was the end of a batch."""
        network = self._learner.network
        seed, count, rate = self._recipe
        network.discard()
        for number in range(count):
            for label in self._learner.batch(seed, number):
                network.score(label)
                network.backward()
                yield False
            network.update(rate * (count - number) // count)
            yield True

    def _swap(self) -> None:
        for live, spare, aside in zip(self._blobs, self._spare, self._aside):
            aside[:] = live
            live[:] = spare
            spare[:] = aside

    def _write(self, tuned: int, learner: "Any") -> None:
        """The spare adapter goes to flash, and only then into use."""
        learned = self._learned
        learned.close()
        _history().save(learned, self._spare, self._aside, tuned, learner)
        self._swap()
        self._tuned, self._seen = tuned, learned.changes
