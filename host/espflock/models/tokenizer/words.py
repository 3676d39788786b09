"""How byte-level tokenizers cut a text into words, and the table of characters by which a board does so."""

import functools
import sys
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Regex, pre_tokenizers

DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace("{1,3}", "")

_DIGITS_IN_A_WORD = {GPT2_WORDS: 0, LLAMA3_WORDS: 3, QWEN2_WORDS: 1}  # as `flock.words` tells them apart
_LIBRARYS_DIGITS = "Digits"  # which may know a later Unicode than its regular expressions do
_KINDS = {r"\p{L}": 1, DIGIT: 2, r"\s": 3}
_ALONE, _CHANGES, _JOINS, _OPEN = 4, 8, 16, 32  # as in `flock.words`
_PAGE = 256  # characters
_ASSIGNED = (*range(0xD800), *range(0xE000, 0x40000))  # later planes have no letter, number, space or mark


class Cutting(NamedTuple):
    digits: int  # the most in a word; 0 for GPT-2's expression
    alone: str | None  # what makes each digit a word before that applies


def cutting_of(pre_tokenizer: dict[str, Any] | None) -> Cutting | None:
    """From its settings in a tokenizer.json. None if a board cannot cut so."""
    steps: list[str] = []
    *first, last = (pre_tokenizer or {}).get("pretokenizers") or [pre_tokenizer]
    for step in first:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                steps.append(_LIBRARYS_DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case _:
                return None
    if not last or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    match steps + [GPT2_WORDS] * last["use_regex"]:
        case [words] if words in _DIGITS_IN_A_WORD:
            return Cutting(_DIGITS_IN_A_WORD[words], None)
        case [alone, words] if words in _DIGITS_IN_A_WORD and alone in (DIGIT, _LIBRARYS_DIGITS):
            return Cutting(_DIGITS_IN_A_WORD[words], alone)
    return None


def character_table(alone: str | None, composes: bool) -> bytes:
    """Each page of characters as runs of one class. docs/reference/formats.md gives the layout."""
    classes = np.zeros(sys.maxunicode + 1, np.uint16)
    for pattern, bits in (*_KINDS.items(), *[(alone, _ALONE)] * bool(alone)):
        classes[_matching(pattern)] |= bits
    if composes:
        classes |= _composing()
    begins = np.diff(classes, prepend=classes[:1]) != 0
    begins[::_PAGE] = True
    starts = np.flatnonzero(begins)
    runs = np.stack([starts % _PAGE, classes[starts] & 255, classes[starts] >> 8], axis=1)
    pages = np.searchsorted(starts, np.arange(0, len(classes) + 1, _PAGE))
    return pages.astype("<u2").tobytes() + runs.astype(np.uint8).tobytes()


@functools.cache
def _matching(pattern: str) -> list[int]:
    """The library itself is asked, since its version of Unicode decides. U+0000 matches none."""
    is_digits = pattern == _LIBRARYS_DIGITS
    cut = pre_tokenizers.Digits() if is_digits else pre_tokenizers.Split(Regex(pattern + "+"), "isolated")
    runs = cut.pre_tokenize_str("".join(map(chr, _ASSIGNED)))
    return [ord(character) for run, _ in runs[1::2] for character in run]


@functools.cache
def _composing() -> np.ndarray:
    """What NFC may do to each character, with its combining class."""
    classes = np.zeros(sys.maxunicode + 1, np.uint16)
    for code in _ASSIGNED:
        character = chr(code)
        if combining := unicodedata.combining(character):
            classes[code] |= combining << 8
        if not unicodedata.is_normalized("NFC", character):
            classes[code] |= _CHANGES
        elif len(parts := unicodedata.normalize("NFD", character)) > 1:
            classes[[code, ord(parts[0])]] |= _OPEN
            classes[list(map(ord, parts[1:]))] |= _JOINS
    return classes
