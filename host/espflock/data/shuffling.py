"""Orders that follow from a seed alone."""

import hashlib

import numpy as np


def shuffled(count: int, *seed: object) -> list[int]:
    """By hash, since no library promises the same order in its next release."""
    digests = (hashlib.sha256(repr((*seed, index)).encode()).digest() for index in range(count))
    keys = np.fromiter((int.from_bytes(digest[:8]) for digest in digests), np.uint64, count)
    order: list[int] = keys.argsort(kind="stable").tolist()
    return order
