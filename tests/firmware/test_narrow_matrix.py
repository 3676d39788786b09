"""Stages of 4 and 5 bits a weight on the real interpreters: their bits, and their heap."""

import functools

import pytest

from espflock.defaults import PROJECTIONS
from espflock.models.adapter import Adapter
from espflock.models.calibration import narrowed
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.progress import Observer
from espflock.sim.interpreter import probe
from tests.firmware.stage_runs import run, write_files
from tests.firmware.test_flash_store import TOKENS, on_board
from tests.firmware.test_stages import SHAPES, check_against_reference
from tests.micropython import run_with_firmware
from tests.models.test_cost import MEASURE, TRAINING, load_arguments
from tests.tiny import random_llama, tiny_shape

MORE = {
    "several pieces": tiny_shape(dim=72, hidden=150, heads=4, kv_heads=2, vocabulary=300, layers=1),
    "biases": tiny_shape(layers=1, attention="biased_attention"),
    "norms": tiny_shape(layers=1, attention="normed_attention"),
}


@functools.cache
def model_of(name, bits):
    return narrowed(quantise(random_llama(MORE.get(name) or SHAPES[name][0])), bits, Observer())


@pytest.mark.parametrize(
    ("name", "bits"),
    [("several pieces", 4), ("ragged", 4), ("ragged", 5), ("least", 4), ("biases", 4), ("norms", 5)],
)
def test_they_give_the_bits_of_the_reference(micropythons, tmp_path, name, bits):
    adapter = Adapter.fresh(model := model_of(name, bits), 2, 1, PROJECTIONS)
    assert (
        check_against_reference(micropythons, tmp_path, model, adapter, 9, 4, 2621).sha256 != adapter.sha256
    )


def test_large_pieces_give_the_same_bits_and_no_garbage(micropython32, tmp_path):
    adapter, tokens = Adapter.fresh(model := model_of("several pieces", 4), 2, 0), [299, 0, 37, 5]
    script = f"""
load({write_files(tmp_path, model, adapter)}, 4, 2, 1, True, bool, True)
resume = type(head.sequencer).resume
def locked(sequencer):
    micropython.heap_lock()
    result = resume(sequencer)
    micropython.heap_unlock()
    return result
type(head.sequencer).resume = locked
report([train({tokens}, 999) for _ in range(2)])
"""
    reference = Reference(model, adapter)
    assert run(micropython32, tmp_path, script) == [[sum(reference.train(tokens, 999)) for _ in range(2)]]


@pytest.mark.parametrize("bits", [4, 5])
def test_weights_on_flash_give_the_same_bits(micropython32, tmp_path, bits):
    model = model_of("several pieces", bits)
    script = f"""
for held in ([0] * 4, [3, 2, 11, 0]):
    used(held)
    report([train({TOKENS}, 999) for _ in range(2)])
"""
    reference = Reference(model, Adapter.fresh(model, 2, 0))
    losses = [sum(reference.train(TOKENS, 999)) for _ in range(2)]
    assert on_board(micropython32, tmp_path, model, script) == [losses] * 2


def test_int8_stages_import_none_of_it(micropython32, tmp_path):
    script = f"""
import sys
load({write_files(tmp_path, quantise(random_llama()), None)}, 4, 2, 1, False)
report([name for name in sys.modules if "narrow" in name])
"""
    assert run(micropython32, tmp_path, script) == [[]]


@pytest.mark.parametrize("indices", [(0, 3), (1,), (2,), (0, 1, 2, 3)], ids=str)
def test_the_heap_is_a_tight_upper_bound(micropython, tmp_path, indices):
    model = model_of("several pieces", 4)
    files = write_files(tmp_path, model, Adapter.fresh(model, TRAINING.rank, 0), indices)
    script = f"""
import flock.kernels.language, flock.kernels.narrow_weights
from flock import stages
loaded = stages.load({files}, *{load_arguments(TRAINING)})
with_data = used()
loaded = None
print(with_data - min(used(), flock.densely(used)))  # from two depths, as a pointer may be left on the stack
"""
    used = int(run_with_firmware(micropython, tmp_path, MEASURE + script))
    estimate = model.cost(TRAINING, indices).data_bytes
    assert used <= estimate <= used * (1.02 if probe(micropython).bits == 64 else 1.2) + 500
