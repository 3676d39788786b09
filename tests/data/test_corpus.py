import hashlib
import json
import random
import re
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espflock.data import corpus, encoding
from espflock.data.corpus import Window, read_corpus
from espflock.data.shuffling import shuffled
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.models.catalog import load_model

START, END = 1, 2


class CodePoints:
    end, unknown, chat = END, None, None

    def encode(self, text):
        return [START, *map(ord, text)]

    def decode(self, tokens):
        return "".join(map(chr, tokens[1:]))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "log.txt"

    def save_and_read(lines, context=64, tokenizer=None):
        path.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines), "utf-8")
        return read_corpus(path, tokenizer or CodePoints(), context)

    return save_and_read


@pytest.fixture(scope="module")
def tokenizer():
    return load_model("fables-mini").tokenizer


def joined(windows):
    return [windows[0].tokens[0], *(token for window in windows for token in window.tokens[1:])]


def texts(windows):
    return [bytes(window.tokens).strip(b"\1\2").decode() for window in windows]


def test_each_line_begins_a_window_and_a_long_one_goes_on(read):
    a, b, c, d = b"abcd"
    expected = [[START, a, b, END], [START, a, b, c], [c, END], [START, a, b, c], [c, d, END]]
    assert list(read(["ab", "abc", "abcd"], 3)) == list(map(Window, expected))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text("?=", max_size=5), st.text("abc", min_size=1, max_size=30)), min_size=1),
    st.integers(36, 40),
)
def test_every_token_of_a_completion_and_none_of_a_prompt_is_a_target_once(read, pairs, context):
    windows = read([{"prompt": p, "completion": c, "weight": 3} for p, c in pairs], context)
    assert all(len(each.tokens) <= context + 1 and each.targets >= 1 and each.weight == 3 for each in windows)
    targets = [token for window in windows for token in window.tokens[1 + window.unscored :]]
    assert targets == [token for _, completion in pairs for token in [*completion.encode(), END]]
    assert windows.targets == len(targets)
    assert windows.positions == len(targets) + sum(len(prompt) for prompt, _ in pairs)


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("She said", " the end"),
        ("She said ", "the end"),
        ("She said th", "e end"),
        ("Wind?\n", "Fair"),
        ("é", "é"),
    ],
)
def test_a_prompt_has_the_ids_that_generate_gives_it(read, tokenizer, prompt, completion):
    records = [{"prompt": prompt, "completion": completion}, {"prompt": "a", "completion": " b"}]
    window, _ = read(records, tokenizer=tokenizer)
    assert window.tokens[: window.unscored + 1] == tokenizer.encode(prompt)
    assert tokenizer.decode(window.tokens) == prompt + completion
    if completion.startswith(" "):
        assert window.tokens[:-1] == tokenizer.encode(prompt + completion)


@pytest.mark.parametrize("long", ["prompt", "completion"])
def test_pairs_that_do_not_fit_are_refused_by_the_longest(read, long):
    records = [{"prompt": "?", "completion": "c", long: "=" * length} for length in (6, 7, 20, 9)]
    with pytest.raises(UserError, match=r"(?s)line 3: .* have 22 tokens.*longest of 3.*--context 22,"):
        read(records, 8)
    with pytest.raises(UserError, match="--context 22,"):
        read(records, 21)
    assert len(read(records, 22)) == 4


@pytest.mark.parametrize("space", [" ", "   ", ""])
def test_a_long_line_read_in_pieces_has_the_ids_of_the_whole(read, tokenizer, monkeypatch, space):
    monkeypatch.setattr(encoding, "_PIECE", 200)
    line = space.join(SHIP_LOG.read_text().split()[:600])
    assert joined(read([line], tokenizer=tokenizer)) == [*tokenizer.encode(line), tokenizer.end]


def test_pieces_end_where_tokens_do_when_a_token_ends_in_its_space(read, monkeypatch):
    class Words(CodePoints):
        def decode(self, tokens):
            return "a word"

        def encode(self, text):
            return [START, *(zlib.crc32(word.encode()) for word in re.findall("[^ ]* |[^ ]+", text))]

    monkeypatch.setattr(encoding, "_PIECE", 200)
    line = " ".join(["a", "be", "sea"] * 300)
    assert joined(read([line], tokenizer=Words())) == [*Words().encode(line), END]


