"""What a board's stages are loaded for, and the sequencer's records while they are."""

from array import array

from flockcore import const
from flockcore.formats import MAX_CONTEXT

if False:
    from collections.abc import Callable, Sequence
    from typing import Any

    from flock.stages.chunk import Chunk
    from flock.stages.records import Sequencer

_GROWTH = const(128)  # bytes


class Limits:
    def __init__(
        self,
        context: int,
        chunk: int,
        slots: int,
        training: bool,
        pause: "Callable[[], object]" = bool,
        roomy: bool = False,
        held: "Sequence[int]" = (),
        keeps: bool = False,
        penalises: bool = False,
        named: bool = False,
    ) -> None:
        if context > MAX_CONTEXT:
            raise ValueError("context")
        self.context = context
        self.length = chunk  # the most tokens in one
        self.slots = slots
        self.training = training
        self.kept = context if keeps else 0  # as a chunk has it
        self.penalises = penalises  # repetition
        self.pause = pause  # which is called between short spells of work
        self.kinds: dict[str, Any] = {}  # their modules
        self.shared: dict[object, Any] = {}  # buffers that serve several stages, by their use and size
        self.latest: dict[str, Any] = {}  # the last stage of each kind so far
        self.roomy = roomy  # with PSRAM, a matrix can lie in fewer pieces
        self.named = named  # Python is to reach every field
        self.pieces = held  # by file, if any weights stay on flash: the pieces before those
        self.held = -1  # how many more pieces of weights the heap takes; below 0, all
        self.piece = bytearray()  # for those on flash
        self.stored: list[Any] = []  # matrices that have such pieces, as `flock.stages.locating` takes them
        self.used = 0  # words

    if False:  # `flock.stages.linker` fills these in
        sequencer: Sequencer
        chunk: Chunk
        matrix: object  # the class, as `new` takes it
        factor: object

    def take(self, count: int) -> int:
        """So many more of the sequencer's words."""
        self.used += count
        while len(self.sequencer.words) < self.used:
            self.sequencer.words.extend(array("i", bytes(_GROWTH + 16 * self.kept)))  # each time copies all
        return self.used - count

    def add(self, value: "Any") -> int:
        """Gives the word for a new sequence or object."""
        sequencer = self.sequencer
        if not isinstance(value, (tuple, list)):
            sequencer.objects.append(value)
            return 1 - len(sequencer.objects)
        at = self.take(len(value) + 1) if value else 0
        sequencer.words[at] = len(value)
        for index, item in enumerate(value, at + 1):
            sequencer.words[index] = sequencer.word(item)
        return at

    def new(self, kind: "Any") -> "Any":
        """A record. Its class has become its size, and the fields that hold its own methods."""
        size, methods = kind
        at, words = self.take(size), self.sequencer.words
        for field in methods:
            words[at + field] = words[methods[field]]
        return self.sequencer.value(at)
