"""Counts the firmware's tokens and slows its work, for mishaps. The firmware knows nothing of this."""

import struct
import sys
import time

from micropython import const

from . import clock
from .outside import processor_us, registers, settings, write

if False:
    from typing import Any

_TOKEN_RECORD = const(6)
_ROWS_A_STEP = const(16)
_MASK = const(0x3FFFFFFF)

attached = False  # the firmware has finished starting
_wanted = settings["faults"]["has_mishaps"]
_record = bytearray(20)
_plain: "Any" = [None] * 5
_training = False


def _report(content: int, kind: int, position: int, state: int) -> None:
    """The mark is the same when a token is done again after a failure, on whichever board."""
    if registers.counting:
        struct.pack_into("<BBH", _record, 0, 255, _TOKEN_RECORD, 16)
        struct.pack_into("<4i", _record, 4, kind, position, state & _MASK, content)
        registers.held = 1
        write(1, _record, 20)
        while registers.held:
            time.sleep_us(50)


def _window_at_head(job: "Any") -> None:
    """A token that is trained on counts once: at an even position going forward, and at an odd one back."""
    _plain[1](job)
    worker = job.worker
    for at in range(worker.count if job.weight or not _training else 0):
        position, x = worker.position + at, worker.tokens[at].x
        if not job.weight or position & 1 == worker.keep:
            _report(
                sum(job.tokens), job.update[0] if job.update else 0, position, x[0] | x[1] << 8 | x[2] << 16
            )


def _text_write(job: "Any", token: "Any") -> None:
    length = len(job.tokens)
    _plain[2](job, token)
    if len(job.tokens) > length and not _training:
        _report(sum(job.tokens), -1 - job.number, length - 1, job.seed)


def _slowly(work: "Any", *arguments: object) -> "Any":
    if registers.slowness == 1 or clock.costs:  # a paced clock slows the board itself
        return work(*arguments)
    started = processor_us()
    result = work(*arguments)
    time.sleep_us((processor_us() - started & _MASK) * (registers.slowness - 1))
    return result


def _work(worker: object) -> object:
    return _slowly(_plain[3], worker)


def _learner_step(learner: object, seed: int, number: int, rate: int) -> object:
    loss = _slowly(_plain[4], learner, seed, number, rate)
    for row in range(_ROWS_A_STEP):
        _report(seed, row, number, loss)
    return loss


def _load(node: "Any", plan: "Any") -> None:
    """Each plan imports its code anew."""
    global _training
    _training = plan["training"]
    node.release()
    for at, name in ((1, "jobs"), (2, "jobs"), (3, "modes.pipeline"), (4, "learner")):
        if "flock." + name not in sys.modules:
            _plain[at] = None  # or the last plan's code would stay in the heap
    _plain[0](node, plan)
    module: Any = sys.modules.get("flock.jobs")
    if module and module.Window.at_head is not _window_at_head:
        _plain[1:3] = [module.Window.at_head, module.Text.write]
        module.Window.at_head, module.Text.write = _window_at_head, _text_write
    module = sys.modules.get("flock.modes.pipeline")
    if module:
        _plain[3], module.PipelineWorker.work = module.PipelineWorker.work, _work
    module = sys.modules.get("flock.learner")
    if module and module.Learner.step is not _learner_step:
        _plain[4], module.Learner.step = module.Learner.step, _learner_step


def attach() -> None:
    """Whenever the board idles, which the firmware does before any work."""
    global attached
    if _wanted and not attached and "flock.calls" in sys.modules and "flock.rounds" not in sys.modules:
        attached = True
        calls: Any = sys.modules["flock.calls"]
        _plain[0], calls.CALLS["load"] = calls.CALLS["load"], _load
