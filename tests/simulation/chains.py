"""A model made of hash chains: anything repeated, skipped, stale or out of order changes all later bits."""

import struct
from dataclasses import dataclass
from hashlib import shake_128
from types import SimpleNamespace

from flockcore.formats import checksum
from flockcore.messages import UPDATE_LAYOUT

VOCABULARY = 23
END = 0


def mix(size, *parts):
    return shake_128(repr(parts).encode()).digest(size)


def sealed(data):
    return data + checksum(data)


def unsealed(blob):
    if sealed(blob[:-4]) != blob:
        raise ValueError("damaged or foreign file")
    return blob[:-4]


class Stage:
    """Any of a board's stages, with the state that the real ones keep between tokens."""

    def __init__(self, weights, adapter, in_flight, spend=lambda: None):
        self.dim, self.weights = unsealed(weights)[0], weights[-4:]
        self.adapter = adapter and sealed(unsealed(adapter))
        self.blobs = bool(adapter)
        self.spend = spend
        self.cache = {}
        self.saved = [None] * in_flight
        self.gradient = b""

    def chain(self, x, *parts):
        self.spend()
        x[:] = mix(len(x), self.weights, self.adapter and self.adapter[-4:], bytes(x), *parts)
        return bytes(x[:8])

    def embed(self, x, token):
        self.chain(x, token)

    def forward(self, x, position, stream):
        link = self.chain(x, self.cache.get((stream, position - 1)))
        self.cache[stream, position] = self.saved[position % len(self.saved)] = link

    def backward(self, x, position):
        self.gradient = mix(8, self.gradient, self.chain(x, self.saved[position % len(self.saved)]))

    def sealed(self, index=0):
        return self.adapter

    def update(self, body):
        self.spend()
        rate = bytes(body[4:])
        body[:4] = mix(4, bytes(body), self.gradient)
        self.adapter = sealed(mix(len(self.adapter) - 4, self.adapter[-4:], self.gradient, rate))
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
        self.files = [sealed(bytes([dim]) + mix(weight_bytes, index)) for index in range(stages)]
        self.stages = [SimpleNamespace(blob=lambda file=file: file) for file in self.files]
        self.shape = stages
        self.adapter = Adapter({i: sealed(mix(adapter_bytes, "adapter", i)) for i in range(1, stages - 1)})


class Reference:
    """The same arithmetic, one token at a time, with no board, message or plan."""

    def __init__(self, model):
        stages = [Stage(file, model.adapter.blob(index), 1) for index, file in enumerate(model.files)]
        self.embedding, *self.blocks, self.head = stages

    def climb(self, token, position):
        x = bytearray(2 * self.embedding.dim + 2)
        self.embedding.embed(x, token)
        for block in self.blocks:
            block.forward(x, position, 0)
        return x

    def score(self, window, weight=0):
        loss, tops = 0, []
        for position, target in enumerate(window.tokens[1:]):
            x = self.climb(window.tokens[position], position)
            if position >= window.unscored:
                loss += self.head.score(x, target, weight)
                tops.append(self.head.top)
                for block in reversed(self.blocks) if weight else ():
                    block.backward(x, position)
        return loss, tops

    def train(self, step):
        loss = sum(self.score(*pair)[0] for pair in zip(step.windows, step.weights, strict=True))
        body = bytearray(struct.pack(UPDATE_LAYOUT, 0, -32768, *step.update))
        for block in reversed(self.blocks):
            block.update(body)
        adapter = Adapter({index: block.adapter for index, block in enumerate(self.blocks, 1)})
        return (loss, struct.unpack_from("<hh", body)), adapter

    def generate(self, number, prompt, sampling):
        tokens = list(prompt.tokens)
        for position in range(len(tokens) + prompt.count - 1):
            x = self.climb(tokens[position], position)
            if position + 1 == len(tokens):
                token = self.head.sample(
                    x, sampling.temperature, sampling.seed, number, position, *sampling.limits
                )
                if token == END:
                    break
                tokens.append(token)
        return tokens[len(prompt.tokens) :]
