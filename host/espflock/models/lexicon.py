"""The words that an adapter's training questions and answers had, which tell related requests from others.

A small model answers anything firmly. But an unrelated request has few of the words that went with that
answer in training. `flock.answering` searches the same text on flash; docs/reference/formats.md gives it.
"""

import functools
import itertools
import re
import string
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

ONE = 1 << 15  # a confidence of 1

_HEADER = re.compile(r"#lexicon 1 (\d\d)\n")
_WORD = re.compile("[0-9a-z\xc0-\u1fff\u2070-\U0010ffff]+")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # as on a board
_STEM = 5  # characters, so that most endings do not count
_LONGEST_WORD = 128  # bytes, since a board reads a whole line
_MOST_LINES = 20_000  # about 200 kB of the lead's flash
_MISSED = 0.05  # the share of related questions that may fall below the threshold
_LEAST_LIFT = 0.5  # of a question's stem with an answer's, against chance; a rarer meeting is an accident
_THRESHOLDS = (25, 50)  # in percent. The highest leaves room for a few words that the data never had.


@dataclass(frozen=True)
class Lexicon:
    """Raises ValueError for a `text` that is none."""

    text: str = field(repr=False)

    def __post_init__(self) -> None:
        if not _HEADER.match(self.text):
            raise ValueError("not a lexicon")

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], earlier: "Lexicon | None" = None) -> Self:
        """The threshold comes from judging each question by all the other pairs."""
        distinct = sorted(set(pairs))
        counts = _links(distinct) + Counter(2 * sorted(earlier.lines if earlier else ()))
        words = (word for _, answer in distinct for word in answer.encode().split())
        counts.update("=" + word.decode() for word in words if len(word) <= _LONGEST_WORD)
        kept = sorted(counts, key=lambda line: (line[0] != "=", -counts[line], line))[:_MOST_LINES]
        repeated = {line for line in kept if counts[line] > 1}
        shares = sorted(_familiarity(repeated, *pair) for pair in distinct) or [0]
        percent = 100 * shares[int(_MISSED * len(shares))] // ONE
        header = f"#lexicon 1 {min(max(percent, _THRESHOLDS[0]), _THRESHOLDS[1])}"
        return cls("".join(line + "\n" for line in (header, *sorted(kept))))

    @functools.cached_property
    def lines(self) -> frozenset[str]:
        return frozenset(self.text.split("\n")[1:-1])

    @functools.cached_property
    def answer_words(self) -> frozenset[bytes]:
        return frozenset(line[1:].encode() for line in self.lines if line[0] == "=")

    @property
    def threshold(self) -> float:
        """The confidence below which an answer is unsure, unless the owner names another."""
        return int(self.text.split(maxsplit=3)[2]) / 100

    def familiarity(self, question: str, answer: str) -> int:
        return _familiarity(self.lines, question, answer)


def _stems(text: str) -> list[str]:
    return [word[:_STEM] for word in _WORD.findall(text.translate(_LOWER))]


def _links(pairs: Sequence[tuple[str, str]]) -> Counter[str]:
    """In how many pairs a stem of the answer meets one of the question, by their line."""
    asked, answered, met = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    for question, answer in pairs:
        asked.update(of_question := set(_stems(question)))
        answered.update(of_answer := set(_stems(answer)))
        met.update(itertools.product(of_answer, of_question))
    least = _LEAST_LIFT / max(len(pairs), 1)
    return Counter(
        {f"{a} {q}": count for (a, q), count in met.items() if count >= least * answered[a] * asked[q]}
    )


def _familiarity(lines: Container[str], question: str, answer: str) -> int:
    """The share of the question's stems, by length, that went with a stem of the answer. In Q15."""
    asked, answered = _stems(question), set(_stems(answer))
    known = sum(len(stem) for stem in asked if any(f"{each} {stem}" in lines for each in answered))
    return known * ONE // max(sum(map(len, asked)), 1)
