import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.quantise import quantise
from tests.tiny import random_llama

LLAMA = random_llama()
MODEL = quantise(LLAMA)
FRESH = Adapter.fresh(MODEL, 3, seed=0)
RNG = np.random.default_rng(0)
TUNED = replace(
    FRESH, masters={name: RNG.integers(-9000, 9000, v.shape) for name, v in FRESH.masters.items()}
)


@pytest.fixture
def saved(tmp_path):
    TUNED.save(tmp_path / "adapter.safetensors")
    return tmp_path / "adapter.safetensors"


def test_a_fresh_adapter_has_a_small_a_and_no_b():
    a, b = FRESH.masters["layers.1.gate.A"], FRESH.masters["layers.1.gate.B"]
    assert (a.shape, b.shape, b.any()) == ((3, 32), (48, 3), False)
    assert -2048 <= a.min() < -1800 < 1800 < a.max() < 2048
    assert len({Adapter.fresh(MODEL, 3, seed).sha256 for seed in (0, 0, 1)}) == 2


@pytest.mark.parametrize("rank", [0, 17])
def test_a_rank_past_the_limits_is_refused(rank):
    with pytest.raises(UserError, match="from 1 to 16"):
        Adapter.fresh(MODEL, rank, 0)


def test_masters_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        FRESH.masters["layers.0.q.A"][0, 0] = 1


def test_blobs_carry_every_master():
    assert (TUNED.blob(0), TUNED.blob(5)) == (None, None)
    assert FRESH.with_blobs({index: TUNED.blob(index) for index in range(1, 5)}).sha256 == TUNED.sha256
    assert FRESH.with_blobs({1: TUNED.blob(1)}).sha256 not in (FRESH.sha256, TUNED.sha256)


def test_a_blob_of_another_kind_or_rank_is_rejected():
    for blobs in ({1: TUNED.blob(2)}, {0: TUNED.blob(1)}, {1: Adapter.fresh(MODEL, 2, 0).blob(1)}):
        with pytest.raises(ValueError, match="adapter"):
            FRESH.with_blobs(blobs)


def test_merging_adds_b_times_a():
    merged, masters = TUNED.merged(LLAMA).blocks[1], TUNED.masters
    delta = masters["layers.1.down.B"].astype(float) @ masters["layers.1.down.A"] / 2**28
    assert np.allclose(merged.down, LLAMA.blocks[1].down + delta, atol=1e-6)
    assert merged.k is LLAMA.blocks[1].k


def test_the_file_holds_plain_masters(saved):
    assert Adapter.load(saved, MODEL).sha256 == TUNED.sha256
    assert np.array_equal(safetensors.numpy.load_file(saved)["layers.0.o.B"], TUNED.masters["layers.0.o.B"])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        FRESH.save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert Adapter.load(saved, MODEL).sha256 == TUNED.sha256


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: b"Once upon a time, there was a file.", "not an adapter"),
        (lambda data: safetensors.numpy.save({"weight": np.zeros(3)}), "not an espflock adapter"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "Upgrade"),
        (lambda data: data[:-2] + bytes([data[-2] ^ 1, data[-1]]), "damaged"),
        (lambda data: data.replace(b"layers.0.q.A", b"layers.0.k.A"), "damaged"),
        (lambda data: data.replace(b"I16", b"F16"), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, change, cause):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(UserError, match=cause):
        Adapter.load(saved, MODEL)


def test_another_base_model_or_a_missing_file_is_refused(saved):
    with pytest.raises(UserError, match="another base model"):
        Adapter.load(saved, quantise(random_llama(seed=1)))
    with pytest.raises(UserError, match="There is no file"):
        Adapter.load(saved.parent, MODEL)
