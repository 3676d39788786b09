"""A classifier, and the rows of a table or of recordings that it learns from."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from espflock import defaults
from espflock.cluster.loading import Loading, key_of
from espflock.cluster.where import Where
from espflock.data.rows import Rows
from espflock.data.sheet import MissingColumnError
from espflock.data.shuffling import shuffled
from espflock.data.tables import read_samples, rows_of
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed, fidelity
from espflock.models.classifier.model import Classifier, ClassifierModel, quantise_classifier
from espflock.models.classifier.reference import BATCH, Learner, row_workload
from espflock.modes.deployed import classifier as on_boards
from espflock.modes.federated.boards import persist
from espflock.modes.federated.interface import ClientData, Division, Masters, Outcome, Score, Turn
from espflock.progress import Observer
from espflock.settings import Settings, flag
from espflock.tasks.task import ALL, MOST_CLIENTS, Dataset, Deploy, Task, size_of

SATURATED = "Values far outside the model's range are cut off at its edge, as on a board"

_ONLY_FOR_TEXT = (
    "prompt_column",
    "answer_column",
    "tokenizer",
    "context",
    "preset",
    "targets",
    "batch",
    "weight_decay",
    "clip",
    "ewc",
)
_ROUND_BYTES = 3850  # of heap: the modules for rounds, and the pieces of an average
_PIECE_BYTES = 128 * 1024  # of rows on a board's flash at once, to be scored
_SLIGHT_LOSS = 0.1  # of a class's held-out rows
_HEAVY_LOSS = 1 / 3  # of those that it had right


def rows_for(
    classifier: Classifier, path: FilePath, group: str | None = None, observer: Observer | None = None
) -> Rows:
    """The rows of a table or of recordings. Without `group`, they are all of one group."""
    window, observer = classifier.window, observer or Observer()
    columns = window.channels if window else classifier.features
    samples = read_samples(path, columns, classifier.label_column, group, classifier.labels)
    rows = rows_of(samples, window)
    samples.note_cells(SATURATED, (window or classifier.scaling).saturated(samples.rows.values))
    for note in samples.notes.sentences():
        observer.note(note)
    if shortfall := fidelity.shortfall(classifier, rows.values, rows.labels):
        observer.note(f"{shortfall} Pretrain it again, on rows like these.")
    return rows


def harmed_classes(labels: Sequence[str], before: Score, after: Score) -> list[str]:
    """A label that was given too often must lose some rows for the others to gain. Its F1 score tells."""
    harmed = []
    for at, rows in enumerate(before.rows_by_class):
        was, now = before.right_by_class[at], after.right_by_class[at]
        if was - now <= _SLIGHT_LOSS * rows or (was - now == 1 and now):  # one row may be chance
            continue
        f1_falls = now / (rows + after.answers_by_class[at]) < was / (rows + before.answers_by_class[at])
        if f1_falls or was - now > _HEAVY_LOSS * was:
            harmed.append(labels[at])
    return harmed


class RowsTask(Task[Rows]):
    model: ClassifierModel
    unit, batch, units_at_once, can_be_split = "rows", BATCH, BATCH, False
    _kept_by_adapter = ("rank",)
    _usual_mode = "local"

    def __init__(self, given: Mapping[str, Any], observer: Observer) -> None:
        model = quantise_classifier(Classifier.load(given["model"]))
        for name in _ONLY_FOR_TEXT:
            value = given.get(name)
            if (tuple(value) if isinstance(value, list) else value) not in (None, getattr(Settings, name)):
                raise UserError(f"{flag(name)} is for language models. Leave it out.")
        mode = given.get("mode", self._usual_mode)
        if mode not in defaults.CLASSIFIER_RATES or given.get("more_data"):
            raise UserError("A classifier takes one table or folder, with --mode local or --mode federated.")
        usual = {"mode": mode, "rate": defaults.CLASSIFIER_RATES[mode], "rank": defaults.CLASSIFIER_RANK}
        usual |= {"tokens": None, "patience": 0, **defaults.CLASSIFIER_ANCHORS}
        if not given.keys() & {"tokens", "epochs"}:
            usual["rounds"] = defaults.CLASSIFIER_ROUNDS
        super().__init__(model, given, usual, observer)
        self.labels = model.source.labels

    def start_from(self, adapter: Adapter) -> None:
        super().start_from(adapter)
        self.workload = row_workload(adapter.rank)

    def read(self) -> Dataset[Rows]:
        held_out, rows = self._read_val(), self._rows(self._given["data"], self.settings.group)
        if len(groups := rows.by_group()) > MOST_CLIENTS:
            raise UserError(
                f"There are {len(groups):,} groups, and the limit is {MOST_CLIENTS:,}. Merge some."
            )
        if held_out:
            held = set(_as_read(held_out[ALL]))

            def without(own: Rows) -> Rows:
                return own[np.array([row not in held for row in _as_read(own)])]

            if rest := self._without_val(groups, without, "{:,} row(s)"):
                return Dataset(rest, held_out, val_repeats=size_of(rest) < len(rows))
        training, held_rows = rows.hold_out(self.settings.seed)
        return Dataset(training.by_group(), {ALL: held_rows}, val_repeats=bool(held_out))

    def _rows(self, path: FilePath, group: str | None = None) -> Rows:
        return rows_for(self.model.source, path, group, self.observer)

    def _read_val(self) -> dict[str, Rows]:
        """It needs no groups."""
        if self.settings.val is None:
            return {}
        with contextlib.suppress(MissingColumnError):
            return {ALL: self._rows(self.settings.val, self.settings.group)}
        return {ALL: self._rows(self.settings.val)}

    def divide(self, dataset: Dataset[Rows], boards: int) -> Division:
        order = shuffled(size_of(dataset.groups), "clients", self.settings.seed)
        groups = self._dealt(dataset.groups, boards, lambda rows, at, count: rows[sorted(order[at::count])])
        clients = {name or ALL: self._packed(rows) for name, rows in groups.items()}
        whole = dataset.held_out[ALL]
        parts = {name: self._packed(rows) for name, rows in whole.by_group().items() if self.settings.group}
        return self._division(clients, parts, self._packed(whole))

    def _packed(self, rows: Rows) -> ClientData:
        encoded = self.model.source.encode(rows.values, rows.labels)
        file = encoded.blob()
        return ClientData(len(rows), len(rows), file, key_of(file), encoded)

    def heap_bytes(self) -> int:
        return self.model.cost(self.workload).heap_bytes + 2 * sum(self.parts) + _ROUND_BYTES

    def loading(self) -> Loading:
        stand_ins = self.model.source.stand_ins_blob()
        loading = self._whole_model(trainee="rows", stand_ins=key_of(stand_ins) if stand_ins else None)
        loading.files += [stand_ins] if stand_ins else []
        return loading

    def train(
        self, masters: Masters, data: ClientData, turn: Turn, rate: int, falls: bool
    ) -> tuple[Masters, Outcome]:
        learner = Learner(self.model, self.adapter(masters), data.source, stand_ins=True)
        loss = sum(learner.step(turn.seed, *batch) for batch in turn.rates(rate, falls))
        if falls:
            learner.shrink()
        return self.masters(learner.adapter), Outcome(turn.batches, loss, BATCH * turn.batches, 0)

    def score(self, masters: Masters, data: ClientData) -> Score:
        reference, rows = self.model.reference(self.adapter(masters)), data.source
        tops = reference.predict(rows.values)[0]
        by_class = (tops[tops == rows.labels], rows.labels, tops)
        counts = (np.bincount(each, minlength=len(self.labels)).tolist() for each in by_class)
        return Score(*reference.total(rows), len(rows), *counts)

    def comparison(self, **scores: Collection[Score]) -> dict[str, Any]:
        blank = {f"accuracy_{when}": None for when in scores}
        classes: list[dict[str, Any]] = [{"label": label, "rows": 0, **blank} for label in self.labels]
        for when, score in ((when, Score.total(each)) for when, each in scores.items() if each):
            for own, right, rows in zip(classes, score.right_by_class, score.rows_by_class, strict=False):
                own |= {"rows": rows, f"accuracy_{when}": right / rows} if rows else {}
        unchecked = [each["label"] for each in classes if not each["rows"]]
        return super().comparison(**scores) | {"classes": classes, "unchecked_classes": unchecked}

    def evaluate(self, where: Where) -> dict[str, Any]:
        """A board counts the rows that it gets right. With the float model's answers as labels, it agrees."""
        rows = self._rows(self._given["data"])
        logits = self.model.source.merged(self.start).logits(rows.values)
        answered = dataclasses.replace(rows, labels=logits.argmax(axis=1))
        alike = answered.labels == rows.labels  # one score of these rows serves both counts
        size = max(_PIECE_BYTES // (2 * len(self.model.source.features)), 1)
        kinds = {"both": rows[alike], "labels": rows[~alike], "answers": answered[~alike]}
        pieces = [
            (kind, self._packed(part[first : first + size]))
            for kind, part in kinds.items()
            for first in range(0, len(part), size)
        ]
        adapters = [self.start, self.fresh()] if self.earlier else [self.start]
        source, (after, *bare) = self._score_pieces([piece for _, piece in pieces], adapters, where)

        def without(other: str, scores: Sequence[Score] = ()) -> list[Score]:
            return [score for (kind, _), score in zip(pieces, scores, strict=False) if kind != other]

        found = self.comparison(before=without("answers", *bare), after=without("answers", after))
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(rows)), rows.labels]
        return {
            "rows": len(rows),
            "accuracy": found.pop("accuracy_after"),
            "float_accuracy": float(alike.mean()),
            "loss": found.pop("loss_after"),
            "float_loss": float(losses.mean()),
            "top1_agreement": self.figures(*without("labels", after))[1],
            **found,
            "source": source,
        }

    def _score_pieces(
        self, pieces: Sequence[ClientData], adapters: Sequence[Adapter], where: Where
    ) -> tuple[str, list[list[Score]]]:
        """The source, and each adapter's scores by piece. A board scores one piece after another."""

        def first_wave(boards: int) -> Division:
            wave = {str(number + 1): piece for number, piece in enumerate(pieces[: max(boards, 1)])}
            return wave, wave

        masters = [*map(self.masters, adapters)]
        scores: list[list[Score]] = [[] for _ in adapters]
        with self.federation(first_wave, where) as federation:
            names = list(federation.clients)
            persist(federation, masters[0], lambda: None)
            self.observer.phase("Scoring", sum(piece.units for piece in pieces), "rows")
            for first in range(0, len(pieces), len(names)):
                wave = dict(zip(names, pieces[first:], strict=False))
                if first:
                    federation.use(wave, wave)
                for own, each in zip(scores, masters, strict=True):
                    own += persist(federation, each, functools.partial(federation.score, list(wave))).values()
                self.observer.advance(sum(piece.units for piece in wave.values()))
        return federation.source, scores

    def deployment(self, bare: bool) -> Deploy:
        fidelity.check_saved(self.model.source)
        path = Path(self.settings.adapter) if self.settings.adapter else None
        request = on_boards.Request(self.model, deployed.bare(self.model) if bare else self.earlier, path)
        return lambda update: on_boards.deploy(update, request)


def _as_read(rows: Rows) -> list[bytes]:
    """As a board reads them, in single precision, and without their labels."""
    with np.errstate(over="ignore"):
        return [row.tobytes() for row in rows.values.astype(np.float32) + np.float32(0)]
