"""A board's stages. Each kind has a module here, which takes the same steps as in espflock.models.stages:

- A subclass of `flock.stages.chunk.Stage` has the steps. The PC compiles them; see `records`.
- `needs(header, limits)` gives what the stage needs of the chunk: the number of shared vectors, the width of
  any vector, and the elements of a token's `out`, of `scores` and of `gradients`.
- `read(reader, limits)` makes a stage from its file.

Only the compiled steps stay in the heap once the stages are loaded.
"""

from flock import borrow
from flockcore import const

if False:
    from typing import Any

FOLDER = "/espflock/stages"
_LASTING = const(0x10000)  # in the entry of a name that Python uses after the set-up


def empty(self: object) -> None:
    """Also a method of workers. A pointer left on the stack would keep all that it holds."""
    for name in self.__dict__:
        setattr(self, name, None)


def path_of(key: str) -> str:
    int(key, 16)  # raises for any name that could leave the folder
    return FOLDER + "/" + key


def load(files: "list[tuple[str, str | None]]", *settings: object) -> "list[Any]":
    """`files` holds the path of each stage's weights, and that of its adapter or None.

    The settings are those of `flock.stages.limits`.
    """
    __import__("flock.stages.records")  # which stays, so it must not lie among what leaves
    limits = borrow("flock.stages.limits").Limits(*settings)
    borrow("flock.stages.linker").prepare(files, limits)
    loader = borrow("flock.stages.loader")
    stages, stride = loader.load(files, limits)
    empty(loader)  # or it may still be in the heap when the steps come
    # In PSRAM, each collection would read all the weights, and hold up the heartbeats.
    borrow("flock.stages.finishing", not limits.roomy).finish(limits, stride, 0 if limits.named else _LASTING)
    empty(limits)
    return stages  # type: ignore[no-any-return]
