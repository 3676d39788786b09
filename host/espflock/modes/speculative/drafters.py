"""Drafters: tables of a few sizes, each with its share of right guesses.

They are made on the PC from texts that the float model writes, and kept in the cache.
"""

import contextlib
import functools
import hashlib
import re
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from espflock import locations
from espflock.files import write_whole
from espflock.models.float_reference import FloatReference
from espflock.models.llama import Llama, parameter_count
from espflock.models.model import Model
from espflock.models.tokenizer import Tokenizer
from espflock.modes.interface import Weights
from espflock.modes.speculative import table
from espflock.modes.speculative.table import Ints

_VERSION = 2
_WARM = 0.8  # the temperature of the second acceptance rate
_WARM_EVERY = 4  # texts. These also give the next batch its sentences
_TEXTS_AT_ONCE = 256
_DRAWN = 64  # of their openings, at least
_STOP = re.compile(r"[.!?]\W?$")
_LENGTH = 64
_OPENING = 15  # the most tokens that stand for a prompt
_HOT = 1.2  # their temperature, since people write what the model would not
_HOTTEST = 3  # of the first token, or nearly all texts would begin alike
_FEWEST_TOKENS = 100_000
_WEIGHTS_A_TOKEN = 5  # a larger model has more to say
_PRODUCTS = 2e12  # weights times tokens: about a minute
_ALWAYS_UPLOADED = 36_000  # bytes
_WEIGHTS_A_BYTE = 7  # of a larger table, which so adds little to the first upload

# By size, the shares at temperature 0 and at the warm one: for stories260K, and for stories3M.
_VOCABULARIES = (512, 4096)
_TYPICAL = {
    432_000: ((0.85, 0.6), (0.49, 0.36)),
    144_000: ((0.85, 0.57), (0.49, 0.35)),
    36_000: ((0.85, 0.52), (0.49, 0.31)),
    9_000: ((0.82, 0.45), (0.42, 0.27)),
    1_500: ((0.72, 0.34), (0.29, 0.2)),
}


@dataclass(frozen=True)
class Drafter:
    size: int
    cold: float  # the share of right guesses at temperature 0
    warm: float
    table: bytes | None = None  # None where the shares are only typical ones

    def acceptance(self, temperature: float) -> float:
        return float(self.cold * min(self.warm / self.cold, 1) ** (temperature / _WARM) ** 1.5)


def typical(model: Model) -> list[Drafter]:
    """The largest first. The more tokens there are, the more each says, and the harder it is to guess."""
    weights = sum(layout.weight_bytes for stage in model.stages for layout in stage.layouts.values())
    between = functools.partial(np.interp, np.log(model.stages[0].header.inner), np.log(_VOCABULARIES))
    return [
        Drafter(size, float(between(cold)), float(between(warm)))
        for size, (cold, warm) in _TYPICAL.items()
        if size <= max(_ALWAYS_UPLOADED, weights / _WEIGHTS_A_BYTE)
    ]


def drafters(weights: Weights) -> list[Drafter]:
    """The largest first."""
    model, adapter = weights.model, weights.adapter
    sizes = [each.size for each in typical(model)]
    identity = f"{_VERSION} {model.sha256} {adapter and adapter.sha256} {model.source.tokenizer.start}"
    path = (
        locations.cache_dir() / "drafters" / hashlib.sha256(f"{identity} {sizes}".encode()).hexdigest()[:24]
    )
    try:
        stored = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        stored = _make(weights, sizes)
        with contextlib.suppress(OSError):  # it can be made again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, safetensors.numpy.save(stored))
    return [
        Drafter(size, cold, warm, stored[str(size)].tobytes())
        for size, (cold, warm) in zip(sizes, stored["acceptance"].tolist(), strict=True)
    ]


