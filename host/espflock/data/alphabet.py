"""The characters of a text that a tokenizer loses or changes."""

from collections.abc import Collection, Sequence

from espflock.data.encoding import Encoder
from espflock.data.notes import shortened
from espflock.errors import UserError

_LISTED = 40
_WORD = 30  # characters


class Alphabet:
    """Tries each character once, so it adds little to the cost of encoding."""

    def __init__(self, tokenizer: Encoder) -> None:
        self._tokenizer = tokenizer
        self._tried = {" "}
        self._unknown: set[str] = set()  # alone; a longer token may still hold one
        self._dropped: set[str] = set()
        self._changed: dict[str, str] = {}

    def lost(self, text: str, ids: Sequence[int]) -> set[str]:
        """What `ids`, which encode `text`, leave out or have the unknown token for."""
        characters = set(text)
        for character in characters - self._tried:
            self._try(character)
        lost = characters & self._dropped
        if self._is_unknown(ids):
            words = (word[:_WORD] for word in text.split() if self._is_unknown(self._tokenizer.encode(word)))
            lost |= characters & self._unknown or set(words) or {text[:_WORD]}
        return lost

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


def refusal(place: str, lost: Collection[str], others: int = 0) -> UserError:
    """`others` counts the further examples that lose some of them."""
    where = f" here and in {others:,} more example(s)" if others else ""
    listed = shortened([_shown(each) for each in sorted(lost)], _LISTED)
    return UserError(
        f"{place}: the model's tokenizer has no token for {listed}, which would be lost{where}.\n"
        "Replace or remove them, or use a model whose tokenizer has a token for every byte, such as fables."
    )


def _shown(text: str) -> str:
    return f"`{text}`" if text.isprintable() else f"`{text.encode('unicode_escape').decode()}`"
