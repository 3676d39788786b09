"""The drafter: a hash table from the last few tokens to the model's likeliest next one.

An entry is a check byte, then the token plus 1 in two bytes. The longest history that has an entry decides.
Tables of a few sizes are made on the PC from texts that the float model writes, and kept in the cache.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from espflock import locations
from espflock.files import write_whole
from espflock.models.float_reference import FloatReference
from espflock.models.llama import Llama, parameter_count
from espflock.models.tokenizer import Tokenizer
from espflock.modes.interface import Weights

Ints = NDArray[np.int64]

_VERSION = 1
_ENTRY_BYTES = 3
_HISTORY = 6
_WARM = 0.8  # the temperature of the second acceptance rate
_TEXTS_AT_ONCE = 128
_LENGTH = 64
_OPENING = 15  # tokens that stand for a prompt
_HOT = 1.5  # their temperature, since people write what the model would not
_BATCHES = range(2, 13)
_PRODUCTS = 5e10  # weights times tokens: some seconds


@dataclass(frozen=True)
class Drafter:
    size: int
    cold: float  # the share of right guesses at temperature 0
    warm: float
    table: bytes | None = None  # None where the shares are only typical ones

    def acceptance(self, temperature: float) -> float:
        return float(self.cold * (self.warm / self.cold) ** (temperature / _WARM) ** 1.5)


TYPICAL = (Drafter(36_000, 0.8, 0.52), Drafter(9_000, 0.77, 0.47), Drafter(1_500, 0.68, 0.34))


def drafters(weights: Weights) -> list[Drafter]:
    """The largest first."""
    model, adapter = weights.model, weights.adapter
    identity = f"{_VERSION} {model.sha256} {adapter and adapter.sha256} {model.source.tokenizer.start}"
    path = locations.cache_dir() / "drafters" / hashlib.sha256(identity.encode()).hexdigest()[:24]
    try:
        stored = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        stored = _make(weights)
        with contextlib.suppress(OSError):  # it can be made again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, safetensors.numpy.save(stored))
    return [
        Drafter(each.size, cold, warm, stored[str(each.size)].tobytes())
        for each, (cold, warm) in zip(TYPICAL, stored["acceptance"].tolist(), strict=True)
    ]


def _make(weights: Weights) -> dict[str, np.ndarray]:
    source = weights.model.source
    llama = weights.adapter.merged(source.llama) if weights.adapter else source.llama
    wanted = _PRODUCTS / parameter_count(llama.shape) / _TEXTS_AT_ONCE / _LENGTH
    count = int(np.clip(wanted, _BATCHES[0], _BATCHES[-1]))
    weights.observer.phase("Building the drafter's table, on the PC", count + 1, "batches")
    batches = []
    for seed in range(count + 1):
        batches.append(_write(llama, source.tokenizer, seed))
        weights.observer.advance(1)
    unseen, ended = batches.pop()
    texts, likeliest = map(np.concatenate, zip(*batches, strict=True))
    tables = {str(each.size): build_table(texts, likeliest, each.size) for each in TYPICAL}
    acceptance = []
    for each in tables.values():
        right = (guess(each, unseen)[:, :-1] == unseen[:, 1:])[:, _OPENING:]
        live = (ended[:, :-1] >= 0)[:, _OPENING:]
        acceptance.append(
            [(right[odd::2][live[odd::2]].sum() + 1) / (live[odd::2].sum() + 2) for odd in (0, 1)]
        )
    made = {name: np.frombuffer(each, np.uint8) for name, each in tables.items()}
    return made | {"acceptance": np.array(acceptance)}


def _write(llama: Llama, tokenizer: Tokenizer, seed: int) -> tuple[Ints, Ints]:
    """Texts, of which every other one turns greedy; and the likeliest token after each position."""
    length, rng = min(_LENGTH, llama.shape.max_context), np.random.default_rng(seed)
    texts = np.full((_TEXTS_AT_ONCE, length + 1), tokenizer.start)
    likeliest = np.empty((_TEXTS_AT_ONCE, length), np.int64)
    step = FloatReference(llama).side_by_side(_TEXTS_AT_ONCE, length)
    for position in range(length):
        logits = step(texts[:, position], position)
        likeliest[:, position] = logits.argmax(axis=1)
        masses = np.exp(
            (logits - logits.max(axis=1, keepdims=True)) / (_WARM if position >= _OPENING else _HOT)
        ).cumsum(axis=1)
        texts[:, position + 1] = (masses < masses[:, -1:] * rng.random((len(texts), 1), np.float32)).sum(
            axis=1
        )
        if position >= _OPENING:
            texts[::2, position + 1] = likeliest[::2, position]
    likeliest[:, 1:][np.isin(texts[:, 1:-1], list(tokenizer.end_tokens)).cumsum(axis=1) > 0] = -1
    return texts[:, :-1], likeliest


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
    raw = np.frombuffer(table, np.uint8).reshape(-1, _ENTRY_BYTES).astype(np.int64)
    entries, guesses = np.stack([raw[:, 0], raw[:, 1] | raw[:, 2] << 8]), np.full_like(texts, -1)
    for place, check in _hashes(texts):
        guesses = _look_up(entries, place, check, guesses)
    return guesses


def build_table(texts: Ints, likeliest: Ints, size: int) -> bytes:
    """`likeliest` is -1 where a text has ended. A place goes to the entry that mends the most guesses."""
    entries, worth = np.zeros((2, size // _ENTRY_BYTES), np.int64), np.zeros(size // _ENTRY_BYTES, np.int64)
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
