"""Rounding to 4 and 5 bits: what it gains, and that no PC's arithmetic can change it."""

import hashlib

import numpy as np
import pytest

from espflock.models import rounding
from espflock.models.rounding import Feedback, rounded
from espflock.models.stages.matrix import Layout
from espflock.models.stages.narrow_matrix import LAYOUTS


def noise(name, *shape):
    """Bell-shaped integers, from a hash, so that no library's generator matters."""
    raw = hashlib.shake_256(name.encode()).digest(4 * int(np.prod(shape)))
    return np.frombuffer(raw, np.int8).reshape(*shape, 4).sum(axis=-1, dtype=np.int64)


def matrix_of(rows, columns):
    return Layout.quantise(
        (noise("weights", rows, columns) * (1 + np.arange(rows) % 3)[:, None]).astype("f4")
    )


def inputs_of(columns):
    """A few directions hold most of their power, as in a trained model."""
    return noise("causes", 400, 9) @ noise("effects", 9, columns) // 100 + noise("rest", 400, columns) // 2


def moments_of(inputs):
    return (inputs.T @ inputs).astype(np.float64)


def error_of(narrow, matrix, inputs):
    """The power of the outputs' error, over that of the outputs."""
    wanted, found = (
        inputs @ (each.weights * each.scales[:, None].astype(float)).T for each in (matrix, narrow)
    )
    return ((found - wanted) ** 2).sum() / (wanted**2).sum()


@pytest.mark.parametrize(("bits", "most"), [(4, 0.005), (5, 0.0015)])
def test_feedback_takes_most_of_the_error_out_of_the_outputs(bits, most):
    matrix, inputs = matrix_of(48, 150), inputs_of(150)
    nearest = error_of(rounded(matrix, Feedback.of(np.eye(150)), bits), matrix, inputs)
    calibrated = error_of(rounded(matrix, Feedback.of(moments_of(inputs)), bits), matrix, inputs)
    assert 8 * calibrated < nearest < most


def test_the_feedback_is_that_of_a_cholesky_factor_in_float():
    moments = moments_of(inputs_of(150))
    order, shares = Feedback.of(moments)
    damped = moments + np.eye(150) * np.diag(moments).mean() / 32
    factor = np.linalg.cholesky(damped[np.ix_(order, order)])
    assert shares / 65536 == pytest.approx(factor / np.diag(factor), abs=1e-4)


def test_a_long_matrix_is_rounded_as_its_runs_of_panels_are(monkeypatch):
    """Products of other shapes take their sums in other orders, as another PC's library would."""
    matrix, moments = matrix_of(70, 150), moments_of(inputs_of(150))
    whole = bytes(rounded(matrix, Feedback.of(moments), 4))
    monkeypatch.setattr(rounding, "_ROWS", 16)
    monkeypatch.setattr(rounding, "_BLOCK", 7)
    assert bytes(rounded(matrix, Feedback.of(moments), 4)) == whole


@pytest.mark.parametrize("inputs", ["zeros", "alike", "one loud"])
def test_inputs_that_say_little_still_give_weights_near_the_matrix(inputs):
    values = {
        "zeros": 0 * inputs_of(40),
        "alike": np.full((2048, 40), 16383),
        "one loud": inputs_of(40) // 99,
    }
    values["one loud"][:, 3] = 16383
    matrix = matrix_of(16, 40)
    narrow = rounded(matrix, Feedback.of(moments_of(values[inputs])), 4)
    assert error_of(narrow, matrix, np.eye(40)) < 0.02


@pytest.mark.parametrize("bits", [4, 5])
def test_the_file_is_as_long_as_its_layout_says_and_divides_only_between_panels(bits):
    narrow = rounded(matrix_of(37, 21), Feedback.of(np.eye(21)), bits)
    assert len(bytes(narrow)) == LAYOUTS[bits](37, 21).file_bytes
    assert 8 * len(narrow.stored_weights()) == (bits + 0.5) * 48 * 32
    parts = (narrow.of_rows(run).stored_weights() for run in (range(16), range(16, 37)))
    assert b"".join(parts) == narrow.stored_weights()
    for run in (range(8, 16), range(20)):
        with pytest.raises(ValueError, match="divides a panel"):
            narrow.of_rows(run)
