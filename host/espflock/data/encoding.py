"""Text into ids with any tokenizer, and the characters that it loses or changes on the way."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

from espflock.data.notes import shortened
from espflock.errors import UserError
from espflock.template import Encoder

_PIECE = 1 << 14  # characters; a tokenizer takes tens of bytes for each
_NEARBY = 128  # characters on either side that can decide whether a token ends at a place
# Few tokens go on after one of these.
_PREFIXES = ("\n", "\ue000", "0", ".", "a")
_LISTED = 40
_WORD = 30  # characters


class Tokenizer(Encoder, Protocol):
    @property
    def end(self) -> int: ...

    @property
    def end_tokens(self) -> Collection[int]: ...

    @property
    def special(self) -> Collection[int]: ...

    @property
    def unknown(self) -> int | None: ...

    @property
    def chat(self) -> Callable[[Sequence[tuple[str, str]]], str] | None:
        """The model's chat template, which takes roles with their texts."""


def encode_after(tokenizer: Encoder, before: str, text: str) -> Iterator[list[int]]:
    """The ids of `text`, a piece at a time. They follow those of `before` and leave them as they are."""
    at = 0
    while at < len(text):
        end = _cut(tokenizer, text, at + _PIECE)
        yield _following(tokenizer, before[-_NEARBY:], text[at:end])
        before, at = text[at:end], end


def _following(tokenizer: Encoder, before: str, text: str) -> list[int]:
    """Alone, `text` might gain a leading space. Where it merges with `before`, it follows a prefix."""
    if not before:
        return tokenizer.encode(text)[1:]
    for lead in (before, *_PREFIXES):
        if ids := _unmerged(tokenizer, lead, text):
            return ids
    raise UserError(
        f"The tokenizer can begin no token at {text[:20]!r}.\nEnd the prompt at the end of a word."
    )


def _unmerged(tokenizer: Encoder, before: str, text: str) -> list[int]:
    """Empty if a token spans both."""
    lead, both = tokenizer.encode(before), tokenizer.encode(before + text)
    return both[len(lead) :] if both[: len(lead)] == lead else []


def _cut(tokenizer: Encoder, text: str, near: int) -> int:
    """A place where a token of the whole text ends, beside a space if there is one."""
    if near + 2 * _NEARBY >= len(text):
        return len(text)
    places = sorted(range(near, near + _NEARBY), key=lambda at: text[at - 1 : at + 1].count(" ") != 1)
    for at in places:
        if _unmerged(tokenizer, text[at - _NEARBY : at], text[at : at + _NEARBY]):
            return at
    return near


class Alphabet:
    """Tries each character once, so it adds little to the cost of encoding."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tried = {" "}
        self._unknown: set[str] = set()  # alone; a longer token may still hold one
        self._dropped: set[str] = set()
        self._changed: dict[str, str] = {}
        self._lost: set[str] = set()
        self._first_loss, self._further_losses = "", 0

    def add(self, place: str, text: str, ids: Sequence[int]) -> None:
        """Finds what `ids`, which encode `text`, leave out or have the unknown token for."""
        characters = set(text)
        for character in characters - self._tried:
            self._try(character)
        lost = characters & self._dropped
        if self._is_unknown(ids):
            words = (word[:_WORD] for word in text.split() if self._is_unknown(self._tokenizer.encode(word)))
            lost |= characters & self._unknown or set(words) or {text[:_WORD]}
        if lost:
            self._further_losses += bool(self._lost)
            self._first_loss = self._first_loss or place
            self._lost |= lost

    def refuse_losses(self) -> None:
        """One message covers all texts."""
        if self._lost:
            listed = shortened([_shown(each) for each in sorted(self._lost)], _LISTED)
            where = f" here and in {self._further_losses:,} more example(s)" if self._further_losses else ""
            raise UserError(
                f"{self._first_loss}: the model's tokenizer has no token for {listed}, which would be "
                f"lost{where}.\nReplace or remove them, or use a model whose tokenizer has a token for "
                "every byte, such as fables."
            )

    def notes(self) -> list[str]:
        """Of a tokenizer that tidies its input, as by lowering capitals. Its model has seen no other text."""
        changes = [f"{_shown(old)} as {_shown(new)}" for old, new in sorted(self._changed.items())]
        return [f"The model's tokenizer reads {shortened(changes, _LISTED)}."] if changes else []

    def _is_unknown(self, ids: Sequence[int]) -> bool:
        """Some models begin and end a text with the id of the unknown token."""
        return self._tokenizer.unknown is not None and self._tokenizer.unknown in ids[1:]

    def _try(self, character: str) -> None:
        self._tried.add(character)
        around = "a" * character.isspace()  # a tokenizer may trim a text's ends
        ids = self._tokenizer.encode(around + character + around)
        back = self._tokenizer.decode(ids).strip().removeprefix(around).removesuffix(around)
        if self._is_unknown(ids):
            self._unknown.add(character)
        elif back != character and not around and (not back or "\ufffd" in back):
            self._dropped.add(character)
        elif back != character:
            self._changed[character] = back


def _shown(text: str) -> str:
    return f"`{text}`" if text.isprintable() else f"`{text.encode('unicode_escape').decode()}`"
