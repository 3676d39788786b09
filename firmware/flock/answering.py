"""One answer with its confidence, for `flock.writer`. docs/internals/numerics.md gives the reasons."""

from flock.jobs import Text
from flock.kernels.vectors import largest
from flockcore import const

if False:
    from collections.abc import Collection, Iterator
    from typing import Any

    from flock.modes.tensor_exchanges import Task
    from flock.stages.token import Token
    from flock.vocabulary import Vocabulary

_HEADER = const(b"#lexicon 1 ")
_ONE = const(32768)
_SPOILED = -0x80000000  # a logit
_STEM = const(5)  # characters
_MOST_SPACES = const(2)  # before and after a restricted answer, which could otherwise be spaces for ever


def _stems(text: str) -> "Iterator[str]":
    stem = ""
    for character in text:
        code = ord(character)
        if character.isalpha() or character.isdigit() or (code >= 0xC0 and not 0x2000 <= code < 0x2070):
            if len(stem) < _STEM:
                stem += character.lower()
        elif stem:
            yield stem
            stem = ""
    if stem:
        yield stem


class Lexicon:
    """Sorted lines that stay on flash. espflock.models.lexicon writes them."""

    def __init__(self, file: "Any") -> None:
        self.file = file
        if self.file.read(len(_HEADER)) != _HEADER:
            raise OSError("damaged or foreign lexicon; run `espflock deploy` again")
        self.threshold = int(self.file.readline()) / 100
        self.size = self.file.seek(0, 2)

    def line_after(self, place: int) -> bytes:
        self.file.seek(place)
        self.file.readline()
        line: bytes = self.file.readline()
        return line

    def has(self, start: bytes, is_whole: bool = True) -> bool:
        """Whether a line is that, or else begins so."""
        low, high = 0, self.size
        while low < high:
            middle = low + high >> 1
            if b"" < self.line_after(middle)[:-1] < start:
                low = middle + 1
            else:
                high = middle
        return self.line_after(low).startswith(start + b"\n" if is_whole else start)

    def familiarity(self, question: str, answer: str) -> int:
        """The share of the question's stems, by length, that went with a stem of the answer. In Q15."""
        known = total = 0
        for stem in _stems(question):
            total += len(stem)
            for each in _stems(answer):
                if self.has((each + " " + stem).encode()):
                    known += len(stem)
                    break
        return known * _ONE // max(total, 1)


class Answer:
    """It outlives its jobs, since a board that restarts ends one."""

    def __init__(
        self,
        vocabulary: "Vocabulary",
        lexicon_file: "Any",
        choices: "Collection[str] | None",
        trained_words: bool,
        threshold: "float | None",
    ) -> None:
        if choices is not None:
            if isinstance(choices, str) or not len(choices):
                raise ValueError("choices is a list of one or more answers")
            for choice in choices:
                if not (isinstance(choice, str) and choice.strip()):
                    raise ValueError("each choice is a text, and not %r" % (choice,))
            if trained_words:
                raise ValueError("give choices or trained_words, and not both")
        lexicon = Lexicon(lexicon_file)
        self.threshold = lexicon.threshold if threshold is None else threshold
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold is 0 to 1")
        self.vocabulary, self.lexicon = vocabulary, lexicon
        self.choices, self.trained_words = choices or (), trained_words
        self.text = self.word = b""  # so far, and the unfinished word at its end
        self.certainty = _ONE
        self.has_ended = False
        self.chosen = self.position = -1  # the latest token, and its position

    def job(self, *settings: "Any") -> Text:
        job = _Choosing(*settings)
        job.answer = self
        return job

    def judged(self, question: str) -> "tuple[str | None, float]":
        try:
            text = self.text.strip().decode()
        except UnicodeError:
            return None, 0.0
        if not self.has_ended:
            return None, 0.0
        confidence = self.certainty * self.lexicon.familiarity(question, text) // _ONE / _ONE
        return text if confidence >= self.threshold else None, confidence

    def choose(self, logits: "Token", next_best: "Any", powers: "Any", ends: "list[int]") -> "Task":
        """The likeliest token that is allowed, or an end token to give up. It spoils the logits."""
        top = score = yield from next_best(logits, -1)
        token, shift, is_top = logits.top, max(-8 - logits.exponent, 0), True
        while score > _SPOILED:
            piece = b"" if token in ends else self.vocabulary.spelling(token)[0]
            following = yield from next_best(logits, token)
            gap = min(top - (following if is_top else score) >> shift, 4095)  # Q8 bits
            lesser = powers[gap & 255] >> (gap >> 8)
            certainty = self.certainty * ((_ONE if is_top else lesser) * _ONE // (_ONE + lesser)) // _ONE
            if self.threshold and not certainty:  # no later token can do better
                break
            if self.allows(piece, token in ends):
                self.text += piece
                self.word = (self.word + piece).split()[-1] if piece[-1:].strip() else b""
                self.certainty, self.has_ended = certainty, token in ends
                return token
            token, score, is_top = logits.top, following, False
        return ends[0]

    def allows(self, piece: bytes, ends: bool) -> bool:
        if not (self.choices or self.trained_words):
            return True
        begun = (self.text + piece).lstrip()
        whole = begun.rstrip()
        if not (ends or piece) or len(self.text) + len(piece) - len(begun) > _MOST_SPACES:
            return False
        may_end = len(begun) - len(whole) <= _MOST_SPACES
        for choice in self.choices:
            spelled = choice.strip().encode()
            if (may_end and spelled == whole) or (not ends and spelled.startswith(begun)):
                return True
        if self.choices or not may_end or (ends and not whole):
            return False
        words = (self.word + piece).split()
        for number, word in enumerate(words, 1):
            if not self.lexicon.has(b"=" + word, ends or whole != begun or number < len(words)):
                return False
        return True


class _Choosing(Text):
    if False:
        answer: Answer

    def choosing(self, token: "Token", next_best: "Any") -> "Task":
        """A divided head calls it before `write`, with a `next_best` that asks the other boards."""
        answer = self.answer
        if token.position >= answer.position:  # or else a failure came before the writer had that token
            answer.chosen = yield from answer.choose(token, next_best, self.worker.chunk.powers, self.ends)
            answer.position = token.position + 1

    def next_best(self, token: "Token", spoiled: int) -> "Task":
        """Sets the token's `top` to the likeliest id without that one, and gives its logit."""
        if spoiled >= 0:
            token.out[spoiled] = _SPOILED
        token.top = largest(self.worker.head.inner, token.out)
        yield True
        return token.out[token.top]

    def write(self, token: "Token") -> None:
        for _ in self.choosing(token, self.next_best):
            pass
        token.top = self.answer.chosen
        super().write(token)
