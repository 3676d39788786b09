import gzip
import textwrap
import unicodedata

import pytest

from espflock.data import files
from espflock.data.examples import read_examples
from espflock.data.notes import Notes
from espflock.demo import SHIP_LOG
from espflock.errors import UserError

CLEAN = "Day one.\n  Zoë's café.\n"


def read_lines(path):
    return [example.text for example in read_examples(path)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "log.txt"

    def save(data):
        path.write_bytes(data)
        return path

    return save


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
    "DOS end mark": CLEAN + "\x1a",
    "story separators": CLEAN.replace("\n", "\n<|endoftext|>\n"),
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
        (CLEAN.encode("cp1252"), "not UTF-8: it has the byte 0xEB on line 2"),
        (b"one\r\n\xc9t\xe9", "not UTF-8: it has the byte 0xC9 on line 2"),
        (CLEAN.encode("utf-16"), "is UTF-16"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        ("Day one.".encode("utf-16-le"), "UTF-16 text: it has the byte 0x00 on line 1"),
        (gzip.compress(CLEAN.encode(), mtime=0), "a binary file"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"{\\rtf1\\ansi Day one.}", "an RTF document"),
        (b"PK\x03\x04\x14\0", "a Word, Excel or zip file"),
    ],
)
def test_what_is_not_utf8_text_is_refused_with_the_cause(saved, data, cause):
    with pytest.raises(UserError, match=rf"log\.txt .*{cause}"):
        read_lines(saved(data))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"gone\.txt: No such file"):
        read_lines(tmp_path / "gone.txt")


PARAGRAPHS = [
    f"It was day {day}. the wind rose, and the crew took in sail. Nobody on board slept much that night. " * 6
    + "All is well."
    for day in range(5)
]


def wrapped(width, between, indent=""):
    lines = (textwrap.fill(paragraph, width, subsequent_indent=indent) for paragraph in PARAGRAPHS)
    return between.join(lines)


@pytest.mark.parametrize(("width", "indent"), [(60, ""), (72, "  "), (80, ""), (120, "")])
def test_wrapped_prose_gives_its_paragraphs(saved, width, indent):
    assert read_lines(saved(wrapped(width, "\n\n", indent).replace("\n", "\r\n").encode())) == PARAGRAPHS


@pytest.mark.parametrize("text", [wrapped(72, "\n"), wrapped(72, "\n").replace("\n", "\n\n")])
def test_wrapped_prose_with_no_sign_of_its_paragraphs_is_refused(saved, text):
    with pytest.raises(UserError, match=r"log\.txt, line \d+: this is prose wrapped at about 7\d columns"):
        read_lines(saved(text.encode()))


@pytest.mark.parametrize(
    "lines",
    [
        SHIP_LOG.read_text().splitlines(),
        [f"sensor {n} reads warm and damp in the north room, and the fan is on" for n in range(40)],
        [f"The tide came in. It went out again on day {n}, as it always does." for n in range(40)],
    ],
)
def test_lines_of_one_length_stay_apart(saved, lines):
    assert read_lines(saved("\n".join(lines).replace("\n", "\n\n", 2).encode())) == lines


def test_a_log_that_looks_like_wrapped_prose_is_never_joined(saved):
    lines = [f"sensor {n} is warm. Fan started in the north room, and the door is shut" for n in range(40)]
    with pytest.raises(UserError, match="use JSONL"):
        read_lines(saved("\n".join(lines).replace("\n", "\n\n", 1).encode()))


def test_a_folder_is_read_in_one_order_without_what_is_not_its_text(tmp_path):
    wanted = ["B.txt", "a/z.md", "a.txt", "code.py", "f.txt", "notes", "e\u0301.txt"]
    others = [
        ".hidden.txt",
        ".git/config",
        "a.txt~",
        "~$a.docx",
        "README.md",
        "desktop.ini",
        "__MACOSX/a.txt",
    ]
    for name in sorted(wanted + others, reverse=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(str(wanted.index(name)) if name in wanted else name)
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path / "a")
    (tmp_path / "link.txt").symlink_to(tmp_path / "f.txt")
    assert read_lines(tmp_path) == list("0123456")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("b.pdf", b"%PDF-1.7\0", "a PDF"), ("b.txt", b"a\0b\0", "UTF-16"), ("b", b"caf\xe9", "not UTF-8")],
)
def test_text_in_a_folder_is_never_passed_over_in_silence(tmp_path, name, data, cause):
    (tmp_path / "a.txt").write_text("Fine.")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name} is .*{cause}"):
        read_lines(tmp_path)


def test_the_size_limit_is_exact_and_covers_a_folder_before_any_of_it_is_read(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES)
    assert files.chosen_files(tmp_path, files.holds_text, Notes(), "") == [tmp_path / "a.txt"]
    (tmp_path / "b.txt").write_text("b")
    with pytest.raises(UserError, match="limit of 50 MB"):
        read_lines(tmp_path)


def test_what_tells_no_size_is_counted_as_it_comes(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        list(files.numbered_lines(saved(b"line\n" * 3)))
