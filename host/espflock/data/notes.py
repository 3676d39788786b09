"""What a reader left out or changed, for the user to read."""

import itertools
from collections.abc import Iterable, Sequence

_LISTED = 12
_PLACES = 5
_QUOTED = 40  # characters


class Notes:
    """One sentence for each kind of change, however many files it was made in."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}
        self._unnamed: dict[str, int] = {}

    def add(self, change: str, *places: object) -> None:
        self._places.setdefault(change, {}).update(dict.fromkeys(map(str, places)))

    def add_first(self, change: str, places: Iterable[str], count: int) -> None:
        """For `count` places, which may be too many to put into words."""
        self.add(change, *itertools.islice(places, _PLACES))
        self._unnamed[change] = max(count - _PLACES, 0)

    def sentences(self) -> list[str]:
        return [
            f"{change}: {shortened(list(places), _PLACES, '; ', self._unnamed.get(change, 0))}."
            for change, places in self._places.items()
            if places
        ]


def quoted(text: str) -> str:
    return f"`{text if len(text) <= _QUOTED else text[:_QUOTED] + '...'}`"


def listed(texts: Sequence[str]) -> str:
    return shortened(list(map(quoted, texts)), _LISTED)


def rows_text(numbers: Sequence[int]) -> str:
    return f"row{'s' * (len(numbers) > 1)} {shortened(list(map(str, numbers)), _PLACES)}"


def shortened(texts: list[str], most: int, separator: str = ", ", unnamed: int = 0) -> str:
    more = len(texts[most:]) + unnamed
    return separator.join(texts[:most]) + f" and {more:,} more" * bool(more)