@pytest.mark.parametrize("between", [" ", "\n"])
def test_a_token_takes_a_few_bytes(tmp_path, between):
    (tmp_path / "a.txt").write_text(
        between.join(["Wind and rain all day, and a heavy sea from the west."] * 6000)
    )
    tracemalloc.start()
    try:
        windows = read_corpus(tmp_path / "a.txt", CodePoints(), 64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7.5 * windows.targets  # a list of integers takes 8 for the smallest, and 40 for others


def test_the_hash_covers_ids_masks_and_weights_and_not_the_format(read):
    kinds = ["ab", "ac", {"prompt": "a", "completion": "b"}, {"text": "ab", "weight": 2}]
    assert len({read([kind]).sha256 for kind in kinds}) == 4
    assert read([{"text": "ab"}]).sha256 == read(["ab"]).sha256 == read(["c", "ab"])[1:].sha256


def test_the_shuffle_is_the_order_of_the_hashes():
    by_hash = sorted(range(500), key=lambda index: hashlib.sha256(f"('a', 7, {index})".encode()).digest())
    assert shuffled(500, "a", 7) == by_hash


def test_a_tenth_of_the_examples_is_held_out_whole_by_the_seed(read):
    windows = read([chr(48 + line) * 10 for line in range(40)], 4)
    training, held_out = windows.hold_out(5)
    chosen = sorted(shuffled(40, "held out", 5)[:4])
    assert list(held_out) == [windows[3 * line + part] for line in chosen for part in range(3)]
    assert list(training) == [window for window in windows if window not in held_out]


def test_one_long_line_gives_up_windows_and_a_large_text_a_bounded_part(read):
    assert list(map(len, read(["abcdefghijklmnopqrs"], 4).hold_out(0))) == [4, 1]
    assert read([f"{line:063}" for line in range(1000)]).hold_out(0)[1].targets == 2048


@pytest.mark.parametrize("seed", range(5))
def test_nothing_held_out_has_a_copy_in_training(read, seed):
    lines = [f"line {number}" for number in range(30)]
    training, held_out = map(texts, read(random.Random(seed).sample(lines * 3, 90)).hold_out(seed))
    assert len(set(held_out)) == len(held_out) == 3
    assert sorted(training) == sorted([line for line in lines if line not in held_out] * 3)
    training, held_out = map(texts, read(lines + ["common"] * 500).hold_out(seed))
    assert len(held_out) == 3 and training.count("common") == 500


def test_given_held_out_text_is_taken_from_training(read):
    windows = read(["a", "b", "a", "c"])
    assert texts(windows.without(read(["a", "z"]))) == ["b", "c"]
    assert not windows.without(windows)


@pytest.mark.parametrize("lines", [["a"], ["a"] * 20])
def test_one_short_example_cannot_be_split(read, lines):
    with pytest.raises(UserError, match="give --val"):
        read(lines).hold_out(0)


@pytest.mark.parametrize("lines", [[], ["\ufeff \r", "\t"], ["[", "]"], [{"text": "a", "weight": 0}]])
def test_no_text_is_refused(read, lines):
    with pytest.raises(UserError, match=r"log\.txt holds no text"):
        read(lines)


def test_limits(read, monkeypatch):
    with pytest.raises(UserError, match="context of 0"):
        read(["a"], 0)
    monkeypatch.setattr(corpus, "MAX_EXAMPLES", 2)
    assert len(read(["a", "b"])) == 2
    with pytest.raises(UserError, match="limit of 2 examples"):
        read(["a", "b", "c"])


def test_only_so_many_pairs_are_held_out_and_the_rest_are_learned(read):
    pairs = read([{"prompt": f"{number}=", "completion": "a"} for number in range(200)])
    assert [len(part) for part in pairs.hold_out(0, most_pairs=7)] == [193, 7]
    assert len(read([f"line {number}" for number in range(200)]).hold_out(0, most_pairs=7)[1]) == 20
