"""A language model with its tokenizer, in the form that loses least in integers."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espflock.defaults import INT8
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models import cache, calibration, catalog
from espflock.models.catalog import LoadedModel
from espflock.models.float_reference import FloatReference, log_probabilities
from espflock.models.formats import files
from espflock.models.llama import BiasedBlock, Block, Floats, Llama, NormedBlock, Shape, is_large
from espflock.models.model import Model
from espflock.models.quantise import quantise
from espflock.models.reference import packed_ids
from espflock.models.stages.matrix import Layout
from espflock.models.stages.narrow_matrix import LAYOUTS
from espflock.models.tokenizer import STORY
from espflock.progress import Observer

# Perplexity in integers over that in float. docs/reference/performance.md has figures on either side.
GOOD_RATIO = 1.05
WORST_RATIO = 1.2

_TOKENS = 64
_FEWEST_DOUBLINGS = 3  # a trained model's columns differ by less, and evening those out does harm
_MOST_DOUBLINGS = 16

LanguageModel = Model[LoadedModel]
Sizes = NDArray[np.float64]


def open_language_model(
    model: FilePath,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    trained_on: str | None = None,
    observer: Observer | None = None,
    bits: int | None = None,
) -> LanguageModel:
    """`trained_on` is the hash of the model that an adapter or a run was made with, which also tells `bits`.

    Rescaling changes what an adapter's inputs mean, so the rescaled model has a hash of its own. So has each
    width of weights.
    """
    check_bits(bits)
    source = _Importer(model, tokenizer, trust_tokenizer, observer)
    imported, is_rescaled = source.imported(is_rescaled=False), False

    def opened(*notes: str) -> LanguageModel:
        loaded, own = source.loaded(imported, is_rescaled), imported
        if (width := _bits_for(imported.sha256, trained_on, bits)) < INT8:
            own = source.narrowed(imported, loaded, width)
            cost = f"about {own.ratio:,.2f} times the perplexity that it has in float"
            notes = (*notes, f"With {width}-bit weights, {loaded.name} has {cost}.")
        return Model(loaded.name, own.sha256, own.stages, loaded, notes)

    if imported.ratio <= GOOD_RATIO:
        return opened()
    name = source.checkpoint.name
    loss = f"In integers, {name} has about {imported.ratio:,.2f} times the perplexity that it has in float"
    if _trained_bits(imported.sha256, trained_on):
        cure = "An adapter that is trained anew may get a rescaled model, which loses less."
        return opened(f"{loss}. The adapter was trained on those integers, so they stay. {cure}")
    with contextlib.suppress(UserError):  # a weight has grown past the limit
        if (mended := source.imported(is_rescaled=True)).ratio < imported.ratio:
            imported, is_rescaled = mended, True
            loss += f", and {mended.ratio:,.2f} times with its outlier channels rescaled"
    if imported.ratio > WORST_RATIO:
        raise UserError(
            f"{loss}. The limit is {WORST_RATIO}: its weights or activations differ too much in size for "
            "8 bits.\nUse another model, or one that was trained with more weight decay."
        )
    return opened(f"{loss}{', as they now are' * is_rescaled}.")


def check_bits(bits: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in LAYOUTS):
        raise UserError(f"--bits is {bits!r}. Choose from {', '.join(map(str, LAYOUTS))}.")


def _trained_bits(sha256: str, trained_on: str | None) -> int | None:
    """The width at which the model of that float hash has the hash `trained_on`, if it has at any."""
    return next((bits for bits in LAYOUTS if calibration.sha256_at(sha256, bits) == trained_on), None)


def _bits_for(sha256: str, trained_on: str | None, asked: int | None) -> int:
    trained = _trained_bits(sha256, trained_on)
    if asked and trained and asked != trained:
        raise UserError(
            f"The adapter was trained on {trained}-bit weights, and --bits {asked} is another base model.\n"
            f"Leave out --bits, or train a new adapter with --bits {asked}."
        )
    return asked or trained or INT8


class _Importer:
    """Checks, quantises and tries a model, unless the cache has the results."""

    def __init__(
        self, model: FilePath, tokenizer: FilePath | None, trust_tokenizer: bool, observer: Observer | None
    ) -> None:
        self._given, self.checkpoint = model, catalog.open_loadable(model)
        self._is_cached = is_large(self.checkpoint.shape)
        self._observer = observer if observer and self._is_cached else Observer()
        self._plain = functools.cache(self.checkpoint.read)
        if not self._is_cached:
            self._plain()  # so that damaged weights are reported before a missing tokenizer
        self._tokenizer = self.checkpoint.tokenizer(None if tokenizer is None else Path(tokenizer))
        self._is_trusted = catalog.trusts(model, tokenizer, trust_tokenizer)
        self._story = self._tokenizer.encode(STORY)
        self._trial = self._story[: min(_TOKENS, self.checkpoint.shape.max_context)]
        self._end: int | None = None

    def imported(self, is_rescaled: bool) -> cache.Imported:
        if not self._is_cached:
            return self._import(is_rescaled)
        if not (imported := cache.find(key := self._key(is_rescaled), Layout)):
            imported = self._import(is_rescaled)
            if self._key(is_rescaled) != key:
                raise files.changed(self._given)
            cache.keep(key, imported)
        return imported

    def loaded(self, imported: cache.Imported, is_rescaled: bool) -> LoadedModel:
        checkpoint, self._tokenizer.end = self.checkpoint, imported.end
        shape = replace(checkpoint.shape, tied=bool(imported.stages[-1].header.follows_embedding))
        hub_name = None if is_rescaled else checkpoint.hugging_face
        return LoadedModel(
            checkpoint.name, shape, lambda: self._llama(is_rescaled), self._tokenizer, hub_name
        )

    def narrowed(self, imported: cache.Imported, loaded: LoadedModel, bits: int) -> cache.Imported:
        """Even a small model takes long enough for the cache."""
        key = cache.key_of([], calibration.sha256_at(imported.sha256, bits), self._trial, imported.end)
        if not (found := cache.find(key, LAYOUTS[bits])):
            whole = Model(loaded.name, imported.sha256, imported.stages, loaded.llama)
            narrow = calibration.narrowed(whole, bits, self._observer)
            self._observer.phase("Comparing it with the model in float")
            ratio = perplexity_ratio(narrow, self._trial)
            cache.keep(key, found := cache.Imported(narrow.sha256, narrow.stages, ratio, imported.end))
        return found

    def _key(self, is_rescaled: bool) -> str:
        tokenizer = self._tokenizer
        of_tokenizer = (self._story, tokenizer.size, tokenizer.start, tokenizer.end, self._is_trusted)
        checkpoint = self.checkpoint
        settings = checkpoint.shape, checkpoint.factor
        return cache.key_of(checkpoint.weights(), settings, of_tokenizer, is_rescaled)

    def _llama(self, is_rescaled: bool) -> Llama:
        return rescaled(self._plain()) if is_rescaled else self._plain()

    def _import(self, is_rescaled: bool) -> cache.Imported:
        name, observer = self.checkpoint.name, self._observer
        if self._end is None:
            observer.phase(f"Checking {name}, which is imported only once")
            self._end = catalog.check_pair(
                self._given, name, self._plain(), self._tokenizer, self._is_trusted
            )
        quantised = quantise(self._llama(is_rescaled), observer)
        observer.phase("Comparing it with the model in float")
        ratio = perplexity_ratio(quantised, self._trial)
        return cache.Imported(quantised.sha256, quantised.stages, ratio, self._end)


def perplexity_ratio(quantised: Model[Llama], tokens: Sequence[int]) -> float:
    """As expected if the float model chose each next token, so the text need not suit the model."""
    reference = quantised.reference()
    logits = reference.last.logits(reference.forward(packed_ids(tokens)))
    ours = log_probabilities((np.ldexp(logits.values, logits.exponent) * math.log(2)).astype(np.float32))
    with np.errstate(all="ignore"):
        exact = log_probabilities(FloatReference(quantised.source).logits(tokens))
        ratio = float(np.exp((np.exp(exact) * (exact - ours)).sum(axis=1).mean()))
    return math.inf if math.isnan(ratio) else ratio


def rescaled(llama: Llama) -> Llama:
    """The same model, with outlier channels evened out so that int8 holds its matrices.

    A row of weights has one scale, so one large column leaves few bits for the others. Dividing a column and
    multiplying the gain or the row that feeds it changes no output. Powers of two round nothing.
    """
    shape = llama.shape
    llama = llama.with_blocks(lambda _, block: _rescaled_feedforward(_rescaled_attention(block, shape)))
    if llama.shape.tied:  # the embedding's columns pass through norms, which would change
        return llama
    factors = _factors(_columns(llama.classifier))
    return replace(llama, final_gain=llama.final_gain * factors, classifier=llama.classifier / factors)


def _rescaled_attention(block: Block, shape: Shape) -> Block:
    def shared(sizes: Sizes, together: int = 1) -> Sizes:
        """The largest of each channel of a key head, over its query heads and `together` neighbours."""
        grouped = sizes.reshape(shape.kv_heads, -1, shape.head_size // together, together)
        largest: Sizes = grouped.max(axis=(1, 3)).repeat(together)
        return largest

    def spread(factors: Floats) -> Floats:
        return factors.reshape(shape.kv_heads, -1).repeat(shape.heads // shape.kv_heads, axis=0).ravel()

    values = _factors(shared(_columns(block.o)))
    # RoPE mixes pairs of rows. Queries and keys get half of their difference each.
    keys = _factors(np.sqrt(shared(_columns(block.q.T), 2) / shared(_columns(block.k.T), 2)))
    if isinstance(block, NormedBlock):  # whose norms would undo it
        keys = np.ones_like(keys)
    if isinstance(block, BiasedBlock):
        biases = {"q_bias": block.q_bias / spread(keys), "k_bias": block.k_bias * keys}
        block = replace(block, v_bias=block.v_bias * values, **biases)
    q, k, v = block.q / spread(keys)[:, None], block.k * keys[:, None], block.v * values[:, None]
    inputs = _factors(np.max([_columns(each) for each in (q, k, v)], axis=0))
    gain, o = block.attention_gain * inputs, block.o / spread(values)
    return replace(block, attention_gain=gain, q=q / inputs, k=k / inputs, v=v / inputs, o=o)


def _rescaled_feedforward(block: Block) -> Block:
    hidden = _factors(_columns(block.down))
    up, down = block.up * hidden[:, None], block.down / hidden
    inputs = _factors(np.maximum(_columns(block.gate), _columns(up)))
    gain = block.feedforward_gain * inputs
    return replace(block, feedforward_gain=gain, gate=block.gate / inputs, up=up / inputs, down=down)


def _columns(matrix: Floats) -> Sizes:
    """Each one's largest weight over the usual one, with all rows made alike. No sum, so no PC differs."""
    magnitudes = np.abs(matrix)
    rows = np.median(magnitudes, axis=1, keepdims=True)
    sizes = (magnitudes / np.where(rows > 0, rows, np.inf)).max(axis=0).astype(np.float64)
    usual = np.median(sizes) or 1.0
    return np.where(sizes > 0, sizes / usual, 1)


def _factors(sizes: Sizes) -> Floats:
    """For an outlier, the power of two that brings it within a factor of 2 of the usual size."""
    exponents = np.frexp(sizes)[1]
    doublings = np.clip(exponents - (exponents > 0), -_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    doublings[np.abs(doublings) < _FEWEST_DOUBLINGS] = 0
    return np.asarray(np.ldexp(1.0, doublings), np.float32)
