"""Measuring a classifier on a table."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from espflock.api.federations import Assembly, assemble
from espflock.api.pretraining import rows_for
from espflock.api.studies import Inputs, Shares, Study
from espflock.cluster.where import Where
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.classifier.reference import RANK
from espflock.models.classifier.scoring import float_logits
from espflock.modes.federated.interface import ClientData, Masters, Score
from espflock.modes.federated.rows import RowsModel
from espflock.modes.opened import read_adapter
from espflock.progress import Observer
from espflock.training.merit import comparison, figures
from espflock.training.rounds import persist

_PIECE_BYTES = 128 * 1024  # of rows on a board's flash at once


class _Examination(Study):
    """Each board scores one piece of the table after another."""

    def __init__(
        self, inputs: Inputs, model: RowsModel, pieces: Sequence[ClientData], observer: Observer
    ) -> None:
        super().__init__(inputs, observer)
        self.model, self._pieces = model, pieces

    def divide(self, boards: int) -> tuple[Shares, Shares]:
        first = {str(number + 1): piece for number, piece in enumerate(self._pieces[: max(boards, 1)])}
        return first, first

    def scores(self, assembly: Assembly, masters: Sequence[Masters]) -> list[list[Score]]:
        """For each adapter, by piece."""
        federation, seats = assembly.federation, list(assembly.clients)
        scores: list[list[Score]] = [[] for _ in masters]
        persist(federation, masters[0], lambda: None)
        self._observer.phase("Scoring", sum(piece.units for piece in self._pieces), "rows")
        for first in range(0, len(self._pieces), len(seats)):
            wave = dict(zip(seats, self._pieces[first:], strict=False))
            if first:
                federation.use(wave, wave)
            for own, each in zip(scores, masters, strict=True):
                own += persist(federation, each, functools.partial(federation.score, list(wave))).values()
            self._observer.advance(sum(piece.units for piece in wave.values()))
        return scores


def evaluate_rows(
    model: FilePath, table: FilePath, adapter: FilePath | None, where: Where, observer: Observer
) -> dict[str, Any]:
    """A board counts the rows that it gets right. With the float model's answers as labels, it agrees."""
    classifier = Classifier.load(model)
    quantised = quantise_classifier(classifier)
    tuned = read_adapter(adapter, quantised) or Adapter.fresh(quantised, RANK, 0)  # which changes nothing
    rows, trainable = rows_for(classifier, table, None, observer), RowsModel(quantised, tuned)
    logits = float_logits(classifier, tuned, rows.values)
    answered = dataclasses.replace(rows, labels=logits.argmax(axis=1))
    alike = answered.labels == rows.labels  # one score of these rows serves both counts
    size = max(_PIECE_BYTES // (2 * len(classifier.features)), 1)
    pieces = [
        (kind, trainable.share_of(part[first : first + size]))
        for kind, part in {"both": rows[alike], "labels": rows[~alike], "answers": answered[~alike]}.items()
        for first in range(0, len(part), size)
    ]
    inputs = Inputs(str(model), str(table), mode="local")
    study = _Examination(inputs, trainable, [piece for _, piece in pieces], observer)
    base = [trainable.masters(Adapter.fresh(quantised, tuned.rank, 0))] if adapter else []
    with assemble(study, where, observer) as assembly:
        after, *before = study.scores(assembly, [trainable.start, *base])

    def without(other: str, scores: Sequence[Score]) -> list[Score]:
        return [score for (kind, _), score in zip(pieces, scores, strict=False) if kind != other]

    found = comparison(
        trainable, before=without("answers", before[0] if before else []), after=without("answers", after)
    )
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(rows)), rows.labels]
    return {
        "rows": len(rows),
        "accuracy": found.pop("accuracy_after"),
        "float_accuracy": float(alike.mean()),
        "loss": found.pop("loss_after"),
        "float_loss": float(losses.mean()),
        "top1_agreement": figures(trainable, without("labels", after))[1],
        **found,
        "source": assembly.source,
    }
