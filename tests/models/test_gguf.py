import struct
from dataclasses import astuple, replace

import numpy as np
import pytest
import tokenizers

from espflock.errors import UserError
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.formats.tokenizer_files import write_llama2c_tokenizer
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_gguf

LLAMA = random_llama(tiny_shape(hidden=64, head_size=16, rope_base=5e5, norm_epsilon=1e-6, tied=False))
TOKENIZER = tiny_tokenizer()
TEXT = "an ape, 12 bats  and 日 <s>\n</s>"


@pytest.fixture
def gguf(tmp_path):
    return lambda llama=LLAMA, **options: write_gguf(tmp_path / "m.gguf", llama, TOKENIZER, **options)


def test_a_model_and_its_tokenizer_come_back(gguf):
    model = load_model(gguf().parent)
    np.testing.assert_equal(astuple(model.llama), astuple(LLAMA))
    assert model.tokenizer.encode(TEXT) == TOKENIZER.encode(TEXT)
    assert (model.tokenizer.start, model.tokenizer.end, model.tokenizer.end_tokens) == (1, 2, {1, 2})


@pytest.mark.parametrize(("kind", "error"), [("F16", 1e-3), ("BF16", 4e-3), ("Q8_0", 0.01), ("Q4_0", 0.12)])
def test_quantised_types(gguf, kind, error):
    read, written = load_model(gguf(kind=kind)).llama.blocks[1].down, LLAMA.blocks[1].down
    assert read.dtype == np.float32
    assert 0 < np.linalg.norm(read - written) / np.linalg.norm(written) < error


def test_a_head_that_equals_the_embedding_is_tied(gguf):
    path = gguf(replace(LLAMA, classifier=LLAMA.embedding))
    assert open_checkpoint(path).shape.tied and load_model(path).llama.shape.tied
    almost = LLAMA.embedding.copy()
    almost[-1, -1] += 1
    assert not open_checkpoint(path := gguf(replace(LLAMA, classifier=almost))).shape.tied
    assert not load_model(path).llama.shape.tied


ROW = np.ones(64, np.float32)
REFUSED = {
    'another architecture .*"gemma"': {"settings": {"general.architecture": "gemma"}},
    "mixture of experts": {"settings": {"llama.expert_count": 8}},
    'RoPE scaling .*"longrope"': {"settings": {"llama.rope.scaling.type": "longrope"}},
    "rope_freqs.* not one number for each pair": {"tensors": {"rope_freqs.weight": ROW}},
    "RoPE on part of each head": {"settings": {"llama.rope.dimension_count": 8}},
    "sliding-window": {"settings": {"llama.attention.sliding_window": 16}},
    "unknown setting .*llama.logit_scale": {"settings": {"llama.logit_scale": 0.5}},
    "a bias .*blk.0.ffn_up.bias": {"tensors": {"blk.0.ffn_up.bias": ROW}},
    "lacks the tensor `blk.1.attn_q.bias": {"tensors": {"blk.0.attn_q.bias": ROW}},
    "factor that is not 1 or more": {"tensors": {"rope_freqs.weight": ROW[:8] * 0}},
    "unknown tensor .*blk.2.attn_norm": {"tensors": {"blk.2.attn_norm.weight": ROW}},
    "lacks the tensor `blk.1.ffn_up": {"tensors": {"blk.1.ffn_up.weight": None}},
    "of size .64,.": {"tensors": {"output_norm.weight": ROW}},
    "NaN": {"tensors": {"output_norm.weight": ROW[:32] * np.nan}},
    "lacks `llama.block_count`": {"settings": {"llama.block_count": None}},
    r"has \[2, 1\] for `llama.attention.head_count_kv`": {
        "settings": {"llama.attention.head_count_kv": [2, 1]}
    },
    "split model": {"settings": {"split.count": 3}},
    "`tokenizer.ggml.model` is bert": {"settings": {"tokenizer.ggml.model": "bert"}},
    "`tokenizer.ggml.pre` is missing": {"settings": {"tokenizer.ggml.model": "gpt2"}},
    "scores` that does not fit": {"settings": {"tokenizer.ggml.scores": [0.0]}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(gguf, cause):
    with pytest.raises(UserError, match=cause):
        load_model(gguf(**REFUSED[cause]))


def test_a_damaged_file_is_refused_at_once(gguf):
    path = gguf()
    data = path.read_bytes()
    count = data.index(b"tokenizer.ggml.scores") + len("tokenizer.ggml.scores") + 8
    endless = data[:count] + struct.pack("<Q", 2**60) + data[count + 8 : count + 4000]
    for damaged in (data[:4], data[:30], data[:2000], data[:-100], endless, b"GGUF\x09" + data[5:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="truncated or damaged"):
            open_checkpoint(path)


def test_a_given_tokenizer_replaces_an_unknown_one(gguf, tmp_path):
    write_llama2c_tokenizer(tmp_path / "t.bin", TOKENIZER)
    model = load_model(gguf(settings={"tokenizer.ggml.model": "bert"}), tmp_path / "t.bin")
    assert model.tokenizer.encode(TEXT) == TOKENIZER.encode(TEXT)


def test_pieces_without_scores_merge_in_the_order_of_their_ids(gguf):
    pieces = [piece.replace(" ", "\u2581") for piece in TOKENIZER.pieces[:-2]] + ["yz", "xy"]
    settings = {"tokenizer.ggml.tokens": pieces, "tokenizer.ggml.scores": [-1000.0] * 320}
    tokenizer = load_model(gguf(settings=settings | {"tokenizer.ggml.add_space_prefix": False})).tokenizer
    assert [tokenizer.spelling(token) for token in tokenizer.encode("xyz")[1:]] == [b"x", b"yz"]


def test_a_user_defined_piece_is_found_before_any_merge(gguf):
    types = [2, 3, 3] + [6] * 256 + [4 if piece == "ab" else 1 for piece in TOKENIZER.pieces[259:]]
    tokenizer = load_model(gguf(settings={"tokenizer.ggml.token_type": types})).tokenizer
    assert [tokenizer.spelling(token) for token in tokenizer.encode("abc")[1:]] == [b"ab", b" c"]


@pytest.mark.parametrize(
    ("pre", "digits"), [("gpt-2", ["1212"]), ("smollm", [*"1212"]), ("llama-bpe", ["12", "1", "2"])]
)
def test_byte_level_tokenizers_cut_words_as_their_name_says(gguf, pre, digits):
    pieces = ["<|end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "12", "1212", "Ġa"]
    settings = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.token_type": [3] + [1] * 259,
        "tokenizer.ggml.merges": ["1 2", "12 12", "Ġ a"],
        "tokenizer.ggml.eos_token_id": 0,
    }
    tokenizer = load_model(gguf(random_llama(tiny_shape(vocabulary=260)), settings=settings)).tokenizer
    assert [pieces[token] for token in tokenizer.encode("1212 a")] == ["<|end|>", *digits, "Ġa"]
    assert tokenizer.decode(tokenizer.encode(f" {TEXT}<|end|>")) == f" {TEXT}<|end|>"
