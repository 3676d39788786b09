"""Tables of a few sizes, made on the PC from texts that the float model writes, and kept in the cache."""

import contextlib
import hashlib
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from espflock import locations
from espflock.files import write_whole
from espflock.models.float_reference import FloatReference
from espflock.models.llama import Llama, parameter_count
from espflock.models.tokenizer import Tokenizer
from espflock.modes.job import Weights
from espflock.modes.speculative import table
from espflock.modes.speculative.table import Ints

_VERSION = 1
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
    tables = {str(each.size): table.build(texts, likeliest, each.size) for each in TYPICAL}
    acceptance = []
    for each in tables.values():
        right = (table.guess(each, unseen)[:, :-1] == unseen[:, 1:])[:, _OPENING:]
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
