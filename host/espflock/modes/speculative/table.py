"""The table of guesses: a hash table from the last few tokens to the likeliest next one.

An entry has two 16-bit words: the token, and then 12 bits that check the history above 4 of confidence. An
empty one is zero. The longest history that has an entry decides, unless the text itself offers a surer guess.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Shares = NDArray[np.float64]

_ENTRY_BYTES = 4
_HISTORY = 6
_SURE = 16  # a confidence of 1
_COPY_CONFIDENCE = 3  # for each token that matches
_LONGEST_MATCH = 4
_RECALL = 64  # tokens among which a match is looked for
_DOUBT = 4  # samples that a shorter history is worth, for each token that has followed the longer one
_CHANCE = 0.8  # of a history's samples, that say nothing about how often it will come again


class Entries(NamedTuple):
    places: Ints
    words: Ints  # (entries, 2)


def _hashes(texts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each length of history in turn, two hashes at each position, as the board makes them."""
    place, check = np.zeros_like(texts), np.zeros_like(texts)
    for back in range(_HISTORY):
        tokens = np.pad(texts + 1, ((0, 0), (back, 0)))[:, : texts.shape[1]]
        place, check = (place * 1021 + tokens) % 1048573, (check * 251 + tokens) % 65521
        yield place, check & 4095


def learn(texts: Ints, likeliest: Ints) -> Entries:
    """An entry for each history, the most useful first. `likeliest` is -1 where a text has ended."""
    live = likeliest >= 0
    wanted = likeliest[live]
    # For each sample, what the history that is one shorter gives: its token's share, a guess, and its share.
    own, guessed, confidence = np.zeros(len(wanted)), np.zeros_like(wanted), np.zeros(len(wanted))
    levels = []
    for place, check in _hashes(texts):
        keys, history = np.unique((place << 12 | check)[live], return_inverse=True)
        pairs, pair = np.unique(history << 16 | wanted, return_inverse=True)
        samples, doubt = np.bincount(history), _DOUBT * np.bincount(pairs >> 16)
        own = (np.bincount(pair)[pair] + doubt[history] * own) / (samples + doubt)[history]
        by_share = np.argsort(history + (1 - own) / 2)
        best = by_share[samples.cumsum() - samples]
        before = confidence[best]
        kept = (np.bincount(history, wanted == guessed) + doubt * before) / (samples + doubt)
        tokens, shares = np.where(own[best] > kept, wanted[best], guessed[best]), np.maximum(own[best], kept)
        # By Brier's score, which rewards a better token and a truer confidence alike.
        worth = (samples - _CHANCE) * (shares**2 - 2 * before * kept + before**2)
        second = (keys & 4095) << 4 | np.clip(np.rint(shares * _SURE), 1, _SURE - 1).astype(np.int64)
        levels.append((worth, keys >> 12, np.stack([tokens, second], axis=1)))
        guessed, confidence = tokens[history], shares[history]
    worth, places, words = map(np.concatenate, zip(*levels, strict=True))
    order = np.argsort(-worth, kind="stable")
    return Entries(places[order], words[order])


def pack(entries: Entries, size: int) -> bytes:
    """A place goes to the first entry that asks for it."""
    table = np.zeros((size // _ENTRY_BYTES, 2), "<u2")
    places, first = np.unique(entries.places % len(table), return_index=True)
    table[places] = entries.words[first]
    return table.tobytes()


def guess(table: bytes, texts: Ints) -> tuple[Ints, Ints]:
    """The token after each position, and the confidence in it, in sixteenths."""
    words = np.frombuffer(table, "<u2").reshape(-1, 2).astype(np.int64)
    found = np.zeros((*texts.shape, 2), np.int64)
    for place, check in _hashes(texts):
        entry = words[place % len(words)]
        found = np.where((entry[..., 1:] >> 4 == check[..., None]) & (entry[..., 1:] > 0), entry, found)
    tokens, confidence = found[..., 0], found[..., 1] & 15
    copied, sure = _copy(texts)
    both = confidence + (_SURE - confidence) * sure // _SURE
    confidence, is_surer = np.where(copied == tokens, both, np.maximum(confidence, sure)), sure > confidence
    return np.where(is_surer, copied, tokens), confidence


def _copy(texts: Ints) -> tuple[Ints, Ints]:
    """What followed the longest and latest match of each text's end with the text before."""
    copied, longest = np.zeros_like(texts), np.zeros_like(texts)
    for distance in range(min(texts.shape[1], _RECALL) - 1, 0, -1):
        same = np.pad(texts[:, distance:] == texts[:, :-distance], ((0, 0), (distance, 0)))
        matched = np.zeros_like(texts)
        for _ in range(_LONGEST_MATCH):
            matched = same * (1 + np.roll(matched, 1, axis=1) * (np.arange(texts.shape[1]) > 0))
        copied = np.where(same & (matched >= longest), np.roll(texts, distance - 1, axis=1), copied)
        longest = np.maximum(longest, matched)
    return copied, _COPY_CONFIDENCE * longest
