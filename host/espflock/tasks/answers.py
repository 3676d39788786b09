"""Judging a language model by its greedy answers to the questions of pairs.

Scoring a pair gives the likeliest id after each true prefix, so up to the first miss those ids are the greedy
answer. That settles most pairs. The model writes on only where other ids might still spell a right answer.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from espflock.data.corpus import Window
from espflock.models.tokenizer import StreamDecoder, Tokenizer
from espflock.modes.interface import Mode, Prompt, Sampling

_MOST_SHOWN = 10  # wrong answers, since writing them out is slow
_MOST_ANSWERS = 8  # a prompt with more asks for a kind of text, and not for an answer
_SPARE_TOKENS = 8  # beyond twice the longest right answer


class _Pair(NamedTuple):
    question: tuple[int, ...]
    targets: Sequence[int]  # the answer and its end token
    first: int  # its first target, among those of all windows


class Questions:
    """An answer is right if it ends, and is one of its question's answers but for the space around it.

    The pairs among `others` add further right answers.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: int, windows: Sequence[Window], others: Iterable[Window] = ()
    ) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._greedy = Sampling(0, 0, tuple(tokenizer.end_tokens))
        starts = itertools.accumulate((window.targets for window in windows), initial=0)
        pairs = [
            _Pair(*_halves(each), at) for each, at in zip(windows, starts, strict=False) if each.unscored
        ]
        # By question: each right answer, and its length in tokens.
        self._right: dict[tuple[int, ...], dict[str, int]] = {pair.question: {} for pair in pairs}
        for question, targets in map(_halves, itertools.chain(windows, others) if pairs else ()):
            if question in self._right:
                self._right[question][self._text(targets[:-1])] = len(targets)
        self._pairs = [pair for pair in pairs if len(self._right[pair.question]) <= _MOST_ANSWERS]

    def __len__(self) -> int:
        return len(self._pairs)

    def judge(self, mode: Mode, tops: Sequence[int]) -> tuple[float, list[int]]:
        """The share of right answers, and the numbers of some wrong ones. `tops` are the windows' scores."""
        wrong, begun = [], {}
        for number, pair in enumerate(self._pairs):
            ids, has_ended = self._beginning(pair, tops)
            if not has_ended and self._may_become_right(pair, ids):
                begun[number] = ids
            elif not self._is_right(pair, ids, has_ended):
                wrong.append(number)
        written = self._written(mode, begun)
        wrong += [number for number in written if not self._is_right(self._pairs[number], *written[number])]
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
        for number, (ids, has_ended) in self._written(mode, {number: [] for number in numbers}).items():
            pair = self._pairs[number]
            shown.append(
                {
                    "question": self._text(pair.question),
                    "answer": self._text(ids) + "..." * (not has_ended),
                    "expected": self._text(pair.targets[:-1]),
                    "right": self._is_right(pair, ids, has_ended),
                }
            )
        return shown

    def _text(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids).strip()

    def _room(self, pair: _Pair) -> int:
        """For an answer and its end token."""
        usual = 2 * max(self._right[pair.question].values()) + _SPARE_TOKENS
        return min(usual, self._context + 1 - len(pair.question))

    def _beginning(self, pair: _Pair, tops: Sequence[int]) -> tuple[list[int], bool]:
        """The greedy answer as far as scoring tells it, and whether that is all."""
        ids: list[int] = []
        for top, target in zip(tops[pair.first : pair.first + len(pair.targets)], pair.targets, strict=True):
            if top in self._tokenizer.end_tokens:
                return ids, True
            ids.append(top)
            if top != target:
                break
        return ids, False

    def _may_become_right(self, pair: _Pair, ids: Sequence[int]) -> bool:
        begun = StreamDecoder(self._tokenizer).feed(ids).lstrip()  # less a character that is not yet whole
        is_on_its_way = any(
            right.startswith(begun) or right == begun.rstrip() for right in self._right[pair.question]
        )
        return is_on_its_way and len(ids) < self._room(pair)

    def _is_right(self, pair: _Pair, ids: Sequence[int], has_ended: bool) -> bool:
        return has_ended and self._text(ids) in self._right[pair.question]

    def _written(self, mode: Mode, begun: dict[int, list[int]]) -> dict[int, tuple[list[int], bool]]:
        """Those answers with the rest of their ids, and whether each has ended."""
        rooms = {number: self._room(self._pairs[number]) for number in begun}
        prompts = {
            number: Prompt([*self._pairs[number].question, *ids], rooms[number] - len(ids))
            for number, ids in begun.items()
        }
        for number, token in mode.generate(prompts, self._greedy) if prompts else ():
            begun[number].append(token)
        return {number: (ids, len(ids) < rooms[number]) for number, ids in begun.items()}


def _halves(window: Window) -> tuple[tuple[int, ...], Sequence[int]]:
    return tuple(window.tokens[: window.unscored + 1]), window.tokens[window.unscored + 1 :]
