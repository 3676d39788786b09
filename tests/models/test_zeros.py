from dataclasses import replace

import numpy as np
import pytest

from espflock.errors import UserError
from espflock.models.catalog import load_model
from espflock.models.formats import hugging_face, llama2c
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from espflock.models.tokenizer.conversion import as_json
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_gguf

DAMAGED = r"(?s)zeros in place of weights.*again"
FORMATS = ["llama2.c", "F32", "Q8_0", "safetensors"]
TIED, UNTIED = (random_llama(tiny_shape(hidden=96, max_context=8, tied=tied)) for tied in (True, False))
ROPE_BYTES = 8 * 8 * 4  # which end a tied llama2.c file, and which no reader uses


def saved(folder, kind, llama):
    write_llama2c_tokenizer(folder / "tokenizer.bin", tiny_tokenizer())
    if kind == "llama2.c":
        llama2c.write_model(folder / "m.bin", llama)
        return folder / "m.bin"
    if kind == "safetensors":
        hugging_face.write_model(folder, llama, as_json(tiny_tokenizer()))
        return folder / "model.safetensors"
    return write_gguf(folder / "m.gguf", llama, tiny_tokenizer(), kind)


def zero(path, start, count):
    data = bytearray(path.read_bytes())
    data[start : start + count or None] = bytes(count)
    path.write_bytes(data)


@pytest.mark.parametrize("count", [ROPE_BYTES + 44, 1024, 4096, 30_000])
@pytest.mark.parametrize("llama", [TIED, UNTIED], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_zeroed_tail_is_refused(tmp_path, kind, llama, count):
    zero(path := saved(tmp_path, kind, llama), -count, count)
    with pytest.raises(UserError, match=DAMAGED):
        load_model(path)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_zeroed_stretch_is_refused(tmp_path, kind):
    path = saved(tmp_path, kind, TIED)
    zero(path, path.stat().st_size // 8 * 4 + 20, 12_000)
    with pytest.raises(UserError, match=DAMAGED):
        load_model(path)


def test_a_published_int8_file_with_a_zeroed_tail_is_refused(tmp_path, test_data):
    folder = test_data / "test-only" / "stories3M-q80"
    (path := tmp_path / "m.bin").write_bytes((folder / "stories3M-q80.bin").read_bytes())
    zero(path, -512, 512)
    with pytest.raises(UserError, match=DAMAGED):
        load_model(path, folder / "tok4096.bin")


def test_a_tokenizer_with_a_zeroed_tail_is_refused(tmp_path):
    path = saved(tmp_path, "llama2.c", TIED)
    zero(tmp_path / "tokenizer.bin", -1, 1)
    with pytest.raises(UserError, match="damaged tokenizer"):
        load_model(path)


@pytest.mark.parametrize("kind", ["F32", "safetensors"])
def test_pruning_padding_and_a_new_block_are_no_damage(tmp_path, kind):
    first, second = UNTIED.blocks
    sparse = first.gate * (np.random.default_rng(0).random(first.gate.shape) < 0.2)
    kept = (np.arange(96) < 10) | (np.arange(96) > 60)
    pruned = replace(first, gate=sparse * kept[:, None], up=first.up * kept[:, None], down=first.down * kept)
    padded = {name: np.pad(getattr(UNTIED, name), ((0, 32), (0, 0))) for name in ("embedding", "classifier")}
    blocks = (pruned, replace(second, o=0 * second.o, down=0 * second.down))
    llama = replace(UNTIED, shape=replace(UNTIED.shape, vocabulary=352), blocks=blocks, **padded)
    path = saved(tmp_path, kind, llama)
    assert load_model(path, tmp_path / "tokenizer.bin").llama.shape == llama.shape
