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

def load(files, context, in_flight, streams, training):
    global embedding, middle, back, head, vectors
    loaded = stages.load(files, context, in_flight, streams, training)
    embedding, middle, head = loaded[0], loaded[1:-1], loaded[-1]
    back = middle[::-1]
    vectors = [memoryview(bytearray(2 * embedding.dim + 6))[4:] for _ in range(in_flight)]

def forward(token, position, stream):
    x = vectors[position % len(vectors)]
    embedding.embed(x, token)
    for stage in middle:
        stage.forward(x, position, stream)
    return x

def update_of(rate, decay=0, pull=0, clip=16, measures=False):
    return bytearray(struct.pack("<hhHHHBB", 0, -32768, rate, decay, pull, clip, measures))

def window(tokens, weight, update, losses, tops):
    for step in range(len(tokens) + len(vectors) - 2):
        if step < len(tokens) - 1:
            losses[step] = head.score(forward(tokens[step], step, 0), tokens[step + 1], weight)
            tops[step] = head.top
        position = step - len(vectors) + 1
        if position >= 0 and weight:
            for stage in back:
                stage.backward(vectors[position % len(vectors)], position)
    if update:
        for stage in back:
            stage.update(update)

def score(tokens, rate=None):
    losses, tops = tokens[1:], tokens[1:]
    window(tokens, 256 if rate else 0, rate and update_of(rate), losses, tops)
    return losses, tops

def generate(prompts, count, temperature, seed, *limits):
    texts = [list(prompt) for prompt in prompts]
    for position in range(max(map(len, prompts)) + count - 1):
        for stream, text in enumerate(texts):
            if position < len(prompts[stream]) + count - 1:
                x = forward(text[position], position, stream)
                if position == len(text) - 1:
                    text.append(head.sample(x, temperature, seed, stream, position, *limits))
    return [text[-count:] for text in texts]

def blobs(which=0):
    return [binascii.hexlify(stage.sealed(which)).decode() for stage in middle if stage.blobs]

def report(value):
    print(json.dumps(value))
"""


def run(interpreter, folder, script):
    """What the script passed to `report`, call by call."""
    return [json.loads(line) for line in run_with_firmware(interpreter, folder, DRIVER + script).splitlines()]
