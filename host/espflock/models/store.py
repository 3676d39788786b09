"""Which of a board's weights stay on its flash, for lack of heap."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from espflock.models.cost import BLOCK, ENTRY, WORD
from espflock.models.stages.matrix import Layout
from espflock.models.stages.spec import Slice, StageSpec

FLASH_BLOCK = 4096

_CODE_BYTES = 1200  # of `flock.stages.flash`, with its objects
_PART_BYTES = 8  # for each piece, and for each block of flash, whose end may divide one
_BYTES_A_PIECE = _PART_BYTES + WORD - (ENTRY + BLOCK + WORD)  # more on flash than in the heap


class Stored(NamedTuple):
    """The tuples have an entry for each of the board's stages, in the model's order, or none at all."""

    freed: int = 0  # bytes of heap
    on_flash: tuple[int, ...] = ()  # bytes of weights
    held: tuple[int, ...] = ()  # the pieces before those, which are in the heap

    @property
    def settings(self) -> dict[str, object]:
        """For the call that loads the stages."""
        return {"held": self.held} if self.held else {}


ALL_IN_THE_HEAP = Stored()


@functools.cache
def _pieces(layout: Layout, psram: bool) -> list[int]:
    return [piece.weight_bytes for piece in layout.pieces(psram)]


def piece_bytes(layouts: Iterable[Layout], psram: bool = False) -> list[int]:
    return [size for layout in layouts for size in _pieces(layout, psram)]


def ways_to_store(
    specs: Sequence[StageSpec], psram: bool, excess: int = 0, part: Slice | None = None
) -> Iterator[Stored]:
    """Of those stages, or of that `part` of each. With ever more on flash, once `excess` bytes are freed.

    An embedding goes first, since it is read least. The others go last first, but slices of attention
    after all: few boards have its heads, and the rest would wait for them.
    """
    layouts = (spec.slice_layouts(part) if part else spec.layouts.values() for spec in specs)
    matrices = [[_pieces(layout, psram) for layout in own if layout.rows] for own in layouts]
    held, on_flash = [sum(map(len, own)) for own in matrices], [0] * len(specs)
    order = {"embedding": -1, "attention": bool(part)}
    gained, buffer = -_CODE_BYTES, 0

    def gain(count: int, size: int) -> int:
        return size - count * _BYTES_A_PIECE - math.ceil(size * _PART_BYTES / (FLASH_BLOCK - 64))

    for at in sorted(range(len(specs)), key=lambda at: (order.get(specs[at].kind, 0), -at)):
        for pieces in reversed(matrices[at]):
            gained -= _PART_BYTES
            steps = [(len(pieces), sum(pieces), pieces[0])]
            if gained + gain(*steps[0][:2]) - buffer >= excess:
                steps = [(1, size, size) for size in reversed(pieces)]
            for count, size, longest in steps:
                held[at], on_flash[at] = held[at] - count, on_flash[at] + size
                gained, buffer = gained + gain(count, size), max(buffer, longest)
                if gained - buffer >= excess:
                    yield Stored(gained - buffer, tuple(on_flash), tuple(held))


def store(specs: Sequence[StageSpec], psram: bool, excess: int, part: Slice | None = None) -> Stored:
    """The least that frees `excess` bytes of heap. If nothing does, it frees none."""
    return next(ways_to_store(specs, psram, excess, part), ALL_IN_THE_HEAP) if excess > 0 else ALL_IN_THE_HEAP


def most_freed(specs: Sequence[StageSpec], psram: bool) -> int:
    return max((each.freed for each in ways_to_store(specs, psram)), default=0)
