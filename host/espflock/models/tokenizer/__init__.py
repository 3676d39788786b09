"""Text to ids and back. What all kinds share: the ids that frame a text or a chat, and stream decoding."""

import codecs
import datetime
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from espflock.errors import UserError

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")  # a tag of `transformers`
# These close a turn in a chat. A model's files do not always list them among its end tokens.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
_TODAY = datetime.date(2025, 1, 1)  # the real date would give another adapter each day

# Texts on which tokenizers are compared with one another, and with a model.
STORY = (
    "Once upon a time there was a little boy who lived with his mother in a small house near the wood. "
    'One day he saw a bird in the garden, and he said, "Will you come and play with me?" '
    "The bird looked at him, but it did not want to come down. So he went home and told his mother, "
    "and she gave him some bread for it. After that they were good friends, and they were very happy."
)
ORDINARY_TEXT = f"{STORY} It's 12:45 on day 2031; we'll need 7.5 more, won't we? YES! Well-known... ok"
# Where tokenizers that tidy their input differ from those that do not.
UNTIDY_TEXT = "  two  spaces,\ta tab,\na new line, \ufb01ne caf\u00e9 \u2026 "


@dataclass(frozen=True)
class Marks:
    """The ids that a file gives to the start and the end of a text, as far as it gives any."""

    start: int | None = None
    ends: tuple[int, ...] = ()  # the first closes a training example
    stops: tuple[int, ...] = ()  # end a text too, even where they are ordinary tokens, such as a line end


@dataclass(frozen=True)
class ChatTemplate:
    """A model's own, which is Jinja from a stranger's file and so runs in a sandbox."""

    source: str
    tokens: Mapping[str, str]  # `bos_token` and the like

    def __call__(self, turns: Sequence[tuple[str, str]]) -> str:
        """Each turn is a role and its text."""
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return str(self._compiled.render(messages=messages, add_generation_prompt=False, **self.tokens))
        except Exception as error:  # a template can raise whatever Python can
            raise UserError(
                f"The model's chat template fails on a chat of {', '.join(role for role, _ in turns)}: "
                f"{str(error)[:200]!r}.\n"
                "Give it chats that it accepts, or word the pairs yourself as `prompt` and `completion`."
            ) from None

    @functools.cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source)
        return sandbox.from_string(source, {"raise_exception": refuse, "strftime_now": _TODAY.strftime})


class Tokenizer(ABC):
    """`special` ids stand for no text, and text never encodes to one, except to `unknown`."""

    def __init__(self, size: int, marks: Marks, special: Iterable[int], unknown: int | None) -> None:
        # A model with one mark uses it for both ends of a text.
        framing = [token for token in (marks.start, *marks.ends) if token is not None and 0 <= token < size]
        if not framing:
            raise UserError(
                "Neither the model nor its tokenizer names a token that starts or ends a text.\n"
                "Put the model's tokenizer_config.json, with a `bos_token` or an `eos_token`, "
                "beside tokenizer.json."
            )
        self.size = size
        self.start = framing[0]
        self.end = framing[:2][-1]  # closes a training example
        self.special = frozenset([*framing, *special])
        # A start token begins another text, so it ends this one.
        self.end_tokens = frozenset([*framing, *(token for token in marks.stops if 0 <= token < size)])
        self.unknown = unknown
        self.chat: ChatTemplate | None = None

    def take_chat(self, source: object) -> None:
        """A template writes the tokens that the files name, so this comes before any change of `end`."""
        if isinstance(source, list):  # a file has one template, or a list of named ones
            usual = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next(usual, {}).get("template")
        names = {token: name for name, token in self.reserved.items()}
        known = {"bos_token": self.start, "eos_token": self.end, "unk_token": self.unknown}
        named = {key: names[token] for key, token in known.items() if token in names}
        self.chat = ChatTemplate(source, named) if isinstance(source, str) and source.strip() else None
        written = (name for name in _TURN_ENDS if self.chat and name in self.chat.source)
        self.end_tokens |= {self.reserved[name] for name in written if name in self.reserved}

    @functools.cached_property
    def reserved(self) -> dict[str, int]:
        """The ids that a chat template writes by name: the special ones, and those that are never merged."""
        return {name: token for token, name in self._reserved_names().items() if name.strip()}

    def encode(self, text: str) -> list[int]:
        """The start token, then the ids of `text`."""
        return [self.start, *self._encode(text)] if text else [self.start]

    def decode(self, tokens: Iterable[int]) -> str:
        decoder = StreamDecoder(self)
        return decoder.feed(tokens) + decoder.finish()

    def spelling(self, token: int) -> bytes:
        """Nothing for the rows with which some models round up their vocabulary."""
        return self._spell(token) if token < self.size else b""

    @functools.cached_property
    def adds_space(self) -> bool:
        """True if `encode` puts a space before the text."""
        return b"".join(map(self.spelling, self._encode("a"))).startswith(b" ")

    @abstractmethod
    def _reserved_names(self) -> dict[int, str]: ...

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _spell(self, token: int) -> bytes: ...


class StreamDecoder:
    """Gives text as ids arrive. Feed it the prompt first: a space is dropped only after the start token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._added = b" " if tokenizer.adds_space else b""
        self._silent = tokenizer.end_tokens & tokenizer.special
        self._at_start = False
        self._separator = b""

    def feed(self, tokens: Iterable[int]) -> str:
        """The text that these ids complete. Part of a character waits for its other bytes."""
        spelled = bytearray()
        for token in tokens:
            if token == self._tokenizer.start:
                self._at_start = True
            elif token not in self._silent:
                piece = self._tokenizer.spelling(token)
                spelled += self._separator + piece.removeprefix(self._added) if self._at_start else piece
                self._at_start = False
                self._separator = b"\n"  # every text but the first begins a new line
        return self._utf8.decode(spelled)

    def finish(self) -> str:
        """U+FFFD if the ids stopped inside a character, or else nothing."""
        return self._utf8.decode(b"", final=True)


def byte_of(piece: str) -> bytes | None:
    """The byte that a piece such as <0x0A> stands for."""
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else None
