"""A classifier as integer stages, and what it answers in them and in float."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import Classifier
from espflock.models.model import Model
from espflock.models.stages import dense
from espflock.models.stages.matrix import MAX_WEIGHT, MAX_WIDTH, Layout
from espflock.models.stages.norm import LOG2_E
from flockcore.formats import Header

MAX_CLASSES = 255

_VALUES_AT_ONCE = 1 << 18

ClassifierModel = Model[Classifier]


def quantise_classifier(model: Classifier) -> ClassifierModel:
    _check(model)
    stages = []
    for layer, (weights, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
        factor = LOG2_E if (is_last := layer == len(model.weights) - 1) else 1.0
        sections = {"dense": Layout.quantise(weights, factor), "bias": dense.quantise_bias(bias, factor)}
        stages.append(
            dense.Spec(Header("dense", False, *weights.shape[::-1]), layer, sections, is_last=is_last)
        )
    return Model(model.name, model.sha256, tuple(stages), model)


def _check(model: Classifier) -> None:
    if len(model.labels) > MAX_CLASSES or max(model.sizes) > MAX_WIDTH:
        raise UserError(
            f"{model.name} has layers of {', '.join(map(str, model.sizes))}. Boards take up to {MAX_WIDTH} "
            f"in a layer and {MAX_CLASSES} labels. Pretrain a smaller model."
        )
    if max(np.abs(values).max() for values in (*model.weights, *model.biases)) > MAX_WEIGHT:
        raise UserError(f"{model.name} holds a weight beyond {MAX_WEIGHT:.0f}. Pretrain it on scaled inputs.")


def answers(model: Classifier, values: NDArray[np.float64]) -> NDArray[np.int64]:
    """(rows, 2): the index of each row's label, by the float and by the integer model."""
    reference = quantise_classifier(model).reference()
    parts = np.array_split(values, len(values) * max(model.sizes) // _VALUES_AT_ONCE + 1)
    return np.concatenate(
        [
            np.column_stack(
                [model.logits(part).argmax(axis=1), reference.predict(model.scaling.apply(part))[0]]
            )
            for part in parts
        ]
    )


def float_logits(model: Classifier, adapter: Adapter, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The last layer's adapter acts on logits of base 2."""
    weights = []
    for stage in (stage for stage in adapter.model.stages if isinstance(stage, dense.Spec)):
        change = adapter.change(stage, "dense") * (math.log(2) if stage.is_last else 1)
        weights.append((model.weights[stage.layer] + change).astype(np.float32))
    return dataclasses.replace(model, weights=tuple(weights)).logits(values)
