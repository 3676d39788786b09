import gzip
import pickle
import struct
from dataclasses import astuple

import numpy as np
import pytest
import safetensors.numpy

from espflock.errors import UserError
from espflock.models.catalog import load_model
from espflock.models.formats import llama2c
from espflock.models.formats.tokenizer_files import read_tokenizer, write_llama2c_tokenizer
from espflock.models.llama import Shape
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_tiny_model


def header(dim=32, hidden=48, layers=2, heads=4, kv_heads=2, vocabulary=320, context=128):
    return struct.pack("<7i", dim, hidden, layers, heads, kv_heads, vocabulary, context)


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path)


@pytest.fixture
def tokenizer(model):
    return model.with_name("tokenizer.bin")


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_comes_back(tmp_path, tied):
    written = random_llama(tiny_shape(tied=tied, hidden=45))
    llama2c.write_model(tmp_path / "m.bin", written)
    read = llama2c.read_model(tmp_path / "m.bin")
    np.testing.assert_equal(astuple(read), astuple(written))
    assert (read.classifier is read.embedding) == tied


def test_an_untied_head_is_last_in_the_file(tmp_path):
    path = write_tiny_model(tmp_path)
    head = np.arange(320 * 32, dtype="<f4").reshape(320, 32)
    path.write_bytes(header(vocabulary=-320) + path.read_bytes()[28:] + head.tobytes())
    np.testing.assert_array_equal(llama2c.read_model(path).classifier, head)


def test_the_shape_of_stories260k(stories260k):
    assert llama2c.open_checkpoint(stories260k).shape == Shape(64, 172, 5, 8, 4, 8, 512, 512, tied=True)


def test_a_shape_that_the_header_cannot_hold_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="cannot describe"):
        llama2c.write_model(tmp_path / "m.bin", random_llama(tiny_shape(rope_base=500.0)))


BAD_MODELS = {
    "is empty": b"",
    "old GGML format": b"tjgg\x03\0\0\0" + bytes(99),
    "version 3": b"24ka\x03\0\0\0" + header() + bytes(999),
    "groups of 0": b"24ka\x02\0\0\0" + header() + bytes(999),
    "groups of 7": b"24ka\x02\0\0\0" + header() + b"\1\7" + bytes(999),
    "is truncated: it has 1,035 bytes": b"24ka\x01\0\0\0" + header() + bytes(999),
    "a safetensors file": safetensors.numpy.save({"weight": np.zeros(9)}),
    "a zip archive or a PyTorch checkpoint": b"PK\x03\x04" + bytes(99),
    "a Python pickle": pickle.dumps({"weight": [0.5] * 9}, protocol=2),
    "a gzip archive": gzip.compress(header()),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "a web page": b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>",
    "a tokenizer, not a model": b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02" + bytes(99),
    "it holds text": b"Ship log, day one. We left Mars at dawn.\n",
    "ends after 10 bytes": header()[:10],
    "width 0": bytes(999),
    "-1 layers": header(layers=-1),
    "1000000 layers": header(layers=10**6),
    "vocabulary 2147483648": header(vocabulary=-(2**31)),
    "into 5 heads": header(heads=5),
    "heads of even size": header(dim=12),
    "cannot share 3 KV heads": header(kv_heads=3),
    "is truncated: it has 28 bytes": header(dim=2**24, hidden=2**24, layers=1000),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_named_with_a_cure(tmp_path, cause):
    path = tmp_path / "model.bin"
    path.write_bytes(BAD_MODELS[cause])
    with pytest.raises(UserError, match=cause) as refusal:
        load_model(path)
    first_line, cure = str(refusal.value).splitlines()
    assert str(path) in first_line
    assert cure


def test_a_width_that_begins_like_a_pickle_is_a_model(tmp_path):
    shape = tiny_shape(dim=0x0280, layers=1)
    assert llama2c.open_checkpoint(write_tiny_model(tmp_path, shape)).shape == shape


@pytest.mark.parametrize(("change", "cause"), [(-1, "is truncated"), (1, "is too long")])
def test_the_length_must_be_exact(model, change, cause):
    data = model.read_bytes()
    model.write_bytes((data + b"\0")[: len(data) + change])
    with pytest.raises(UserError, match=f"{cause}: it has {len(data) + change:,} bytes.* {len(data):,}"):
        llama2c.open_checkpoint(model)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_must_be_finite(model, value):
    llama = random_llama()
    llama.blocks[1].down[3, 4] = value
    llama2c.write_model(model, llama)
    with pytest.raises(UserError, match=r"NaN or infinite values in its `layers.1.down` weights"):
        llama2c.read_model(model)


def test_swapped_files_are_named(model, tokenizer):
    with pytest.raises(UserError, match="is a tokenizer, not a model"):
        load_model(tokenizer)
    with pytest.raises(UserError, match="is not a tokenizer"):
        read_tokenizer(model)


def test_a_tokenizer_comes_back(tokenizer):
    read, written = read_tokenizer(tokenizer), tiny_tokenizer()
    assert (read.pieces, read.scores) == (written.pieces, written.scores)


def test_a_published_tokenizer_is_written_back_byte_for_byte(stories260k, tmp_path):
    published = stories260k.with_name("tok512.bin")
    write_llama2c_tokenizer(tmp_path / "t.bin", read_tokenizer(published))
    assert (tmp_path / "t.bin").read_bytes() == published.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:-5],
        lambda data: data[:-1] + b"\xff",
        lambda data: data + bytes(8),
        lambda data: data + struct.pack("<fI", np.nan, 1) + b"x",
        lambda data: data + struct.pack("<fI", 0, 2**32 - 1),
    ],
)
def test_a_damaged_tokenizer_is_refused(tokenizer, damage):
    tokenizer.write_bytes(damage(tokenizer.read_bytes()))
    with pytest.raises(UserError, match="truncated or damaged"):
        read_tokenizer(tokenizer)


def test_without_byte_pieces_a_run_of_strange_characters_is_one_unknown(tokenizer):
    write_llama2c_tokenizer(tokenizer, ScoredTokenizer([*RESERVED_PIECES[:3], " ", "a"], [0.0] * 5))
    assert read_tokenizer(tokenizer).encode("a日本a") == [1, 3, 4, 0, 4]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("version", [1, 2])
def test_versions_1_and_2(tmp_path, version, tied):
    """Laid out as llama2.c's export.py does it. Rows of 44 do not end where a group does."""
    llama = random_llama(tiny_shape(tied=tied, hidden=44))

    def of_all_layers(*names):
        return [getattr(block, name) for name in names for block in llama.blocks]

    data = b"24ka" + struct.pack("<i", version) + header(hidden=44) + bytes([tied])
    data = (data + struct.pack("<i", 16) * (version == 2)).ljust(256, b"\0")
    data += np.concatenate([*of_all_layers("attention_gain", "feedforward_gain"), llama.final_gain]).tobytes()
    matrices = [llama.embedding, *of_all_layers("q", "k", "v", "o", "gate", "down", "up")]
    for matrix in matrices + [llama.classifier] * (not tied):
        groups = matrix.reshape(-1, 16)
        if version == 2:
            scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
            whole = np.rint(groups / scales).astype(np.int8)
            groups[...] = whole * scales
        data += whole.tobytes() + scales.tobytes() if version == 2 else groups.tobytes()
    (tmp_path / "m.bin").write_bytes(data)
    np.testing.assert_equal(astuple(llama2c.read_model(tmp_path / "m.bin")), astuple(llama))
