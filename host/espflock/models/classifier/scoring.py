"""What a classifier answers on the PC, in float and in the integers that a board computes."""

import numpy as np
from numpy.typing import NDArray

from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.classifier.reference import Network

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
