"""Elastic weight consolidation: how much each master matters to what an adapter has learned.

The measure is its squared gradient on text that the adapter itself writes, so the old text is not needed.
"""

from espflock.data.corpus import Window
from espflock.models.adapter import Adapter
from espflock.models.reference.fixed import (
    MEAN_IMPORTANCE,
    MEASURE,
    WEIGHT_ONE,
    temperature_to_fixed,
    to_16_bits,
)
from espflock.models.tokenizer import Tokenizer
from espflock.modes.interface import Mode, Prompt, Sampling, Step
from espflock.progress import Observer

_TEXTS = 16
_TEMPERATURE = 1


def pull(share: float) -> int:
    """For an update that takes a master of mean gradient this share of the way back."""
    return to_16_bits(share, (1 << 22) // (MEAN_IMPORTANCE * _TEXTS))


def consolidate(mode: Mode, tokenizer: Tokenizer, context: int, seed: int, observer: Observer) -> Adapter:
    """The mode's anchored adapter, with its importance."""
    observer.phase("Recalling what the adapter knows", _TEXTS * context)
    texts = [[tokenizer.start] for _ in range(_TEXTS)]
    prompts = dict.fromkeys(range(_TEXTS), Prompt([tokenizer.start], context))
    sampling = Sampling(temperature_to_fixed(_TEMPERATURE), seed, tuple(tokenizer.end_tokens))
    for number, token in mode.generate(prompts, sampling):
        texts[number].append(token)
        observer.advance(1)
    observer.phase("Measuring what matters to it")
    windows = [Window([*text, tokenizer.end][: context + 1]) for text in texts]
    return mode.consolidate([Step([window], [WEIGHT_ONE], MEASURE) for window in windows])
