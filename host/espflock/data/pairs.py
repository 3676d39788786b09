"""Choosing the template for a data set's pairs, and putting each pair into it."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from espflock.data.encoding import Tokenizer, encode_after
from espflock.data.examples import Example
from espflock.data.layouts import Turns
from espflock.data.notes import quoted
from espflock.errors import UserError
from espflock.template import LITERAL, SPACE, Frame, Template

# The colon is one token in every tokenizer that we know. After the space, a word has the ids that it has in
# the question, so a small model can copy it.
SEPARATOR = ": "

_STAND_IN = "\ufdd1"
# These show where a chat template puts each.
_QUESTION, _ANSWER = (f"{_STAND_IN}{name}{_STAND_IN}" for name in ("question", "answer"))


def choose_template(tokenizer: Tokenizer, pairs: Sequence[Example], note: Callable[[str], None]) -> Template:
    """`prompt` and `completion` stay as they are, unless they are plainly a bare question and its answer."""
    worded = [each for each in pairs if not each.is_bare]
    if len(worded) == len(pairs):
        if not (glued := _glued(worded)):
            return Template()
        note(
            f"{glued.place}: the prompt runs into its completion, and most have no space between them. "
            "So they are read as questions and answers, which espflock keeps apart."
        )
    elif worded:
        note("Beside other pairs, `prompt` and `completion` count as a bare question and its answer too.")
    (system, count), *others = Counter(each.system for each in pairs).most_common()
    if tokenizer.chat and others:
        note(f"The system messages differ. A question will get the one that {count:,} pair(s) have.")
    elif others:
        system = ""
        note("The system messages differ, so each is learned as the line before its question. Ask likewise.")
    elif system and not tokenizer.chat:
        note(f"All pairs have the system message {quoted(system)}, which tells none apart. It is left out.")
    if tokenizer.chat:
        return chat_template(tokenizer, system)
    return Template(after=SEPARATOR, system=system)


def _glued(pairs: Sequence[Example]) -> Example | None:
    """The first in which two words become one, if most have no white space where they join."""
    touching = [each for each in pairs if not (each.prompt[-1].isspace() or each.text[0].isspace())]
    glued = (each for each in touching if (each.prompt[-1] + each.text[0]).isalnum())
    return next(glued, None) if 2 * len(touching) > len(pairs) else None


def chat_template(tokenizer: Tokenizer, system: str = "") -> Template:
    """The model's own, for the first question of a chat."""
    return _of_chat(tokenizer, system, ())[0]


def _as_text(tokenizer: Tokenizer) -> Callable[[str], str]:
    """Prepares a message for the chat template, so that nothing in it counts as a special token."""
    names = [re.escape(name) for name, token in tokenizer.reserved.items() if token in tokenizer.special]
    starts = re.compile(f"(?={'|'.join(names) or '(?!)'})")
    return lambda text: starts.sub(LITERAL, re.sub(f"[{LITERAL}{_STAND_IN}]", "\ufffd", text))


def _of_chat(tokenizer: Tokenizer, system: str, earlier: Turns) -> tuple[Template, str]:
    """With the text that follows the answer."""
    assert tokenizer.chat
    as_text = _as_text(tokenizer)
    turns = [("system", as_text(system))] * bool(system)
    for question, answer in earlier:  # a question is trimmed, as it was when it was asked
        turns += [("user", as_text(question.strip(SPACE))), ("assistant", as_text(answer))]
    turns += [("user", _QUESTION), ("assistant", _ANSWER)]
    before, _, rest = tokenizer.chat(turns).rpartition(_QUESTION)
    after, found, closing = rest.partition(_ANSWER)
    if not found or _QUESTION in before or not (before or after):
        raise UserError(
            "The model's chat template does not write a question once, and then its answer.\n"
            "Word the pairs yourself, as `prompt` and `completion`."
        )
    start = tokenizer.encode("")[0]
    starts = any(token == start and before.startswith(name) for name, token in tokenizer.reserved.items())
    return Template(before, after, system, is_chat=True, adds_start=starts), closing


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._tokenizer, self.template = tokenizer, template
        self._is_chat = template.is_chat and tokenizer.chat is not None
        self.frame = functools.lru_cache(maxsize=64)(self._frame)
        self.end = tokenizer.end
        if self._is_chat:  # the token that ends a turn, where writing stops at it
            closing = _of_chat(tokenizer, template.system, ())[1].lstrip()
            ends = (token for name, token in tokenizer.reserved.items() if closing.startswith(name))
            self.end = next((token for token in ends if token in tokenizer.end_tokens), self.end)

    def encode(self, pair: Example) -> tuple[list[int], Iterator[list[int]], str]:
        """The prompt's ids, as `generate` makes them; the answer's, in pieces; and the text of both."""
        frame, template, answer = self.frame(pair.system, pair.earlier), self.template, pair.text
        prompt = frame.text(pair.prompt)
        if not template.is_empty:
            answer = template.gap + answer.strip(SPACE)
        elif pair.is_bare:
            answer = " " + answer
        # After a reserved token, only the text since that one can merge with the answer.
        before = self._tokenizer.decode(frame.last[-1:]) if frame.last else prompt
        pieces = encode_after(self._tokenizer, before, answer)
        return frame.encode(self._tokenizer, pair.prompt), pieces, prompt + answer

    def _frame(self, system: str, earlier: Turns) -> Frame:
        return self._own(system, earlier).frame(self._tokenizer)

    def _own(self, system: str, earlier: Turns) -> Template:
        """The template with what this pair has before its question."""
        template = self.template
        if not earlier and system in ("", template.system):
            return template
        if self._is_chat:
            own = _of_chat(self._tokenizer, system or template.system, earlier)[0]
            return dataclasses.replace(own, adds_start=template.adds_start)
        lines = [system] * (system not in ("", template.system))
        lines += [question + (template.after or " ") + answer for question, answer in earlier]
        return Template(template.before + "\n".join([*lines, ""]), template.after, is_chat=template.is_chat)
