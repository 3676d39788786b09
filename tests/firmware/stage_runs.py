"""Puts a model's stage files where a bare interpreter can load them."""

import json

from tests.micropython import run_with_firmware
from tests.tiny import tiny_shape

STORIES = tiny_shape(dim=64, hidden=172, layers=5, heads=8, kv_heads=4, vocabulary=512)  # that of stories260K


def write_files(folder, model, adapter, indices=None):
    """Returns the `files` argument of `flock.stages.load`."""
    files = []
    for index in range(len(model.stages)) if indices is None else indices:
        weights, masters = folder / f"{index}.stage", folder / f"{index}.adapter"
        weights.write_bytes(model.stages[index].blob())
        blob = adapter and adapter.board_file(index)
        if blob:
            masters.write_bytes(blob)
        files.append((str(weights), str(masters) if blob else None))
    return files


# A pipeline in one process. Tokens go forward until `in_flight` are out, and then one comes back.
DRIVER = """
import binascii, gc, json, micropython, struct
import flock.kernels
from flock import stages
from flock.stages import BACKWARD, FORWARD, UPDATE, Chain, Chunk
from flockcore.adapters import seal

class Sampling:
    def __init__(self, temperature, seed, number, top_k=0, top_p=0):
        self.temperature, self.seed, self.number = temperature, seed, number
        self.top_k, self.top_p = top_k, top_p
        self.limit = (top_k or top_p) and flock.borrow("flock.stages.sampling").limit

def load(files, context, in_flight, streams, training, *rest):
    global middle, head, whole, top, below, chunks
    loaded = stages.load(files, context, in_flight, streams, training, *rest)
    middle, head = loaded[1:-1], loaded[-1]
    whole, below = Chain(dict(enumerate(loaded))), Chain(dict(enumerate(loaded[:-1])))
    top = Chain({0: head})
    size = head.in_bytes + 4
    chunks = [Chunk(memoryview(bytearray(size))[4:], training) for _ in range(in_flight)]

def through(chain, chunk, way):
    chain.index = 0 if way == FORWARD else len(chain.stages) - 1
    while not chain.run(chunk, way):
        pass

def forward(token, position, stream, target=None, sampling=None):
    chunk = chunks[position % len(chunks)]
    chunk.x[0], chunk.x[1] = token & 255, token >> 8
    chunk.positions[0], chunk.slots[0] = position, stream
    chunk.target, chunk.sampling = target, sampling
    through(whole, chunk, FORWARD)
    return chunk

def update_of(rate, decay=0, pull=0, clip=16, measures=False):
    chunk = Chunk(bytearray(struct.pack("<hh", 0, -32768)), True)
    chunk.settings = rate, decay, pull, clip, measures
    return chunk

def window(tokens, weight, update, losses, tops):
    for step in range(len(tokens) + len(chunks) - 2):
        if step < len(tokens) - 1:
            chunk = forward(tokens[step], step, 0, tokens[step + 1])
            losses[step], tops[step], chunk.weight = chunk.loss, chunk.top, weight
            if weight:
                through(top, chunk, BACKWARD)
        position = step - len(chunks) + 1
        if position >= 0 and weight:
            through(below, chunks[position % len(chunks)], BACKWARD)
    if update:
        through(below, update, UPDATE)

def score(tokens, rate=None):
    losses, tops = tokens[1:], tokens[1:]
    window(tokens, 256 if rate else 0, rate and update_of(rate), losses, tops)
    return losses, tops

def generate(prompts, count, temperature, seed, *limits):
    texts = [list(prompt) for prompt in prompts]
    samplings = [Sampling(temperature, seed, stream, *limits) for stream in range(len(texts))]
    for position in range(max(map(len, prompts)) + count - 1):
        for stream, text in enumerate(texts):
            if position < len(prompts[stream]) + count - 1:
                sampling = samplings[stream] if position == len(text) - 1 else None
                chunk = forward(text[position], position, stream, None, sampling)
                if sampling:
                    text.append(chunk.top)
    return [text[-count:] for text in texts]

def blobs(which=0, holders=None):
    return [binascii.hexlify(seal(stage.blobs[which])).decode() for stage in holders or middle if stage.blobs]

def report(value):
    print(json.dumps(value))
"""


def run(interpreter, folder, script):
    """What the script passed to `report`, call by call."""
    return [json.loads(line) for line in run_with_firmware(interpreter, folder, DRIVER + script).splitlines()]
