"""The drafter: a hash table from the last few tokens to the model's likeliest next one.

An entry is a check byte, then the token plus 1 in two bytes. The longest history that has an entry decides.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

ENTRY_BYTES = 3
_HISTORY = 6

Ints = NDArray[np.int64]


def _hashes(texts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each length of history in turn, two hashes at each position, as the board makes them."""
    place, check = np.zeros_like(texts), np.zeros_like(texts)
    for back in range(_HISTORY):
        tokens = np.pad(texts + 1, ((0, 0), (back, 0)))[:, : texts.shape[1]]
        place, check = (place * 1021 + tokens) % 1048573, (check * 251 + tokens) % 65521
        yield place, check & 255


def _look_up(entries: Ints, place: Ints, check: Ints, guesses: Ints) -> Ints:
    checks, tokens = entries[:, place % entries.shape[1]]
    return np.where((checks == check) & (tokens > 0), tokens - 1, guesses)


def guess(table: bytes, texts: Ints) -> Ints:
    """The token after each position, or -1."""
    raw = np.frombuffer(table, np.uint8).reshape(-1, ENTRY_BYTES).astype(np.int64)
    entries, guesses = np.stack([raw[:, 0], raw[:, 1] | raw[:, 2] << 8]), np.full_like(texts, -1)
    for place, check in _hashes(texts):
        guesses = _look_up(entries, place, check, guesses)
    return guesses


def build(texts: Ints, likeliest: Ints, size: int) -> bytes:
    """`likeliest` is -1 where a text has ended. A place goes to the entry that mends the most guesses."""
    entries, worth = np.zeros((2, size // ENTRY_BYTES), np.int64), np.zeros(size // ENTRY_BYTES, np.int64)
    live = likeliest >= 0
    wanted, levels = likeliest[live], [(place[live], check[live]) for place, check in _hashes(texts)]
    for length, (place, check) in enumerate(levels):
        guesses = np.full_like(wanted, -1)
        for shorter in levels[:length]:
            guesses = _look_up(entries, *shorter, guesses)
        keys, which = np.unique(place << 8 | check, return_inverse=True)
        pairs, counts = np.unique(which << 16 | wanted, return_counts=True)
        gains = counts - np.bincount(which, guesses == wanted).astype(np.int64)[pairs >> 16]
        slots = (keys[pairs >> 16] >> 8) % len(worth)
        by_gain = np.argsort(-gains, kind="stable")
        best = by_gain[np.unique(slots[by_gain], return_index=True)[1]]
        best = best[gains[best] > np.maximum(worth[slots[best]], min(length, 1))]  # once is only chance
        worth[slots[best]] = gains[best]
        entries[:, slots[best]] = keys[pairs[best] >> 16] & 255, (pairs[best] & 65535) + 1
    return np.stack([entries[0], entries[1] & 255, entries[1] >> 8], axis=1).astype(np.uint8).tobytes()