def _make(weights: Weights, sizes: list[int]) -> dict[str, np.ndarray]:
    source = weights.model.source
    llama = weights.adapter.merged(source.llama) if weights.adapter else source.llama
    parameters = parameter_count(llama.shape)
    wanted = min(max(_FEWEST_TOKENS, parameters / _WEIGHTS_A_TOKEN), _PRODUCTS / parameters)
    count = max(int(wanted / _TEXTS_AT_ONCE / _LENGTH), 1)
    weights.observer.phase("Building the drafter's table, on the PC", count + 1, "batches")
    batches: list[tuple[Ints, Ints]] = []
    sentences: list[Ints] = []
    for seed in range(count + 1):
        # Greedy texts teach the table most. The last batch tests it, at both temperatures.
        warm_every = _WARM_EVERY if seed < count else 2
        batches.append(_write(llama, source.tokenizer, seed, sentences, warm_every))
        sentences = _sentences(batches[-1][0][::_WARM_EVERY], source.tokenizer)
        weights.observer.advance(1)
    unseen, ended = batches.pop()
    entries = table.learn(*map(np.concatenate, zip(*batches, strict=True)))
    tables = {str(size): table.pack(entries, size) for size in sizes}
    acceptance = []
    for each in tables.values():
        right = (table.guess(each, unseen)[0][:, :-1] == unseen[:, 1:])[:, _OPENING:]
        live = (ended[:, :-1] >= 0)[:, _OPENING:]
        acceptance.append(
            [(right[odd::2][live[odd::2]].sum() + 1) / (live[odd::2].sum() + 2) for odd in (1, 0)]
        )
    made = {name: np.frombuffer(each, np.uint8) for name, each in tables.items()}
    return made | {"acceptance": np.array(acceptance)}


def _sentences(texts: Ints, tokenizer: Tokenizer) -> list[Ints]:
    """What follows each end of a sentence, as far as an opening goes."""
    stops = [each for each in np.unique(texts).tolist() if _STOP.search(tokenizer.decode([each]))]
    rows, columns = np.nonzero(np.isin(texts[:, : -_OPENING - 1], stops))
    return [texts[row, at : at + _OPENING] for row, at in zip(rows, columns + 1, strict=True)]


def _write(
    llama: Llama, tokenizer: Tokenizer, seed: int, sentences: list[Ints], warm_every: int
) -> tuple[Ints, Ints]:
    """Texts, of which all but the warm ones are greedy; and the likeliest token after each position.

    Most open with one of the `sentences`, as a prompt does. The others draw their openings.
    """
    length, rng = min(_LENGTH, llama.shape.max_context), np.random.default_rng(seed)
    temperatures = np.zeros((_TEXTS_AT_ONCE, length), np.float32)
    temperatures[::warm_every] = _WARM
    is_opening = np.arange(length) < rng.integers(_OPENING // 3, _OPENING + 1, (_TEXTS_AT_ONCE, 1))
    temperatures[is_opening] = _HOT
    temperatures[:, 0] = rng.uniform(_HOT, _HOTTEST, _TEXTS_AT_ONCE)
    texts = np.full((_TEXTS_AT_ONCE, length + 1), tokenizer.start)
    is_given = np.zeros_like(is_opening)
    for row, chosen in zip(range(_DRAWN, _TEXTS_AT_ONCE), rng.permutation(len(sentences)), strict=False):
        texts[row, 1 : _OPENING + 1], is_given[row] = sentences[chosen], is_opening[row]
    temperatures[is_given] = 0
    likeliest = np.empty((_TEXTS_AT_ONCE, length), np.int64)
    step = FloatReference(llama).side_by_side(_TEXTS_AT_ONCE, length)
    for position in range(length):
        logits = step(texts[:, position], position)
        likeliest[:, position] = logits.argmax(axis=1)
        np.copyto(texts[:, position + 1], likeliest[:, position], where=~is_given[:, position])
        drawing = np.flatnonzero(temperatures[:, position])
        gaps = logits[drawing] - logits[drawing, likeliest[drawing, position], None]
        masses = np.exp(gaps / temperatures[drawing, position, None]).cumsum(axis=1)
        drawn = masses[:, -1:] * rng.random((len(drawing), 1), np.float32)
        texts[drawing, position + 1] = (masses < drawn).sum(axis=1)
    likeliest[:, 1:][np.isin(texts[:, 1:-1], list(tokenizer.end_tokens)).cumsum(axis=1) > 0] = -1
    return texts[:, :-1], likeliest
