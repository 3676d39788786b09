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


# A pipeline on one board, with no node around it.
DRIVER = """
import binascii, gc, json, micropython, struct
import flock.kernels.language
from flock import stages
from flock.modes import pipeline, training as trains
from flockcore.adapters import seal

class Node:
    plan = tokens = 0
    caller = (0, 0, 0)
    answers = []
    backlog = recycle = staticmethod(lambda _: 0)
    answer = staticmethod(lambda caller, kind, result: Node.answers.append((caller[2], result)))
Node.endpoint = Node

def load(files, context, chunk, streams, training, *rest):
    global middle, head, worker
    loaded = stages.load(files, context, chunk, streams, training, *rest)
    middle, head = loaded[1:-1], loaded[-1]
    plan = dict(context=context, chunk=chunk, streams=streams, in_flight=2 * streams, training=training)
    plan["owners"] = [0] * len(loaded)
    worker = (trains if training else pipeline).Worker(Node, dict(enumerate(loaded)), plan)

def ask(calls):
    "Each call's answers, joined. As from a host, at most two wait at once."
    answers = [[] for _ in calls]
    for ticket, (name, *arguments) in enumerate(calls):
        Node.caller = (0, 0, ticket)
        getattr(worker, name)(*arguments)
        while sum(map(len, worker.jobs)) > (ticket + 1 < len(calls)):
            worker.work()
    while Node.answers:
        ticket, result = Node.answers.pop(0)
        answers[ticket] += result
    return answers

def score(tokens):
    return ask([("score", tokens, 0)])[0]

def train(tokens, rate):
    return ask([("train", tokens, 0, 256, [rate, 0, 0, 16, 0])])[0][0]

def generate(prompts, count, temperature, seed, top_k=0, top_p=0, penalty=0):
    sampling = temperature, seed, top_k, top_p, penalty, [], 0
    return ask([("generate", at, at, list(each), count) + sampling for at, each in enumerate(prompts)])

def blobs(which=0, holders=None):
    return [binascii.hexlify(seal(stage.blobs[which])).decode() for stage in holders or middle if stage.blobs]

def report(value):
    print(json.dumps(value))
"""


def run(interpreter, folder, script):
    """What the script passed to `report`, call by call."""
    return [json.loads(line) for line in run_with_firmware(interpreter, folder, DRIVER + script).splitlines()]
