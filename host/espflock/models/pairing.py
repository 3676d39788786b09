"""Asking a model whether a tokenizer is its own, and how it ends a text. No file says either reliably."""

import difflib
import itertools
import math
import random
from collections.abc import Mapping

import numpy as np

from espflock.errors import UserError
from espflock.models.float_reference import FloatReference, log_chances
from espflock.models.llama import Floats, Llama, parameter_count
from espflock.models.tokenizer import Tokenizer
from espflock.models.tokenizer.sample import STORY

# Of the loss on English to that with shuffled ids. docs/models.md has the figures on either side.
_MAX_LOSS_RATIO = 0.78
_WINDOW = 128
_FEWEST_MERGED = 16
_MIN_STRUCTURE = 1.25  # random weights give 1
_MAX_ENTROPY = 0.8  # of that of a blind guess
_OWN_TOKENS, _OWN_WORK = 1024, 2e9  # the most tokens, and parameters times tokens, that the model writes
_FEWEST_MISFITS = 16


def check(name: str, llama: Llama, tokenizer: Tokenizer) -> None:
    """Under its own tokenizer, a model finds English far likelier than the same ids shuffled.

    No fixed loss would do, since a model trained on other text also scores badly.
    """
    windows = _windows(llama, tokenizer)
    swaps = _swaps(tokenizer)
    model = FloatReference(llama)

    def loss(changes: Mapping[int, int]) -> float:
        scores = [model.score([changes.get(token, token) for token in window])[0] for window in windows]
        return float(np.concatenate(scores).mean())

    if not windows or (own := loss({})) <= _MAX_LOSS_RATIO * (shuffled := loss(swaps)):
        return
    if _is_trained(llama, windows[0]) and not _writes_as_tokenised(llama, tokenizer, swaps):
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
    best = np.max([log_chances(model.logits(window)).max(axis=0) for window in windows], axis=0)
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
    chances = log_chances(FloatReference(llama).logits(window))
    entropy = -(np.exp(chances) * chances).sum(axis=1).mean()
    return (
        bool(entropy < _MAX_ENTROPY * math.log(llama.shape.vocabulary))
        and _structure(llama.classifier) > _MIN_STRUCTURE
    )


def _structure(matrix: Floats) -> float:
    """How unevenly the rows spread over directions, against rows drawn at random."""
    gram = (matrix.T @ matrix).astype(np.float64)
    return float((gram**2).sum() / np.trace(gram) ** 2 / sum(1 / size for size in matrix.shape))


def _writes_as_tokenised(llama: Llama, tokenizer: Tokenizer, swaps: Mapping[int, int]) -> bool:
    """In any language, a model cuts its own text as its tokenizer would, and shuffled ids do not."""
    length = min(llama.shape.max_context, _WINDOW // 2)
    count = int(min(_OWN_TOKENS, _OWN_WORK / parameter_count(llama.shape))) // length
    model = FloatReference(llama)
    drawn = (model.generate([tokenizer.start], length, temperature=0.8, seed=seed) for seed in range(count))
    texts = [
        list(text)
        for tokens in drawn
        for special, text in itertools.groupby(tokens, tokenizer.special.__contains__)
        if not special
    ]

    def misfits(changes: Mapping[int, int]) -> int:
        """A text's first token is left out, since it alone may gain or lose a space."""
        total = 0
        for text in texts:
            written = [changes.get(token, token) for token in text]
            again = tokenizer.encode(tokenizer.decode([tokenizer.start, *written]))[1:]
            matches = difflib.SequenceMatcher(None, written[1:], again, autojunk=False).get_matching_blocks()
            total += len(written) - 1 - sum(match.size for match in matches)
        return total

    return misfits(swaps) >= max(_FEWEST_MISFITS, 8 * misfits({}))
