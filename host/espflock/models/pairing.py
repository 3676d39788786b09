"""Asking a model whether a tokenizer is its own, and how it ends a text. No file says either reliably."""

import math
import random
from collections.abc import Mapping

import numpy as np

from espflock.errors import UserError
from espflock.models.float_reference import FloatReference, log_probabilities
from espflock.models.llama import Floats, Llama
from espflock.models.tokenizer import STORY, Tokenizer

# Of the loss on English to that with shuffled ids. docs/reference/performance.md has measured figures.
_MAX_LOSS_RATIO = 0.78
_WINDOW = 128
_FEWEST_MERGED = 16
_MIN_STRUCTURE = 1.25  # random weights give 1
_MAX_ENTROPY = 0.8  # of that of a blind guess


def check(name: str, llama: Llama, tokenizer: Tokenizer) -> None:
    """Under its own tokenizer, a model finds English far likelier than the same ids shuffled.

    No fixed loss would do, since a model trained on other text also scores badly.
    """
    windows = _windows(llama, tokenizer)
    model = FloatReference(llama)

    def loss(changes: Mapping[int, int]) -> float:
        scores = [model.score([changes.get(token, token) for token in window])[0] for window in windows]
        return float(np.concatenate(scores).mean())

    if not windows or (own := loss({})) <= _MAX_LOSS_RATIO * (shuffled := loss(_swaps(tokenizer))):
        return
    if _is_trained(llama, windows[0]):
        raise UserError(
            f"The tokenizer has the right size for {name}, but seems to belong to another model, so the text "
            f"would be gibberish: plain English has a loss of {own:.1f}, "
            f"and {shuffled:.1f} with its ids shuffled.\n"
            "Give --tokenizer the one that the model was trained with. "
            "If this is that one, and the model knows no English, add --trust-tokenizer."
        )


def closing_token(llama: Llama, tokenizer: Tokenizer) -> int:
    """A llama2.c model ends a text with the start token, even after a converter has named another."""
    if tokenizer.end == tokenizer.start or not (windows := _windows(llama, tokenizer)):
        return tokenizer.end
    model = FloatReference(llama)
    best = np.max([log_probabilities(model.logits(window)).max(axis=0) for window in windows], axis=0)
    # An id that never was a target stays some 12 to 19 nats below the one that ends the model's texts.
    never_used = best[tokenizer.start] > max(best[tokenizer.end] + 8, -7)
    return tokenizer.start if never_used else tokenizer.end


def _windows(llama: Llama, tokenizer: Tokenizer) -> list[list[int]]:
    tokens, step = tokenizer.encode(STORY)[: 2 * _WINDOW], min(llama.shape.max_context, _WINDOW)
    return [tokens[at : at + step + 1] for at in range(0, len(tokens) - 1, step)]


def _swaps(tokenizer: Tokenizer) -> dict[int, int]:
    """Bytes are left in place where possible: a model knows that they are rare, under any tokenizer."""
    ordinary = [token for token in range(tokenizer.size) if token not in tokenizer.special]
    merged = [token for token in ordinary if len(tokenizer.spelling(token)) > 1]
    tokens = merged if len(merged) >= _FEWEST_MERGED else ordinary
    return dict(zip(tokens, random.Random(0).sample(tokens, len(tokens)), strict=True))


def _is_trained(llama: Llama, window: list[int]) -> bool:
    """Random weights prefer no tokenizer. Training makes a model sure, and its head's rows alike."""
    log_p = log_probabilities(FloatReference(llama).logits(window))
    entropy = -(np.exp(log_p) * log_p).sum(axis=1).mean()
    return (
        bool(entropy < _MAX_ENTROPY * math.log(llama.shape.vocabulary))
        and _structure(llama.classifier) > _MIN_STRUCTURE
    )


def _structure(matrix: Floats) -> float:
    """How unevenly the rows spread over directions, against rows drawn at random."""
    gram = (matrix.T @ matrix).astype(np.float64)
    return float((gram**2).sum() / np.trace(gram) ** 2 / sum(1 / size for size in matrix.shape))
