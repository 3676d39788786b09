"""Ids for text that follows other text, with any tokenizer."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from espflock.errors import UserError

_PIECE = 1 << 14  # characters; a tokenizer takes tens of bytes for each
_NEARBY = 128  # characters on either side that can decide whether a token ends at a place
# Few tokens go on after one of these.
_PREFIXES = ("\n", "\ue000", "0", ".", "a")


class Encoder(Protocol):
    @property
    def end(self) -> int: ...

    @property
    def unknown(self) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        """The start token, then the ids of `text`."""

    def decode(self, tokens: Iterable[int]) -> str: ...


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
