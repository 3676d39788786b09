"""The firmware's classifier, on both interpreters, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from espflock.models.adapter import Adapter
from espflock.models.classifier.model import quantise_classifier
from espflock.models.classifier.reference import Learner, row_workload
from espflock.models.reference.fixed import rate_to_fixed
from tests.firmware.stage_runs import run, write_files
from tests.sensors import random_classifier, random_rows

# Sizes, rank, and a factor for every weight and bias.
CASES = {
    "usual": ((24, 32, 7), 4, 1),
    "no hidden layer": ((1, 2), 1, 1),
    "deep and ragged": ((37, 150, 5, 19, 3), 3, 1),
    "wide": ((300, 40, 20), 16, 1),
    "huge weights": ((6, 9, 4), 2, 20000),
    "tiny weights": ((6, 9, 4), 2, 1e-20),
    "zero weights": ((6, 9, 4), 2, 0),
}
SEED = 2**30 - 1


@pytest.mark.parametrize("name", CASES)
def test_a_learner_gives_the_bits_of_the_reference_within_its_heap(micropython, tmp_path, name):
    sizes, rank, factor = CASES[name]
    source = random_classifier(sizes)
    parts = {part: [each * factor for each in getattr(source, part)] for part in ("weights", "biases")}
    model = quantise_classifier(replace(source, **parts))
    labels = [1] * 12 + [0] * 3
    values = random_rows(source, labels)
    values[0], values[1], values[2] = source.mean, 1e30, -np.inf
    rows, adapter = model.source.encode(values, labels), Adapter.fresh(model, rank, seed=1)
    (tmp_path / "rows").write_bytes(rows.blob())
    (tmp_path / "stand-ins").write_bytes(model.source.stand_ins_blob())
    rates = [rate_to_fixed(rate) for rate in (0.01, 0.25, 0.25, 0.002)]
    heap, *results = run(
        micropython,
        tmp_path,
        f"""
import sys
for name in ("limits", "linker", "loader", "finishing", "dense"):  # a board's capacity counts their names
    flock.borrow("flock.stages." + name)
flock.borrow("flock.learner")
for name in sorted(sys.modules, reverse=True):
    if name.startswith("flock.stages."):
        flock.forget(name)
gc.collect()
before = gc.mem_alloc()
from flockcore.adapters import masters_of
from flock.learner import Learner, Network, RowsFile
network = Network(stages.load({write_files(tmp_path, model, adapter)}, 1, 1, 1, True))
learners = [Learner(network, RowsFile("rows"), path) for path in (None, "stand-ins")]
gc.collect()
report(gc.mem_alloc() - before)
for learner in learners + learners[1:]:
    first = [bytes(seal(stage.blobs[0])) for stage in network.stages]
    report([learner.step({SEED}, number, rate) for number, rate in enumerate({rates})])
    report(blobs(0, network.stages))
    for stage, blob in zip(network.stages, first):
        learner.shrink(masters_of(stage.blobs[0]), masters_of(blob))
    report(blobs(0, network.stages))
    scores = []
    for label, count in enumerate(learner.rows.counts):
        for index in range(count):
            learner.read(learner.rows, label, index)
            scores.append((network.score(label), network.top == label))
    report([sum(each) for each in zip(*scores)])
    for stage, blob in zip(network.stages, first):
        if learner is learners[0]:
            stage.blobs[0][:] = blob
""",
    )
    expected = []
    for stand_ins in (False, True, True):  # the last goes on from a tuned adapter
        learner = Learner(model, adapter, rows, stand_ins)
        expected.append([learner.step(SEED, number, rate) for number, rate in enumerate(rates)])
        expected.append([learner.adapter.blob(index).hex() for index in range(len(model.stages))])
        learner.shrink()
        expected.append([learner.adapter.blob(index).hex() for index in range(len(model.stages))])
        expected.append(list(learner.reference.total(rows)))
        adapter = learner.adapter if stand_ins else adapter
    assert results == expected
    assert expected[2] != expected[1] != expected[5] or not factor
    assert heap <= model.cost(row_workload(rank)).heap_bytes < 2.5 * heap


def test_the_owners_callbacks_may_allocate_while_a_network_computes(micropython32, tmp_path):
    """On a chip, those of timers and pins run between any two of the firmware's statements."""
    model = quantise_classifier(random_classifier((6, 9, 4)))
    script = f"""
from flock.learner import Network
from flock.kernels import vectors
relu = vectors.relu
vectors.relu = lambda *arguments: report([len(arguments)]) or relu(*arguments)
network = Network(stages.load({write_files(tmp_path, model, Adapter.fresh(model, 2, 0))}, 1, 1, 1, True))
network.score(0)
"""
    assert run(micropython32, tmp_path, script) == [[4]]
