"""A greedy answer with its confidence, as `flock.answering` gives it on a deployed board."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from espflock.models.lexicon import ONE, Lexicon
from espflock.models.reference import Reference
from espflock.models.reference.arithmetic import POWERS, Vector
from espflock.models.tokenizer import Tokenizer

_MOST_SPACES = 2  # before and after a restricted answer, which could otherwise be spaces for ever


@dataclass(frozen=True)
class Answering:
    reference: Reference
    tokenizer: Tokenizer
    lexicon: Lexicon
    context: int
    threshold: float
    choices: Collection[bytes] = ()
    trained_words: bool = False

    def answers(
        self, questions: Sequence[str], prompts: Mapping[int, Sequence[int]]
    ) -> Iterator[tuple[int, str | None, float]]:
        """Each question's number, its answer or None if unsure, and the confidence, in any order.

        `prompts` are the framed questions, by their numbers.
        """
        known = {number: list(prompt) for number, prompt in prompts.items()}
        written = dict.fromkeys(prompts, (b"", ONE))
        for number, x in self.reference.side_by_side(known, self.context):
            text, certainty = written[number]
            token, odds = self._choose(self.reference.head.logits(x), text)
            certainty = certainty * odds // ONE
            if token is None or (self.threshold and not certainty):
                yield number, None, 0.0
            elif token in self.tokenizer.end_tokens:
                yield number, *self._judged(questions[number], text, certainty)
            elif len(known[number]) == self.context:
                yield number, None, 0.0
            else:
                known[number].append(token)
                written[number] = text + self.tokenizer.spelling(token), certainty

    def _judged(self, question: str, text: bytes, certainty: int) -> tuple[str | None, float]:
        try:
            answer = text.strip().decode()
        except UnicodeError:
            return None, 0.0
        confidence = certainty * self.lexicon.familiarity(question, answer) // ONE / ONE
        return answer if confidence >= self.threshold else None, confidence

    def _choose(self, logits: Vector, text: bytes) -> tuple[int | None, int]:
        """The likeliest token that is allowed, and its probability in Q15 beside the likeliest other one."""
        (scores,), shift = logits.values, max(-8 - logits.exponent.item(), 0)
        ranked: list[int] = np.argsort(-scores, kind="stable").tolist()
        token = next((token for token in ranked if self._allows(text, token)), None)
        if token is None:
            return None, 0
        is_top = token == ranked[0]
        gap = min(int(scores[ranked[0]] - scores[ranked[1] if is_top else token]) >> shift, 4095)  # Q8 bits
        lesser = int(POWERS[gap & 255]) >> (gap >> 8)
        return token, (ONE if is_top else lesser) * ONE // (ONE + lesser)

    def _allows(self, text: bytes, token: int) -> bool:
        if not (self.choices or self.trained_words):
            return True
        ends = token in self.tokenizer.end_tokens
        piece = b"" if ends else self.tokenizer.spelling(token)
        begun = (text + piece).lstrip()
        whole = begun.rstrip()
        if not (ends or piece) or len(text + piece) - len(begun) > _MOST_SPACES:
            return False
        if not ends and any(choice.startswith(begun) for choice in self.choices):
            return True
        if len(begun) - len(whole) > _MOST_SPACES:
            return False
        if self.choices:
            return whole in self.choices
        words, known = whole.split(), self.lexicon.answer_words
        last = words.pop() if words and not ends and whole == begun else b""
        return bool(whole or not ends) and known >= set(words) and any(w.startswith(last) for w in known)
