"""Boards that keep whole windows' vectors give the bits of those that go forward twice."""

import pytest

from espflock.defaults import PROJECTIONS, TARGETS
from espflock.models.adapter import Adapter
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.models.reference.fixed import MEASURE, Update
from tests.firmware.stage_runs import run, write_files
from tests.tiny import random_llama

BATCH = [
    (list(range(0, 320, 17)), 7, 256),
    ([4, 5], 0, 1),
    ([9] * 12, 0, 30),
    (list(range(99, 120)), 19, 100),
]
SCORED = list(range(300, 283, -1))
UPDATES = [Update(2621, 3000, 0, 2), MEASURE, Update(2621, 0, 5000)]

# Each board's stages. The first is the lead, and `Node` carries the messages.
BOARDS = """
workers = []
Node.send = lambda peer, message, size: workers[peer].inbox.append(bytes(message[:size]))
owners = [[at in each for each in split].index(True) for at in range(len(files))]
plan = dict(context=20, chunk=chunk, streams=streams, in_flight=2 * streams, owners=owners)
middle = {}
for own, keeps in zip(split, keeping):
    loaded = stages.load([files[at] for at in own], 20, chunk, streams, True, bool, keeps, (), keeps)
    middle.update(zip(own, loaded))
    workers.append(trains.Worker(Node, dict(zip(own, loaded)), plan))
middle = [middle[at] for at in sorted(middle)]
class worker:
    jobs, train, score = workers[0].jobs, workers[0].train, workers[0].score
    work = lambda: [each.work() for each in workers]
"""


@pytest.mark.parametrize(
    ("split", "keeping", "chunk", "streams", "targets"),
    [
        ([[0, 1, 2, 3, 4, 5]], [True], 1, 1, TARGETS),
        ([[0, 1, 2, 3, 4, 5]], [True], 16, 2, PROJECTIONS),
        ([[0, 5], [1, 2], [3, 4]], [True, False, True], 3, 2, ("o", "v", "down")),
        ([[0, 1, 4, 5], [2], [3]], [True, True, False], 5, 3, PROJECTIONS),
        ([[0, 1, 5], [2, 3, 4]], [False, True], 2, 4, TARGETS),
    ],
)
def test_kept_vectors_give_the_bits_of_the_reference(
    micropython, tmp_path, split, keeping, chunk, streams, targets
):
    model = quantise(random_llama())
    learner = Reference(model, Adapter.fresh(model, 3, 0, targets))
    learner.train(range(20), 9999)
    adapter = learner.adapter.with_prior(learner.adapter)
    script = f"""
files = {write_files(tmp_path, model, adapter)}
split, keeping, chunk, streams = {split, keeping, chunk, streams}
{BOARDS}
for update in {[list(map(int, update)) for update in UPDATES]}:
    calls = [("train",) + window + (update if window[2] == 100 else None,) for window in {BATCH}]
    answers = ask(calls + [("score", {SCORED}, 0)])
    report([[each[0] for each in answers], answers[-2][1], blobs(), blobs(2)])
"""
    reference, expected = Reference(model, adapter), []
    for update in UPDATES:
        losses = [sum(reference.learn(*window)) for window in BATCH]
        squares = reference.update(update)
        held = (reference.adapter, reference.adapter.prior.importance)
        blobs = ([blob.hex() for index in range(6) if (blob := each.blob(index))] for each in held)
        expected.append([[*losses, sum(reference.score(SCORED)[0])], list(squares), *blobs])
    assert run(micropython, tmp_path, script) == expected
