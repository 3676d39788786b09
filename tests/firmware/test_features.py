import json

import numpy as np

from espflock.models.classifier.windowing import MAX_CENTRE, MAX_COUNT, MAX_LENGTH, Windowing
from tests.micropython import run_with_firmware

SCRIPT = """
import json, micropython, struct
from flock.features import Features
results = []
for number, spec in enumerate(json.load(open("specs.json"))):
    features, form, rows = Features(spec), "<%dd" % len(spec[2]), []
    with open("%d.bin" % number, "rb") as file:
        while data := file.read(struct.calcsize(form)):
            sample = struct.unpack(form, data)
            micropython.heap_lock()
            row = features.add(sample)
            micropython.heap_unlock()
            if row is not None:
                rows.append(list(row))
    results.append(rows)
print(json.dumps(results))
"""


def cases():
    rng = np.random.default_rng(0)
    sensors = rng.normal(size=(300, 4)) * (1, 1e-4, 3, 900) + (0, 0, 101325, -2000)
    for length, hop in ((50, 25), (7, 1), (2, 9)):
        yield Windowing.fitting(tuple("abcd"), length, hop, sensors[:100]), sensors
    # Doubles just below a half, which single precision rounds up to it.
    edges = [
        0.5,
        1.5,
        2.5,
        0.5 - 1e-12,
        100.5 - 1e-9,
        0.49,
        0.25,
        0,
        1e-45,
        3e38,
        2.0**23,
        2.0**27 + 32,
        2.0**28,
    ]
    edges = np.array([*edges, *np.negative(edges)])[:, None].repeat(5, axis=1)
    yield Windowing(tuple("abcde"), 2, 1, (0, 100, -100, 0, 4), (0, 0, 0, MAX_CENTRE, -MAX_CENTRE)), edges
    swings = np.zeros((MAX_LENGTH, 3)) - 1e9
    swings[::2, 0] = swings[0, 1] = 1e9
    yield Windowing(tuple("abc"), MAX_LENGTH, 1, (0, 0, 0), (0, 0, 0)), swings


def test_a_board_has_the_bits_of_the_pc_and_allocates_nothing(micropython, tmp_path):
    windows, recordings = zip(*cases(), strict=True)
    (tmp_path / "specs.json").write_text(json.dumps([window.spec for window in windows]))
    for number, samples in enumerate(recordings):
        (tmp_path / f"{number}.bin").write_bytes(samples.astype("<f8").tobytes())
    expected = [window.rows(samples).tolist() for window, samples in zip(windows, recordings, strict=True)]
    assert json.loads(run_with_firmware(micropython, tmp_path, SCRIPT)) == expected
    assert list(map(len, expected)) == [11, 294, 34, 25, 1] and expected[-1][0][3] == MAX_COUNT


def test_a_bad_sample_changes_nothing_and_reset_begins_a_window(micropython32, tmp_path):
    script = """
from flock.features import Features
features = Features((2, 1, [0, 0], [0, 0]))
features.add((100, 100))
features.reset()
print(features.add((1, 10)))
for sample in ((5,), (5, float("nan")), (float("-inf"), 5)):
    try:
        features.add(sample)
    except ValueError as error:
        print(error)
print(list(features.add([3, 20.0])))
"""
    assert run_with_firmware(micropython32, tmp_path, script).splitlines() == [
        "None",
        "a sample needs 2 values",
        *["a sample is not finite"] * 2,
        "[2, 15, 1, 5, 1, 10, 3, 20]",
    ]


def test_counts_follow_the_float_statistics_beside_an_offset_and_a_glitch():
    samples = np.random.default_rng(1).normal(size=(5000, 2)) * (1, 3) + (0, 101325)
    samples[-1] = 1e7
    window = Windowing.fitting(("ax", "pressure"), 50, 50, samples)
    counts = window.rows(samples)[0].reshape(4, 2) + np.outer((1, 0, 1, 1), window.centres)
    exact = [each(samples[:50], axis=0) for each in (np.mean, np.std, np.min, np.max)]
    assert (np.abs(np.ldexp(counts, np.negative(window.shifts)) - exact) < (0.02, 0.06)).all()
