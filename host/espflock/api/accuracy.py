"""Measuring a classifier on a table."""

import dataclasses
from typing import Any

import numpy as np

from espflock.api.boards import Where
from espflock.api.federations import assemble
from espflock.api.pretraining import rows_for
from espflock.api.session import FilePath, read_adapter
from espflock.api.studies import Inputs, Shares, Study
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.classifier.reference import RANK
from espflock.models.classifier.scoring import float_logits
from espflock.modes.federated.rows import RowsModel
from espflock.progress import Observer
from espflock.training.merit import figures
from espflock.training.rounds import persist


class _Examination(Study):
    def __init__(self, inputs: Inputs, model: RowsModel, parts: Shares, observer: Observer) -> None:
        super().__init__(inputs, observer)
        self.model, self._parts = model, parts

    def divide(self, boards: int) -> tuple[Shares, Shares]:
        return {"table": self._parts["labels"]}, self._parts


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
    parts = {"labels": trainable.share_of(rows), "answers": trainable.share_of(answered)}
    study = _Examination(Inputs(str(model), str(table)), trainable, parts, observer)
    with assemble(study, where, observer) as assembly:
        federation = assembly.federation
        scores = persist(federation, trainable.start, lambda: federation.score(list(parts)))
    loss, accuracy = figures(trainable, [scores["labels"]])
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(rows)), rows.labels]
    return {
        "rows": len(rows),
        "accuracy": accuracy,
        "float_accuracy": float(np.mean(answered.labels == rows.labels)),
        "loss": loss,
        "float_loss": float(losses.mean()),
        "top1_agreement": figures(trainable, [scores["answers"]])[1],
        "source": assembly.source,
    }
