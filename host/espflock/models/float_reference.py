"""The model as its authors trained it, in float32: the yardstick for the integer model's quality."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from espflock.models.llama import BiasedBlock, Block, Floats, Llama, NormedBlock

_TOGETHER = 4096  # positions that pass through a block before the next one is read


class FloatReference:
    def __init__(self, llama: Llama) -> None:
        self._llama = llama
        self._shape = llama.shape

    def logits(self, tokens: Sequence[int]) -> Floats:
        """(len(tokens), vocabulary): row i predicts the token after tokens[i]."""
        return next(self.logits_of_all([tokens]))

    def logits_of_all(self, texts: Iterable[Sequence[int]]) -> Iterator[Floats]:
        for group in _groups(texts):
            vectors = [self._embed(tokens) for tokens in group]
            for block in self._llama.blocks:
                vectors = [self._block(block, x, 0, self._empty_cache(len(x))) for x in vectors]
            yield from map(self._head, vectors)

    def score(self, tokens: Sequence[int]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """For each of the targets tokens[1:], its loss in nats and the id that the model ranks first."""
        return next(self.score_all([tokens]))

    def score_all(
        self, texts: Iterable[Sequence[int]]
    ) -> Iterator[tuple[NDArray[np.float64], NDArray[np.intp]]]:
        for group in _groups(texts):
            for tokens, logits in zip(group, self.logits_of_all(each[:-1] for each in group), strict=True):
                log_p = log_probabilities(logits)
                yield -log_p[np.arange(len(log_p)), list(tokens[1:])], log_p.argmax(axis=1)

    def generate(self, prompt: Sequence[int], count: int) -> list[int]:
        """The `count` greedy ids after `prompt`. An end token does not stop it."""
        cache = [(block, self._empty_cache(len(prompt) + count)) for block in self._llama.blocks]
        tokens, cached = list(prompt), 0
        for _ in range(count):
            logits = self._forward(tokens[cached:], cached, cache)
            cached = len(tokens)
            tokens.append(int(logits[-1].argmax()))
        return tokens[len(prompt) :]

    def side_by_side(self, texts: int, context: int) -> Callable[[NDArray[np.int64], int], Floats]:
        """A function from each text's token at the next position to each text's logits."""
        cache = [(block, self._empty_cache(context, texts)) for block in self._llama.blocks]
        return lambda tokens, position: self._forward(tokens[:, None], position, cache)[:, 0]

    def _empty_cache(self, context: int, *texts: int) -> Floats:
        shape = self._shape
        return np.zeros((2, *texts, shape.kv_heads, 1, context, shape.head_size), np.float32)

    def _forward(
        self, tokens: Sequence[int] | NDArray[np.int64], first: int, cache: list[tuple[Block, Floats]]
    ) -> Floats:
        """`tokens` stand at positions `first` onwards; `cache` has each block's earlier keys and values."""
        x = self._embed(tokens)
        for block, block_cache in cache:
            x = self._block(block, x, first, block_cache)
        return self._head(x).reshape(*np.shape(tokens), -1)

    def _embed(self, tokens: Sequence[int] | NDArray[np.int64]) -> Floats:
        """(tokens, dim)"""
        x: Floats = self._llama.embedding[np.asarray(tokens)].reshape(np.size(tokens), -1)
        return x

    def _block(self, block: Block, x: Floats, first: int, cache: Floats) -> Floats:
        x = x + self._attention(block, self._rms_norm(x, block.attention_gain), first, cache)
        return x + _feedforward(block, self._rms_norm(x, block.feedforward_gain))

    def _head(self, x: Floats) -> Floats:
        return self._rms_norm(x, self._llama.final_gain) @ self._llama.classifier.T

    def _attention(self, block: Block, x: Floats, first: int, cache: Floats) -> Floats:
        shape, texts = self._shape, cache.shape[1:-4]
        end = first + len(x) // math.prod(texts)
        positions = np.arange(first, end)

        def by_head(name: str) -> Floats:
            """(KV heads, heads that share one, tokens, head size)"""
            heads = _project(block, name, x).reshape(*texts, end - first, shape.kv_heads, -1, shape.head_size)
            if isinstance(block, NormedBlock) and name != "v":
                heads = self._rms_norm(heads, getattr(block, f"{name}_gain"))
            return np.moveaxis(heads, -4, -2)

        keys, values = cache[..., :end, :]
        keys[..., first:, :] = self._rope(by_head("k"), positions)
        values[..., first:, :] = by_head("v")
        queries = self._rope(by_head("q"), positions) * shape.head_size**-0.5
        # Heads that share their keys are the rows of one product, which is much quicker than one for each.
        rows = queries.reshape(*texts, shape.kv_heads, 1, -1, shape.head_size)
        scores = rows @ keys.swapaxes(-1, -2)
        if end - first > 1:
            scores[..., np.arange(end) > np.resize(positions, (rows.shape[-2], 1))] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Floats = (weights @ values / weights.sum(axis=-1, keepdims=True)).reshape(queries.shape)
        return _project(block, "o", np.moveaxis(mixed, -2, -4).reshape(len(x), -1))

    def _rope(self, x: Floats, positions: NDArray[np.int_]) -> Floats:
        size = self._shape.head_size
        speeds = self._shape.rope_base ** (-np.arange(0, size, 2) / size) / (self._shape.rope_divisors or 1)
        angles = np.outer(positions, speeds)
        pairs = np.ascontiguousarray(x, np.float32).view(np.complex64)
        turned: Floats = (pairs * np.exp(1j * angles).astype(np.complex64)).view(np.float32)
        return turned

    def _rms_norm(self, x: Floats, gain: Floats) -> Floats:
        normed: Floats = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._shape.norm_epsilon)
        return normed * gain


def _groups(texts: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    group: list[Sequence[int]] = []
    for tokens in texts:
        group.append(tokens)
        if sum(map(len, group)) >= _TOGETHER:
            yield group
            group = []
    if group:
        yield group


def log_probabilities(logits: Floats) -> NDArray[np.float64]:
    gaps = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    log_p: NDArray[np.float64] = gaps - np.log(np.exp(gaps).sum(axis=1, keepdims=True))
    return log_p


def _project(block: Block, name: str, x: Floats) -> Floats:
    out: Floats = x @ getattr(block, name).T
    return out + getattr(block, f"{name}_bias") if isinstance(block, BiasedBlock) else out


def _feedforward(block: Block, x: Floats) -> Floats:
    gate = x @ block.gate.T
    silu: Floats = gate * (1 + np.tanh(gate / 2)) / 2  # the sigmoid by tanh, which cannot overflow
    return (silu * (x @ block.up.T)) @ block.down.T
