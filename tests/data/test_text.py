import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from espflock.data.text import MAX_TEXT_BYTES, read_lines, read_windows
from espflock.errors import UserError

CLEAN = "Day one.\n  Zoë's café.\n"


class CodePoints:
    start = 1

    def encode(self, text):
        return [self.start, *map(ord, text)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "log.txt"

    def save(data):
        path.write_bytes(data)
        return path

    return save


def test_each_line_begins_a_window_and_a_long_one_goes_on(saved):
    a, b, c, d = b"abcd"
    assert read_windows(saved(b"a\nab\nabc\nabcd"), CodePoints(), 3) == [
        [1, a, 1],
        [1, a, b, 1],
        [1, a, b, c],
        [c, 1],
        [1, a, b, c],
        [c, d, 1],
    ]


@given(st.lists(st.text("abc", min_size=1, max_size=30), min_size=1), st.integers(1, 12))
def test_every_token_is_a_target_exactly_once(saved, lines, context):
    windows = read_windows(saved("\n".join(lines).encode()), CodePoints(), context)
    assert all(2 <= len(window) <= context + 1 for window in windows)
    targets = [token for window in windows for token in window[1:]]
    assert targets == [token for line in lines for token in [*line.encode(), 1]]
    assert [token for window in windows for token in window[:-1]] == [1, *targets[:-1]]


VARIANTS = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "converted twice": CLEAN.replace("\n", "\r\r\n"),
    "Unicode line ends": CLEAN.replace("\n", "\u2028"),
    "joined files": "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n\t\xa0\n"),
    "trailing white space": CLEAN.replace("\n", " \t\n"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "colour codes": "\x1b[0;32m" + CLEAN.replace("\n", " \x1b[0m\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_gives_the_clean_lines(saved, variant):
    assert read_lines(saved(VARIANTS[variant].encode())) == ["Day one.", "  Zoë's café."]


def test_symbols_are_kept(saved):
    line = "95 ℃,\t1 ㎡, 👩\u200d🔬 <b>[red]"
    assert read_lines(saved(line.encode())) == [line]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no text"),
        ("\ufeff \r\n\t\n".encode(), "holds no text"),
        (CLEAN.encode("cp1252"), "not UTF-8: it has the byte 0xEB on line 2"),
        (b"one\r\n\xc9t\xe9", "not UTF-8: it has the byte 0xC9 on line 2"),
        (CLEAN.encode("utf-16"), "is UTF-16"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        ("Day one.".encode("utf-16-le"), "UTF-16 text: it has the byte 0x00 on line 1"),
        (gzip.compress(CLEAN.encode()), "a binary file"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"{\\rtf1\\ansi Day one.}", "an RTF document"),
        (b"PK\x03\x04\x14\0", "a Word or zip file"),
    ],
)
def test_what_is_not_utf8_text_is_refused_with_the_cause(saved, data, cause):
    with pytest.raises(UserError, match=rf"log\.txt .*{cause}"):
        read_lines(saved(data))


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"gone\.txt: No such file"):
        read_lines(tmp_path / "gone.txt")
    with pytest.raises(UserError, match="is a folder"):
        read_lines(tmp_path)


def test_the_size_limit_is_exact(saved):
    assert len(read_lines(saved(b"a" * MAX_TEXT_BYTES))) == 1
    with pytest.raises(UserError, match="limit of 20 MB"):
        read_lines(saved(b"a" * (MAX_TEXT_BYTES + 1)))


def test_a_context_must_hold_a_token(saved):
    with pytest.raises(UserError, match="context of 0"):
        read_windows(saved(b"a"), CodePoints(), 0)
