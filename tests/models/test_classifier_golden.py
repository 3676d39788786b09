"""A classifier's bits. They change only together with the kernels or the method of tuning."""

import hashlib
import itertools
from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.modes.federated.interface import Trainable
from tests.sensors import deployed_files, predictions, random_classifier, tuned_on, write_table

SIZES = (5, 18, 9, 3)
REFERENCE = Where(reference=True)


def noise(name, *shape):
    """From -1 to 1. It comes from a hash, as numpy does not promise the same random numbers for ever."""
    digest = hashlib.shake_256(name.encode()).digest(2 * int(np.prod(shape)))
    return np.frombuffer(digest, "<i2").reshape(shape) / 2**15


def hashed_classifier():
    layers, features, classes = list(itertools.pairwise(SIZES)), SIZES[0], SIZES[-1]
    roots = np.rint(noise("roots", classes, features, features) * 16) / 64  # so that their products are exact
    return random_classifier(
        SIZES,
        weights=tuple(noise(f"weight {rows}", rows, columns) / 2 for columns, rows in layers),
        biases=tuple(noise(f"bias {rows}", rows) / 4 for _, rows in layers),
        mean=noise("mean", features) * 16,
        deviation=noise("deviation", features) + 1.25,
        class_means=noise("class means", classes, features) * 2,
        class_covariances=roots @ roots.swapaxes(1, 2),
    )


MODEL = hashed_classifier()


def rows(labels):
    centred = MODEL.class_means[labels] + noise("rows", len(labels), SIZES[0]) * 2
    return centred * MODEL.deviation + MODEL.mean


def predicted(adapter):
    return [(label, float(share)) for label, share in predictions(MODEL, adapter, rows([0, 1, 2] * 8))]


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Three people. The last has no rows of one class, and so tunes on stand-ins."""
    monkeypatch.chdir(tmp_path)
    MODEL.save("model")
    labels = [0, 1, 2] * 24 + [0, 1] * 12
    people = ["person", *["ann"] * 36, *["bo"] * 36, *["cy"] * 24]
    write_table(path := Path("rows.csv"), MODEL, rows(labels), labels)
    path.write_text("\n".join(map(",".join, zip(path.read_text().splitlines(), people, strict=True))))
    return path


def test_the_files_that_a_board_gets():
    files = sorted(deployed_files(MODEL).values())
    found = {
        kind: digest(*(file for file in files if file.startswith(magic)))
        for kind, magic in {"stages": b"FLKS", "adapter": b"FLKA", "stand-ins": b"FLKR"}.items()
    }
    assert found | {"model": MODEL.sha256[:16]} == {
        "stages": "5a3d5a84a9a3041f",
        "adapter": "be2291a7b4c29262",
        "stand-ins": "8e5d7e7fce62fa5c",
        "model": "02fa0f550ac83927",
    }


def test_predictions():
    found = predicted(None)
    assert (found[0], digest(found)) == (("class 2", 0.38751220703125), "d086b5ad104b8803")


def test_the_adapter_that_learn_makes():
    every_class, one_class = [0, 1, 2] * 8, [1] * 5
    tuned = tuned_on(MODEL, rows(every_class), every_class)
    adapters = {
        "every class": tuned,
        "one class": tuned_on(MODEL, rows(one_class), one_class),
        "one class, from an adapter": tuned_on(MODEL, rows(one_class), one_class, tuned),
    }
    found = {name: adapter.sha256[:16] for name, adapter in adapters.items()}
    assert found | {"predictions": digest(predicted(tuned))} == {
        "every class": "e34125d0c977b8e6",
        "one class": "c769f0f4229f610f",
        "one class, from an adapter": "dde0f68386b238d3",
        "predictions": "6c997a4112778475",
    }


def test_the_adapters_of_local_mode(table):
    result = api.federate("model", table, where=REFERENCE, mode="local", group="person")
    found = {client["name"]: client["adapter_sha256"][:16] for client in result["clients"]}
    assert found == {"ann": "2cff76f966e48da2", "bo": "697f68450634e1a1", "cy": "3e54ee0d93e23206"}


def test_the_adapter_of_federated_rounds(table, monkeypatch):
    seconds = {"esp32-c3": 0.002484, "esp32-s3": 0.001624}  # the batches follow from estimates of speed
    monkeypatch.setattr(Trainable, "unit_seconds", lambda _, profile: seconds[profile.name])
    lines, options = [], {"group": "person", "rounds": 4, "boards": "1xesp32-s3,2xesp32-c3"}
    result = api.federate("model", table, where=REFERENCE, on_round=lines.append, **options)
    scores = api.evaluate("model", table, where=REFERENCE, adapter=result["adapter"])
    found = {
        "adapter": result["adapter_sha256"][:16],
        "batches": [sum(line["batches"].values()) for line in lines],
        "losses": [round(line["loss"], 6) for line in lines],
        "scores": (scores["accuracy"], round(scores["loss"], 6)),
    }
    assert found == {
        "adapter": "388dddb20c82264d",
        "batches": [18, 25, 14, 7],
        "losses": [0.858561, 0.367437, 0.177004, 0.174179],
        "scores": (0.9270833333333334, 0.237147),
    }
