"""Makes loaded stages ready to run. It comes after the loader, since a small board has no room for both."""

import gc
from array import array

import uctypes

from flock import borrow
from flockcore import const, messages

if False:
    from typing import Any

_LEAST_BODY = const(12)  # an update's
_LENGTH_BITS = const(15)  # as in espflock.devices.steps
_FIRST_OBJECT = const(2)  # after 0, and the list for a kernel's arguments


def finish(limits: "Any", stride: int, least: int = 0) -> None:
    """The tokens' vectors come to lie so many bytes apart, in the body of one message.

    Of the names, only those stay whose entry is at least that.
    """
    chunk, sequencer = limits.chunk, limits.sequencer
    limits.kinds = limits.shared = limits.latest = None
    if limits.stored:  # only now is `piece` at its longest
        borrow("flock.stages.locating", not limits.roomy).load(limits.stored, limits.piece, limits.pause)
        limits.stored.clear()
    if not limits.roomy:
        gc.collect()  # so that what follows fills the gaps that the loader leaves
    chunk.message = memoryview(bytearray(messages.BODY + max(stride * limits.length, _LEAST_BODY)))
    chunk.x, chunk.stride = chunk.message[messages.BODY :], stride
    for token in chunk.pool:
        token.x = chunk.x[token.number * stride :][:stride]
    sequencer.add, names = None, sequencer.names
    if limits.kept:  # others have few to spare, and perhaps no stretch of heap for a copy
        sequencer.words = sequencer.words[: limits.used]
    sequencer.objects = sequencer.objects[:]  # no spare room
    sequencer.names = {name: names[name] for name in names if names[name] >= least}
    read_code(sequencer.objects)
    sequencer.addresses = array("L", range(len(sequencer.objects)))
    for index, each in enumerate(sequencer.objects[_FIRST_OBJECT:], _FIRST_OBJECT):
        sequencer.addresses[index] = id(each) if callable(each) else uctypes.addressof(each)


def read_code(objects: "list[Any]") -> None:
    """It comes last, so a small board never holds it beside the loader. A number says where it lies."""
    with open("/_/steps", "rb") as file:
        start = file.tell()
        for index, each in enumerate(objects):
            if index and isinstance(each, int):
                file.seek(start + (each >> _LENGTH_BITS))
                objects[index] = file.read(each & (1 << _LENGTH_BITS) - 1)
