"""Makes a sequencer with the compiled steps of all imported modules, and the chunk that they work on.

It leaves the heap before the loader comes, since a small board has no room for both.
"""

import sys
from array import array

from flock import densely, forget
from flock.stages.chunk import Chunk
from flock.stages.factor import Factor
from flock.stages.matrix import Matrix
from flock.stages.records import Sequencer
from flock.stages.token import Token
from flockcore import formats

if False:
    from typing import Any


def link(limits: "Any") -> None:
    """The modules then leave the heap with the loader. `espflock.devices.steps` writes their `STEPS`."""
    limits.sequencer = sequencer = Sequencer()
    sequencer.names, sequencer.words, sequencer.objects = {}, array("i"), [0, [0] * 8]
    sequencer.add, sequencer.addresses = limits.add, ()
    modules = []
    for name in list(sys.modules):
        if hasattr(module := sys.modules[name], "STEPS"):
            modules.append(forget(name).STEPS)
            del module.STEPS
    limits.take(max(steps[0] for steps in modules))
    words = sequencer.words
    for _, values, names, pieces in modules:
        for code, places in pieces[: 1 + limits.training]:
            start = code and -limits.add(code) << 16  # `flock.stages.finishing` puts the code in its place
            for at in places:
                words[at] = start + places[at]
        for at in values:
            words[at] = words[at] or sequencer.word(values[at])
        sequencer.names.update(names)


def allocate(limits: "Any", vectors: int, width: int, out: int, scores: int, gradients: int = 0) -> None:
    """The modules of all kinds must have been imported."""
    link(limits)
    limits.matrix, limits.factor = Matrix, Factor
    limits.chunk = chunk = limits.new(Chunk)
    width = formats.padded(width)
    chunk.pool = tokens = [limits.new(Token) for _ in range(limits.length)]
    chunk.tokens = tokens[:]
    for number, token in enumerate(tokens):
        token.number, token.middle = number, bytearray(4 * formats.MAX_RANK)
        token.input, token.ratios = bytearray(4 * width), bytearray(4 * width + 8)
        token.out = array("i", range(max(width, out)))
    chunk.count, chunk.kept = 1, limits.kept
    chunk.vectors = [bytearray(4 * width) for _ in range(vectors)]
    chunk.scores = array("i", range(scores))
    chunk.gradients = bytearray(4 * gradients)
    chunk.powers = powers = array("H", range(256))
    power = 1 << 30
    for i in range(256):
        powers[i] = power + 16384 >> 15
        power = power * 1070838486 + (1 << 29) >> 30


def prepare(files: "list[tuple[str, str | None]]", limits: "Any") -> None:
    """For the stages in those files."""
    needs = [(0, 0, 0, 0, 0)]
    for path, _ in files:
        limits.pause()
        with open(path, "rb") as file:
            header = formats.Reader(file.readinto).header
        if header.kind not in limits.kinds:
            limits.kinds[header.kind] = densely(
                __import__, "flock.stages." + header.kind, None, None, ("read",)
            )
        if header.bits:
            limits.kinds[0] = __import__("flock.stages.narrow_matrix", None, None, ("read",))
        needs.append(limits.kinds[header.kind].needs(header, limits))
    allocate(limits, *map(max, zip(*needs)))
