"""Which expert's text a prompt is most like: naive Bayes over hashed runs of up to three tokens.

The table has a row for each bucket, with a byte for each expert: how much rarer that run is in its text
than in the text where it is commonest, in eighths of a bit. `flock.modes.experts` reads it alike.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

BUCKETS = 8191
_HISTORY = 3
_POOLED = 0.1  # of each expert's shares comes from all texts, since its own lacks most runs
_STEPS_A_BIT = 8

Table = NDArray[np.uint8]


def _buckets(tokens: Sequence[int]) -> NDArray[np.int64]:
    """Of the runs that end at each token but the first."""
    ids, places, found = np.asarray(tokens, np.int64) + 1, np.zeros(len(tokens), np.int64), []
    for back in range(min(_HISTORY, len(ids))):
        places[back:] = (places[back:] * 1021 + ids[: len(ids) - back]) % 1048573
        found.append(places[max(back, 1) :] % BUCKETS)
    return np.concatenate(found)


def build(texts: Sequence[Iterable[Sequence[int]]]) -> Table:
    """From each expert's windows. A long text makes its expert no likelier than a short one."""
    counts = np.zeros((len(texts), BUCKETS))
    for own, windows in zip(counts, texts, strict=True):
        for tokens in windows:
            np.add.at(own, _buckets(tokens), 1)
    totals = counts.sum(axis=1, keepdims=True)
    pooled = ((counts + _POOLED) / (totals + _POOLED * BUCKETS)).mean(axis=0)
    shares = (1 - _POOLED) * counts / totals + _POOLED * pooled
    penalties = np.rint(_STEPS_A_BIT * np.log2(shares.max(axis=0) / shares))
    return np.ascontiguousarray(penalties.clip(0, 255).T, np.uint8)


def route(table: Table, tokens: Sequence[int]) -> int:
    """The first of equals."""
    return int(table[_buckets(tokens)].sum(axis=0).argmin())
