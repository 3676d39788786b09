"""The files that boards store by hash, as the PC holds them."""

import hashlib
from collections.abc import Callable

PART = ".part"  # ends the name of a file that has not wholly arrived


class Remade:
    """A file that is made again when it is sent, so that the PC never holds all of a model's."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._make, data = make, make()
        self.key, self._size = key_of(data), len(data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remade) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return self._make()


File = bytes | Remade


def key_of(file: File | memoryview) -> str:
    return file.key if isinstance(file, Remade) else hashlib.sha256(file).hexdigest()[:24]
