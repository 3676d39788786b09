"""A board's byte-level tokenizer gives the ids of `tokenizers`."""

import json
import os
import random
import unicodedata

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from espflock.errors import UserError
from espflock.models.catalog import open_checkpoint
from espflock.models.tokenizer import Marks
from espflock.models.tokenizer.conversion import board_file
from espflock.models.tokenizer.libraries import JsonTokenizer
from tests.byte_level import ADDED, MIXED, SPECIAL, byte_level
from tests.micropython import run_with_firmware

PARTS = [
    *MIXED.split(" "),
    *ADDED,
    *SPECIAL,
    *"     '''\n\r\t\v\f\x1c\x85\xa0\u1680\u2003\u2028\u200b\u3000\0\x7f.,-<\u017f\u212a\u00df",
    *(
        "'s",
        "'S",
        "'t",
        "'re",
        "'Ve",
        "'m",
        "'ll",
        "'LL",
        "'d",
        "'r",
        "the",
        " the",
        "Ship",
        "7",
        "2031",
        "\r\n",
    ),
]
ENCODE = """
import json
from flock.byte_pairs import BytePairs
vocabulary = BytePairs("tables")
for line in open("texts", "rb"):
    try:
        print(list(vocabulary.encode(json.loads(line))))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


def varied_texts(count, seed=0):
    rng = random.Random(seed)

    def part():
        if rng.random() < 0.8:
            return rng.choice(PARTS)
        code = rng.randrange(rng.choice((0x80, 0x500, 0x3400, 0xD800, 0x20000, 0x110000)))
        return "" if 0xD800 <= code < 0xE000 else chr(code) * rng.choice((1, 1, 2, 4))

    return ["", MIXED, *("".join(part() for _ in range(rng.randrange(1, 9))) for _ in range(count))]


def on_the_board(interpreter, folder, tokenizer, texts):
    """Each text's ids, or why it has none."""
    (folder / "tables").write_bytes(board_file(tokenizer, tokenizer.size + 2))
    (folder / "texts").write_bytes("\n".join(json.dumps(text, ensure_ascii=False) for text in texts).encode())
    return list(map(json.loads, run_with_firmware(interpreter, folder, ENCODE).splitlines()))


def check(interpreter, folder, tokenizer, texts):
    """Gives the number of texts that the board refuses."""
    refused = 0
    for text, found in zip(texts, on_the_board(interpreter, folder, tokenizer, texts), strict=True):
        expected = tokenizer.library.encode(text, add_special_tokens=False).ids
        if isinstance(found, list):
            assert found == expected, ascii(text)
        else:
            assert "cannot compose" in found or b"".join(map(tokenizer.spelling, expected)) != text.encode()
            refused += 1
    return refused


def wrapped(library):
    return JsonTokenizer(library, Marks(0))


@pytest.mark.parametrize("kind", ["gpt2", "smollm", "llama3", "qwen"])
def test_varied_texts_get_the_ids_of_the_library(micropython, tmp_path, kind):
    texts = varied_texts(1000)
    changed = sum(not unicodedata.is_normalized("NFC", text) for text in texts) if kind == "qwen" else 0
    assert changed <= check(micropython, tmp_path, wrapped(byte_level(kind)), texts) <= 1.5 * changed


@pytest.mark.long
@pytest.mark.skipif(
    not os.environ.get("ESPFLOCK_TEST_TRANSFORMERS"), reason="needs ESPFLOCK_TEST_TRANSFORMERS=1"
)
def test_the_tokenizer_of_smollm2(micropython32, tmp_path):
    """It lacks some bytes, which the library drops."""
    tokenizer = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer(None)
    assert 0 < check(micropython32, tmp_path, tokenizer, varied_texts(3000)) < 400


def test_a_token_comes_only_from_its_own_merge_or_a_whole_word(micropython32, tmp_path):
    vocabulary = {
        piece: token for token, piece in enumerate(["<s>", *"abcd", "bc", "ab", "cd", "abc", "abcd"])
    }
    merges = [("b", "c"), ("a", "b"), ("c", "d"), ("ab", "c"), ("ab", "cd")]
    for whole_words, ids in ((False, [1, 5]), (True, [8])):
        library = byte_level("gpt2")
        library.model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=whole_words)
        settings = json.loads(library.to_str()) | {"added_tokens": []}
        tokenizer = wrapped(tokenizers.Tokenizer.from_str(json.dumps(settings)))
        assert tokenizer.encode("abc")[1:] == ids
        assert not check(micropython32, tmp_path, tokenizer, ["abc", "abcd", "abcabcd", "abdcd"])


def test_what_a_board_cannot_encode_is_refused_by_name(micropython32, tmp_path):
    texts = ["e\u0301", "\u212b", "\u1100\u1161", "x\u0316\u0334", "a" * 1025, "\n " * 600 + "a", "a" * 1024]
    *refusals, longest = on_the_board(micropython32, tmp_path, wrapped(byte_level("qwen")), texts)
    causes = ["U+0301", "U+212B", "U+1161", "U+0334", "no word of over 1024 bytes", "no word of over"]
    assert all(cause in refusal for cause, refusal in zip(causes, refusals, strict=True))
    assert longest == byte_level("qwen").encode(texts[-1]).ids


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("normalizer", normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), '"add_prefix_space": true'),
        ("pre_tokenizer", pre_tokenizers.Split(Regex("a+"), "isolated"), r'"Regex": "a\+"'),
        ("pre_tokenizer", None, "cuts words otherwise"),
        ("added", AddedToken("[x]", lstrip=True), r"'\[x\]' has `lstrip`"),
    ],
)
def test_a_tokenizer_that_a_board_cannot_match_is_refused_by_name(part, value, cause):
    library = byte_level("gpt2")
    library.add_tokens([value]) if part == "added" else setattr(library, part, value)
    with pytest.raises(UserError, match=cause):
        board_file(wrapped(library), 2000)


def test_it_takes_little_heap_gives_the_links_turns_and_decodes_whole_characters(micropython32, tmp_path):
    tokenizer = wrapped(byte_level("qwen"))
    (tmp_path / "tables").write_bytes(board_file(tokenizer, tokenizer.size))
    script = f"""
import gc, flock.vocabulary
def used():
    gc.collect()
    return gc.mem_alloc()
class Counted:
    reads = most = heap = 0
    def __init__(self, file):
        self.seek, self.own = file.seek, file.read
    def read(self, size):
        self.reads += 1
        return self.own(size)
    def pause(self):
        self.most, self.reads = max(self.most, self.reads), 0
        self.heap = max(self.heap, used() - before)
text, before = {MIXED!a} + "ab" * 50, used()
from flock.byte_pairs import BytePairs
vocabulary = BytePairs("tables")
vocabulary.file = vocabulary.words.file = file = Counted(vocabulary.file)
vocabulary.pause = file.pause
tokens = vocabulary.encode(text)
print((file.heap, file.most, "".join(vocabulary.decode(token, False) for token in tokens) == text))
"""
    heap, reads, is_whole = eval(run_with_firmware(micropython32, tmp_path, script))
    assert heap < 8000 and reads < 50 and is_whole
