"""A language model with its tokenizer, in the form that loses least in integers."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.catalog import LoadedModel, load_model
from espflock.models.float_reference import FloatReference, log_probabilities
from espflock.models.llama import Llama
from espflock.models.model import Model
from espflock.models.quantise import quantise
from espflock.models.reference import packed_ids
from espflock.models.rescaling import rescaled
from espflock.models.tokenizer import STORY

# Perplexity in integers over that in float. docs/reference/performance.md has figures on either side.
GOOD_RATIO = 1.05
WORST_RATIO = 1.2

_TOKENS = 64


LanguageModel = Model[LoadedModel]


def open_language_model(
    model: FilePath,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    trained_on: str | None = None,
) -> LanguageModel:
    """`trained_on` is the hash of the model that an adapter or a run was made with.

    Rescaling changes what an adapter's inputs mean, so the rescaled model has a hash of its own.
    """
    loaded = load_model(model, tokenizer, trust_tokenizer)

    def opened(*notes: str) -> LanguageModel:
        return Model(loaded.name, quantised.sha256, quantised.stages, loaded, notes)

    tokens = loaded.tokenizer.encode(STORY)[: min(_TOKENS, loaded.shape.max_context)]
    quantised = quantise(loaded.llama)
    if (ratio := perplexity_ratio(quantised, tokens)) <= GOOD_RATIO:
        return opened()
    loss = f"In integers, {loaded.name} has about {ratio:,.2f} times the perplexity that it has in float"
    if trained_on == quantised.sha256:
        cure = "An adapter that is trained anew may get a rescaled model, which loses less."
        return opened(f"{loss}. The adapter was trained on those integers, so they stay. {cure}")
    even = rescaled(loaded.llama)
    with contextlib.suppress(UserError):  # a weight has grown past the limit
        mended = quantise(even)
        if (better := perplexity_ratio(mended, tokens)) < ratio:
            loaded, quantised, ratio = replace(loaded, llama=even, hugging_face=None), mended, better
            loss += f", and {better:,.2f} times with its outlier channels rescaled"
    if ratio > WORST_RATIO:
        raise UserError(
            f"{loss}. The limit is {WORST_RATIO}: its weights or activations differ too much in size for "
            "8 bits.\nUse another model, or one that was trained with more weight decay."
        )
    return opened(f"{loss}{', as they now are' * (loaded.llama is even)}.")


def perplexity_ratio(quantised: Model[Llama], tokens: Sequence[int]) -> float:
    """As expected if the float model chose each next token, so the text need not suit the model."""
    reference, x = quantised.reference(), packed_ids(tokens)
    while reference.body:  # each is freed with the vectors that it keeps
        x = reference.body.pop(0).forward(x, {})
    logits = reference.last.logits(x)
    ours = log_probabilities((np.ldexp(logits.values, logits.exponent) * math.log(2)).astype(np.float32))
    with np.errstate(all="ignore"):
        exact = log_probabilities(FloatReference(quantised.source).logits(tokens))
        ratio = float(np.exp((np.exp(exact) * (exact - ours)).sum(axis=1).mean()))
    return math.inf if math.isnan(ratio) else ratio
