"""What a classifier answers on the PC, in float and in the integers that a board computes."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from espflock.models.adapter import MASTER_ONE, Adapter, tensor_names
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.classifier.reference import Network
from flockcore.formats import DENSE

_VALUES_AT_ONCE = 1 << 18


def answers(model: Classifier, values: NDArray[np.float64]) -> NDArray[np.int64]:
    """(rows, 2): the index of each row's label, by the float and by the integer model."""
    quantised = quantise_classifier(model)
    network = Network(quantised)
    parts = np.array_split(values, len(values) * max(model.sizes) // _VALUES_AT_ONCE + 1)
    return np.concatenate(
        [
            np.column_stack(
                [model.logits(part).argmax(axis=1), network.predict(quantised.scaling.apply(part))[0]]
            )
            for part in parts
        ]
    )


def float_logits(model: Classifier, adapter: Adapter, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The last layer's adapter acts on logits of base 2."""
    weights = []
    for layer, weight in enumerate(model.weights):
        a, b = (adapter.masters[name] / MASTER_ONE for name in tensor_names(layer, DENSE))
        factor = math.log(2) if layer == len(model.weights) - 1 else 1
        weights.append((weight + factor * b @ a).astype(np.float32))
    return dataclasses.replace(model, weights=tuple(weights)).logits(values)
