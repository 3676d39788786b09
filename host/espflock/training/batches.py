"""The order of a pass over the windows, and which of them share an update."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from espflock.data.corpus import Window
from espflock.data.shuffling import shuffled

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples lie most evenly round a circle


def varied(windows: Sequence[Window], order: Sequence[int]) -> list[int]:
    """Another order, in which any few pairs in a row have unlike answers.

    A batch's gradient is then nearer to that of all the data, so a task takes fewer tokens.
    """
    by_answer = sorted(order, key=lambda at: [*(each := windows[at]).tokens[each.unscored + 1 :]])
    turns = sorted(range(len(order)), key=lambda turn: (turn + order[0]) * _GOLDEN % 2**32)
    return [at for _, at in sorted(zip(turns, by_answer, strict=True))]


def one_pass(windows: Sequence[Window], targets: int, varies: bool, *seed: object) -> Iterator[Window]:
    """It ends after so many `targets`, in the middle of a window if need be."""
    order = shuffled(len(windows), "epoch", *seed)
    for at in varied(windows, order) if varies else order:
        if targets <= 0:
            return
        window = windows[at]
        yield dataclasses.replace(window, tokens=window.tokens[: window.unscored + targets + 1])
        targets -= window.targets


def batches(windows: Iterable[Window], size: int, short: float) -> Iterator[tuple[list[Window], bool]]:
    """Each batch, and whether it is the last.

    A window of fewer than `short` positions is not worth an update, so it joins a batch without counting.
    Likewise, a last batch that is under half full joins the one before it, unless `short` is 0.
    """
    full: list[Window] = []
    filling: list[Window] = []
    count = 0
    for window in windows:
        filling.append(window)
        count += window.positions >= short
        if count == size:
            if full:
                yield full, False
            full, filling, count = filling, [], 0
    if full and count and (2 * count >= size or not short):
        yield full, False
        full = []
    yield full + filling, True
