"""Judging a language model by its greedy answers to the questions of pairs.

Scoring a pair gives the likeliest id after each true prefix, so up to the first miss those ids are the greedy
answer. That settles most pairs. The model writes on only where other ids might still spell a right answer.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from espflock.data.corpus import Window
from espflock.data.notes import listed
from espflock.models.llama import Floats
from espflock.models.tokenizer import StreamDecoder, Tokenizer
from espflock.modes.interface import Mode, Prompt, Sampling
from espflock.template import Template

_MOST_SHOWN = 10  # wrong answers, since writing them out is slow
_MOST_ANSWERS = 8  # a prompt with more asks for a kind of text, and not for an answer
_SPARE_TOKENS = 8  # beyond twice the longest right answer
_FIRST_PIECE, _GROWTH = 2, 4  # tokens that are written at a time; the first few rule out most answers
_ALIKE = 0.075  # of a row's usual length. stories260K fails at 0.05, and learns digits that are 0.16 apart.
_MOST_TOKENS = 512  # that are checked, since each takes a pass over the classifier


class _Pair(NamedTuple):
    question: tuple[int, ...]
    targets: Sequence[int]  # the answer and its end token
    first: int  # its first target, among those of all windows


class _Answer(NamedTuple):
    ids: Sequence[int]
    has_ended: bool


class Questions:
    """An answer is right if it ends, and is one of its question's answers but for the space around it.

    The pairs among `others` add further right answers.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        windows: Sequence[Window],
        others: Iterable[Window] = (),
        template: Template | None = None,
    ) -> None:
        self._tokenizer, self._context, self._template = tokenizer, context, template or Template()
        self._greedy = Sampling(0, 0, tuple(tokenizer.end_tokens))
        starts = itertools.accumulate((window.targets for window in windows), initial=0)
        pairs = [_Pair(*halves(each), at) for each, at in zip(windows, starts, strict=False) if each.unscored]
        # By question: each right answer, and its length in tokens.
        self._right: dict[tuple[int, ...], dict[str, int]] = {pair.question: {} for pair in pairs}
        for question, targets in map(halves, itertools.chain(windows, others) if pairs else ()):
            if question in self._right:
                self._right[question][self._text(targets[:-1])] = len(targets)
        self._pairs = [pair for pair in pairs if len(self._right[pair.question]) <= _MOST_ANSWERS]

    def __len__(self) -> int:
        return len(self._pairs)

    def judge(self, mode: Mode, tops: Sequence[int]) -> tuple[float, list[int]]:
        """The share of right answers, and the numbers of some wrong ones. `tops` are the windows' scores."""
        wrong, most = [], _FIRST_PIECE
        answers = {number: self._beginning(pair, tops) for number, pair in enumerate(self._pairs)}
        while answers:
            undecided = {}
            for number, answer in answers.items():
                if self._may_become_right(self._pairs[number], answer):
                    undecided[number] = answer.ids
                elif not self._is_right(self._pairs[number], answer):
                    wrong.append(number)
            answers, most = self._written(mode, undecided, most), most * _GROWTH
        return (len(self) - len(wrong)) / len(self), self.spread(_MOST_SHOWN, sorted(wrong))

    def spread(self, most: int, among: Iterable[int] | None = None) -> list[int]:
        """The numbers of pairs with different questions, from all over the file, which may be sorted."""
        numbers = range(len(self)) if among is None else among
        distinct = [*{self._pairs[number].question: number for number in numbers}.values()]
        count = min(most, len(distinct))
        return [distinct[place * len(distinct) // count] for place in range(count)]

    def answers(self, mode: Mode, numbers: Iterable[int]) -> list[dict[str, Any]]:
        """Has the model write them out. One that does not end in time is cut off with three dots."""
        shown = []
        for number, answer in self._written(mode, dict.fromkeys(numbers, ()), self._context).items():
            pair = self._pairs[number]
            shown.append(
                {
                    "question": self._template.question_of(self._tokenizer, pair.question),
                    "answer": self._text(answer.ids) + "..." * (not answer.has_ended),
                    "expected": self._text(pair.targets[:-1]),
                    "right": self._is_right(pair, answer),
                }
            )
        return shown

    def _text(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids).strip()

    def _room(self, pair: _Pair) -> int:
        """For an answer and its end token."""
        usual = 2 * max(self._right[pair.question].values()) + _SPARE_TOKENS
        return min(usual, self._context + 1 - len(pair.question))

    def _beginning(self, pair: _Pair, tops: Sequence[int]) -> _Answer:
        """The greedy answer as far as scoring tells it."""
        ids: list[int] = []
        for top, target in zip(tops[pair.first : pair.first + len(pair.targets)], pair.targets, strict=True):
            if top in self._tokenizer.end_tokens:
                return _Answer(ids, has_ended=True)
            ids.append(top)
            if top != target:
                break
        return _Answer(ids, has_ended=False)

    def _may_become_right(self, pair: _Pair, answer: _Answer) -> bool:
        if answer.has_ended or len(answer.ids) >= self._room(pair):
            return False
        begun = StreamDecoder(self._tokenizer).feed(answer.ids).lstrip()  # less a character that is not whole
        return any(right.startswith(begun) or right == begun.rstrip() for right in self._right[pair.question])

    def _is_right(self, pair: _Pair, answer: _Answer) -> bool:
        return answer.has_ended and self._text(answer.ids) in self._right[pair.question]

    def _written(self, mode: Mode, begun: Mapping[int, Sequence[int]], most: int) -> dict[int, _Answer]:
        """Those answers, with up to `most` further ids."""
        prompts, new = {}, {number: list[int]() for number in begun}
        for number, ids in begun.items():
            pair = self._pairs[number]
            prompts[number] = Prompt([*pair.question, *ids], min(most, self._room(pair) - len(ids)))
        for number, token in mode.generate(prompts, self._greedy) if prompts else ():
            new[number].append(token)
        return {
            number: _Answer([*begun[number], *ids], has_ended=len(ids) < prompts[number].count)
            for number, ids in new.items()
        }


def halves(window: Window) -> tuple[tuple[int, ...], Sequence[int]]:
    return tuple(window.tokens[: window.unscored + 1]), window.tokens[window.unscored + 1 :]


def unwritable(classifier: Floats, tokenizer: Tokenizer, pairs: Iterable[Window]) -> Iterator[str]:
    """A note on the answers' tokens that a model cannot be taught to write.

    Those that its pretraining never had have nearly equal rows in its classifier, which no adapter changes.
    """
    tokens = dict.fromkeys(token for each in pairs for token in halves(each)[1][:-1])
    squares = np.einsum("ij,ij->i", classifier, classifier)
    near = _ALIKE**2 * np.median(squares)
    spellings = (
        tokenizer.spelling(token).decode(errors="replace")
        for token in [*tokens][:_MOST_TOKENS]
        if (squares + squares[token] - 2 * (classifier @ classifier[token]) < near).sum() > 1
    )
    if found := sorted(set(spellings)):
        yield (
            f"The answers hold {listed(found)}, which this model hardly met in its own training, and may "
            "never learn to write. Reword the answers in plain words, or use a larger model."
        )
