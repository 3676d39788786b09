import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.models.formats.tokenizer_files import read_tokenizer
from espflock.models.tokenizer import StreamDecoder
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer
from tests.tiny import tiny_tokenizer

TINY = tiny_tokenizer(1100)


def tokenizer_of(pieces, scores):
    return ScoredTokenizer([*RESERVED_PIECES, *pieces], [0.0] * len(RESERVED_PIECES) + list(scores))


def encode_by_definition(tokenizer, text):
    """Scans the whole text for the best pair, again and again."""
    ids = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    parts = []
    for character in " " + text:
        parts += [character] if character in ids else [f"<0x{byte:02X}>" for byte in character.encode()]
    while True:
        pairs = {at: parts[at] + parts[at + 1] for at in range(len(parts) - 1)}
        known = [at for at, pair in pairs.items() if pair in ids]
        if not known:
            return [1] + [ids[part] for part in parts]
        best = max(known, key=lambda at: tokenizer.scores[ids[pairs[at]]])
        parts[best : best + 2] = [pairs[best]]


@given(
    st.dictionaries(st.text("ab é", min_size=2, max_size=4), st.integers(-3, 0), max_size=25),
    st.booleans(),
    st.text("ab é日", min_size=1, max_size=40),
)
def test_merges_follow_scores_and_ties_go_left(merges, spans_words, text):
    if not spans_words:
        merges = {piece: score for piece, score in merges.items() if " " not in piece.lstrip(" ")}
    tokenizer = tokenizer_of([*"ab é", *merges], [-9] * 4 + list(merges.values()))
    assert tokenizer.encode(text) == encode_by_definition(tokenizer, text)


@pytest.mark.parametrize(
    ("text", "from_run_c"),
    [
        ("", [1]),
        ("Once upon a time", [1, 403, 407, 261, 378]),
        (" lll  “é” 日", [1, 410, 278, 306, 410, 410, 465, 485, 466, 410, 233, 154, 168]),
    ],
)
def test_ids_equal_those_of_llama2c(stories260k, text, from_run_c):
    assert read_tokenizer(stories260k.with_name("tok512.bin")).encode(text) == from_run_c


@given(st.text())
def test_any_text_comes_back(text):
    assert TINY.decode(TINY.encode(text)) == text


def test_text_that_spells_a_reserved_piece_stays_text():
    tokenizer = tokenizer_of([*" \n<s>", "\n<", "s>", "s>\n"], [0] * 8)
    tokens = tokenizer.encode("\n<s>\n")
    assert tokenizer.start not in tokens[1:]
    assert tokenizer.decode(tokens) == "\n<s>\n"


def test_a_command_line_that_is_not_utf8_falls_back_to_its_bytes():
    assert TINY.encode(b"\xe9".decode(errors="surrogateescape"))[-1] == 3 + 0xE9


def test_a_long_line_without_spaces_is_merged():
    text = "ab" * 50_000
    tokens = TINY.encode(text)
    assert [TINY.pieces[token] for token in tokens[1:]] == [" ab"] + ["ab"] * 49_999
    assert TINY.decode(tokens) == text


def test_a_stream_holds_back_part_of_a_character():
    decoder = StreamDecoder(TINY)
    assert [decoder.feed([token]) for token in TINY.encode("a日b")] == ["", "a", "", "", "日", "b"]
    assert decoder.finish() == ""


def test_a_stream_that_stops_inside_a_character_says_so():
    decoder = StreamDecoder(TINY)
    assert decoder.feed(TINY.encode("a日")[:-1]) == "a"
    assert decoder.finish() == "\ufffd"


def test_only_the_space_after_the_start_token_is_dropped():
    start, *word = TINY.encode("ab")
    assert TINY.decode([start, *word, *word]) == "ab ab"
    assert TINY.decode(word) == " ab"


def test_end_tokens_have_no_text_and_a_second_text_has_its_own_line():
    assert TINY.end_tokens == {1, 2}
    assert TINY.decode([*TINY.encode("one"), 2, *TINY.encode("two"), 1]) == "one\ntwo"
