"""A model made of hash chains: anything repeated, skipped, stale or out of order changes all later bits."""

import itertools
import struct
from dataclasses import dataclass
from hashlib import shake_128
from types import SimpleNamespace

from flockcore.adapters import UPDATE_LAYOUT
from flockcore.formats import checksum
from flockcore.messages import BODY

VOCABULARY = 23
END = 0
EMBEDDING, BLOCK, HEAD = range(3)


def mix(size, *parts):
    return shake_128(repr(parts).encode()).digest(size)


def sealed(data):
    return data + checksum(data)


def unsealed(blob):
    if sealed(blob[:-4]) != blob:
        raise ValueError("damaged or foreign file")
    return blob[:-4]


class Chunk:
    """With its sequencer, which pauses after each stage, and once more before the head."""

    def __init__(self, length, kept):
        self.sequencer, self.length, self.words, self.kept = self, length, [0] * 7, kept

    def lay_out(self, stages):
        self.stride = stride = stages[0].out_bytes
        self.message = memoryview(bytearray(BODY + max(stride * self.length, struct.calcsize(UPDATE_LAYOUT))))
        self.x = self.message[BODY:]
        self.pool = [SimpleNamespace(number=at, top=0, x=self.x[at * stride :]) for at in range(self.length)]
        for before, after in itertools.pairwise(stages):
            before.following, after.preceding = after, before

    def start(self, *_):
        self.resume = self.steps().__next__
        return 0

    def steps(self):
        stage, way, self.slot, position, count, self.keep, _ = self.words
        self.tokens = self.pool[:count][:: -1 if self.keep else 1]
        for token in self.tokens:
            token.position = position + token.number
            token.place = self.slot * self.kept + token.position if self.kept else token.number
        passed = 0
        while stage:
            yield from [None] * (bool(passed) + (stage.role == HEAD))
            (stage.forward, stage.backward, stage.update)[way](self)
            stage, passed = (stage.preceding, passed - 1) if way else (stage.following, passed + 1)
        yield passed


class Stage:
    """Any of a board's stages, with the state that the real ones keep between tokens."""

    def __init__(self, weights, adapter, chunk=None, spend=lambda: None):
        (self.dim, self.role), self.weights = unsealed(weights)[:2], weights[-4:]
        self.out_bytes = 2 * self.dim + 2
        self.in_bytes = 2 if self.role == EMBEDDING else self.out_bytes
        self.adapter = adapter and sealed(unsealed(adapter))
        self.spend = spend
        self.cache = {}
        self.chunk, self.saved = chunk, {}
        self.at, self.preceding, self.following = self, None, None
        self.unscored, self.draws = 0, False
        self.gradient = self.sums = b""

    def empty(self):
        vars(self).clear()

    @property
    def blobs(self):
        return [bytearray(self.adapter)] if self.adapter else []

    def forward(self, chunk):
        for token in chunk.tokens if chunk.kept and self.role == HEAD else ():
            if chunk.keep:
                token.x[: self.out_bytes] = self.saved.pop(token.place)
            else:
                self.saved[token.place] = bytes(token.x[: self.out_bytes])
        self.scored = [token for token in chunk.tokens if token.number >= self.unscored]
        for token in self.scored:
            x, position = token.x[: self.out_bytes], token.position
            if self.role == EMBEDDING:
                self.embed(x, int.from_bytes(x[:2], "little"))
            elif self.role == BLOCK and chunk.keep:
                self.saved[token.place] = self.chain(x, self.cache.get((chunk.slot, position - 1)))
            elif self.role == BLOCK:
                self.climb(x, position, chunk.slot)
                if chunk.kept:
                    self.saved[token.place] = self.cache[chunk.slot, position]
            elif self.draws:
                limits = self.top_k, self.top_p
                token.top = self.sample(x, self.temperature, self.seed, self.number, position, *limits)
            else:
                token.loss, token.top = self.score(x, token.target, self.weight), self.top
                self.saved[token.place] = bytes(x)

    def backward(self, chunk):
        for token in chunk.tokens:
            x = token.x[: self.out_bytes]
            if self.role == BLOCK:
                self.descend(x, token.position, self.saved.pop(token.place))
            elif self.role == HEAD:
                x[:] = self.saved.pop(token.place) if token in self.scored else bytes(len(x))

    def update(self, chunk):
        if self.role == BLOCK:
            self.learn(chunk.x, (chunk.rate, chunk.decay, chunk.pull, chunk.clip, chunk.measures))

    def chain(self, x, *parts):
        self.spend()
        x[:] = mix(len(x), self.weights, self.adapter and self.adapter[-4:], bytes(x), *parts)
        return bytes(x[:8])

    def embed(self, x, token):
        x[:] = bytes(len(x))
        self.chain(x, token)

    def climb(self, x, position, stream):
        self.cache[stream, position] = self.chain(x, self.cache.get((stream, position - 1)))

    def descend(self, x, position, saved):
        """Like the gradients of keys, `sums` run from a window's last token to its first."""
        link = self.chain(x, saved, self.sums)
        self.gradient, self.sums = mix(8, self.gradient, link), link if position else b""

    def learn(self, squares, settings):
        self.spend()
        squares[:4] = mix(4, bytes(squares[:4]), settings, self.gradient)
        self.adapter = sealed(mix(len(self.adapter) - 4, self.adapter[-4:], self.gradient, settings))
        self.gradient = b""

    def score(self, x, target, weight):
        link = self.chain(x, target, weight)
        self.top = link[3] % VOCABULARY
        return int.from_bytes(link[:3], "little")

    def sample(self, x, temperature, seed, number, position, *limits):
        return self.chain(x, temperature, seed, number, position, limits)[0] % VOCABULARY


