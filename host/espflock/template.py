"""The text that an adapter expects around a question, and how a question becomes ids within it."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

SPACE = " \t\n\r\v\f"  # what a board's `strip` takes
LITERAL = "\ufdd0"  # before the name of a token in a template, makes it text. Unicode has it for such uses.


class Encoder(Protocol):
    @property
    def reserved(self) -> Mapping[str, int]:
        """The ids that a chat template writes by name, such as `<|im_end|>`."""

    def encode(self, text: str) -> list[int]:
        """The start token, then the ids of `text`."""

    def decode(self, tokens: Iterable[int]) -> str: ...


class Frame(NamedTuple):
    """A template as a board applies it. Only the text next to the question can share a token with it."""

    first: list[int]  # from the start token on, if there is one
    lead: str
    trail: str
    last: list[int]
    trims: bool  # the question

    def text(self, question: str) -> str:
        return self.lead + (question.strip(SPACE) if self.trims else question) + self.trail

    def encode(self, tokenizer: Encoder, question: str) -> list[int]:
        return [*self.first, *tokenizer.encode(self.text(question))[1:], *self.last]


@dataclass(frozen=True)
class Template:
    """That of `prompt` and `completion` records is empty, since they bring their own wording."""

    before: str = ""
    after: str = ""  # spaces at its end go with the answer, as tokens begin with them
    system: str = ""  # the message that all training chats had. It is in `before`, or was left out.
    is_chat: bool = False  # the model's own, in which the names of reserved tokens stand for them
    adds_start: bool = True  # the start token comes first, even if `before` does not write it

    @classmethod
    def of(cls, record: object) -> Self:
        """From `summary`. Raises ValueError for anything else."""
        kinds = {each.name: each.type for each in dataclasses.fields(cls)}
        whole: dict[str, Any] = {"adds_start": True} | record if isinstance(record, dict) else {}
        if {key: type(value) for key, value in whole.items()} != kinds:
            raise ValueError("not a template")
        return cls(**whole)

    def summary(self) -> dict[str, str | bool]:
        fields = dataclasses.asdict(self)
        if self.adds_start:
            del fields["adds_start"]
        return fields

    @property
    def is_empty(self) -> bool:
        return not (self.before or self.after)

    @property
    def opening(self) -> str:
        """`before`, as plain text."""
        return self.before.replace(LITERAL, "")

    @property
    def gap(self) -> str:
        """What an answer begins with."""
        return self.after[len(self.after.rstrip(" ")) :]

    def frame(self, tokenizer: Encoder) -> Frame:
        reserved = tokenizer.reserved if self.is_chat else {}
        names = "|".join(map(re.escape, sorted(reserved, key=len, reverse=True))) or "(?!)"
        *opening, lead = re.split(f"(?<!{LITERAL})({names})", self.before)
        trail, *closing = re.split(f"({names})", self.after.rstrip(" "))

        def ids(parts: list[str]) -> list[int]:
            found = (
                [reserved[part]] if part in reserved else tokenizer.encode(part.replace(LITERAL, ""))[1:]
                for part in parts
            )
            return [token for each in found for token in each]

        start, first = tokenizer.encode(""), ids(opening)
        first = start * (self.adds_start and first[:1] != start) + first
        return Frame(first, lead.replace(LITERAL, ""), trail, ids(closing), not self.is_empty)

    def question_of(self, tokenizer: Encoder, prompt: Sequence[int]) -> str:
        """The bare question in a prompt's ids. In a longer chat, the earlier turns come with it."""
        first, lead, trail, last, _ = self.frame(tokenizer)
        own = prompt[len(first) if list(prompt[: len(first)]) == first else 1 : len(prompt) - len(last)]
        return answer_of(tokenizer, own).removeprefix(lead.strip()).removesuffix(trail.strip()).strip()


def answer_of(tokenizer: Encoder, tokens: Iterable[int]) -> str:
    return tokenizer.decode(tokens).strip(SPACE)
