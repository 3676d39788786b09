"""Plain text: an example is a line, or a paragraph of hard-wrapped prose."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from espflock.errors import UserError

# Files joined end to end have a byte-order mark at the start of each; a saved serial log has colour codes.
_INVISIBLE = re.compile(r"[\ufeff\x1a]|\x1b\[[0-9;]*m")
_NO_BREAK_SPACE = re.compile(r"[\xa0\u202f]")
_LINE_END = re.compile(r"\r+\n?")
_SEPARATOR = "<|endoftext|>"  # a line between the stories of TinyStories and its like

_SAMPLE_LINES = 400
_FEWEST_BREAKS = 5
_WRAP_WIDTHS = range(50, 133)
_RAGGED = 8  # columns; fmt and typists break a line before they must
_SENTENCE_END = re.compile(r"[a-z][.!?]\W? +\W?[A-Z]")


def clean(text: str) -> str:
    """As it looks in an editor: the same however it was saved."""
    text = _NO_BREAK_SPACE.sub(" ", _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFC", _LINE_END.sub("\n", text))


def paragraphs(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line."""
    tidy = (
        (number, "" if part == _SEPARATOR else part)
        for number, line in lines
        for part in map(str.rstrip, clean(line).splitlines())
    )
    sample = list(itertools.islice(tidy, _SAMPLE_LINES))
    wrapped = _is_wrapped(path, sample)
    for has_text, group in itertools.groupby(itertools.chain(sample, tidy), lambda line: bool(line[1])):
        if has_text and wrapped:
            number, first = next(group)
            yield number, " ".join([first, *(line.lstrip() for _, line in group)])
        elif has_text:
            yield from group


def _is_wrapped(path: Path, sample: Sequence[tuple[int, str]]) -> bool:
    """True of lines that fill one width, hold sentences, and stop in the middle of them."""
    filled = [(index, line) for index, (_, line) in enumerate(sample) if line]
    if len(filled) <= _FEWEST_BREAKS:
        return False
    width = sorted(len(line) for _, line in filled)[len(filled) * 19 // 20]
    if width not in _WRAP_WIDTHS:
        return False
    breaks = [
        (index, following)
        for (index, line), (following, rest) in itertools.pairwise(filled)
        if (line[-1].isalpha() or line[-1] in ",;")
        and (word := rest.split()[0])[0].islower()
        and len(line) + len(word) >= width - _RAGGED
    ]
    sentences = sum(bool(_SENTENCE_END.search(line)) for _, line in filled)
    full = sum(len(line) >= width - 2 * _RAGGED for _, line in filled)
    if len(breaks) < max(_FEWEST_BREAKS, full / 4) or sentences < full / 20:
        return False
    before_gaps = [line for (index, line), (after, _) in itertools.pairwise(filled) if after > index + 1]
    gaps_end_sentences = 3 * sum(not line[-1].isalnum() for line in before_gaps) > len(before_gaps)
    if gaps_end_sentences and 2 * sum(following == index + 1 for index, following in breaks) > len(breaks):
        return True
    raise UserError(
        f"{path}, line {sample[breaks[0][0]][0]}: this is prose wrapped at about {width} columns, "
        "and blank lines do not show where its paragraphs end.\n"
        "Put a blank line between paragraphs and nowhere else. If each line is an example, use JSONL."
    )