@dataclass(frozen=True)
class Adapter:
    blobs: dict

    def blob(self, stage):
        return self.blobs.get(stage)

    board_file = blob

    def with_blobs(self, blobs):
        return Adapter(self.blobs | {stage: sealed(unsealed(blob)) for stage, blob in blobs.items()})


class Model:
    def __init__(self, stages, dim, weight_bytes, adapter_bytes):
        roles = [EMBEDDING, *[BLOCK] * (stages - 2), HEAD]
        self.files = [sealed(bytes([dim, role]) + mix(weight_bytes, at)[1:]) for at, role in enumerate(roles)]
        self.stages = [SimpleNamespace(blob=lambda file=file: file) for file in self.files]
        self.shape = stages
        self.adapter = Adapter({i: sealed(mix(adapter_bytes, "adapter", i)) for i in range(1, stages - 1)})


class Reference:
    """The same arithmetic, one token at a time, with no board, message or plan."""

    def __init__(self, model):
        stages = [Stage(file, model.adapter.blob(index)) for index, file in enumerate(model.files)]
        self.embedding, *self.blocks, self.head = stages

    def climb(self, token, position):
        x = bytearray(2 * self.embedding.dim + 2)
        self.embedding.embed(x, token)
        for block in self.blocks:
            block.climb(x, position, 0)
        return x

    def score(self, window, weight=0):
        loss, tops, gradients = 0, [], []
        for position, target in enumerate(window.tokens[1:]):
            x = self.climb(window.tokens[position], position)
            if position >= window.unscored:
                loss += self.head.score(x, target, weight)
                tops.append(self.head.top)
            gradients.append(x if position >= window.unscored else bytearray(len(x)))
        for position in reversed(range(len(gradients) if weight else 0)):
            for block in reversed(self.blocks):
                block.descend(gradients[position], position, block.cache[0, position])
        return loss, tops

    def train(self, step):
        loss = sum(self.score(*pair)[0] for pair in zip(step.windows, step.weights, strict=True))
        body = bytearray(struct.pack(UPDATE_LAYOUT, 0, -32768, *step.update))
        for block in reversed(self.blocks):
            block.learn(body, struct.unpack(UPDATE_LAYOUT, body)[2:])
        adapter = Adapter({index: block.adapter for index, block in enumerate(self.blocks, 1)})
        return (loss, struct.unpack_from("<hh", body)), adapter

    def generate(self, number, prompt, sampling):
        tokens = list(prompt.tokens)
        for position in range(len(tokens) + prompt.count - 1):
            x = self.climb(tokens[position], position)
            if position + 1 == len(tokens):
                token = self.head.sample(
                    x, sampling.temperature, sampling.seed, number, position, *sampling.limits[:2]
                )
                if token == END:
                    break
                tokens.append(token)
        return tokens[len(prompt.tokens) :]
