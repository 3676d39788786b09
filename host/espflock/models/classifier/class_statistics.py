"""Where each class lies among a classifier's scaled inputs. Tuning draws its stand-in rows from there."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from espflock.models.classifier.model import Classifier

_PROBES = 4096
_NEAREST = 64  # probes that stand for a class
_NARROWEST, _WIDEST = 32, 384  # a probe's width; 128 is about one deviation
_DEVIATION = 1 << 13  # in a probe's units


def class_statistics(model: Classifier) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Each class's mean and covariance.

    If the file has none, they are those of the made-up rows nearest the centre that the model gives to that
    class. These are whole numbers, so that their sums are the same on every PC.
    """
    if model.class_means is not None and model.class_covariances is not None:
        for mean, covariance in zip(model.class_means, model.class_covariances, strict=True):
            yield mean.astype(np.float64), covariance.astype(np.float64)
        return
    noise = np.frombuffer(hashlib.shake_256(b"probes").digest(_PROBES * len(model.features)), np.int8)
    widths = _NARROWEST + (_WIDEST - _NARROWEST) * np.arange(_PROBES, dtype=np.int64) ** 2 // _PROBES**2
    probes = (noise.reshape(_PROBES, -1) * widths[:, None]).astype(np.float64)
    logits = model.logits(probes / _DEVIATION * model.deviation + model.mean)
    for shortfalls in logits.max(axis=1) - logits.T:
        nearest = probes[np.argsort(shortfalls, kind="stable")[:_NEAREST]]
        mean = np.rint(nearest.mean(axis=0))
        yield mean / _DEVIATION, (nearest - mean).T @ (nearest - mean) / (_NEAREST * _DEVIATION**2)
