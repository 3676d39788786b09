"""The records that compiled steps work on, and the sequencer that runs those steps.

The PC compiles the methods of each subclass of `Record`, and leaves a description in place of the class.
A record is a run of `words`, and Python sees it through a `View`. A word is a number, or refers to
something: to a record or a sequence by its place in `words`, to an object by its negated index in `objects`,
or to nothing by 0. A sequence begins with its length.
"""

from flock.kernels.sequencer import run_steps
from flockcore import const

if False:
    from collections.abc import MutableSequence
    from typing import Any, TypeVar

    from flockcore.formats import Buffer

    T = TypeVar("T")

    class Record:
        sequencer: "Sequencer"

    def compiled(function: T) -> T:
        """Marks a function that steps call."""

    # Steps reach the elements of a buffer through these.
    def uint8(buffer: Buffer) -> MutableSequence[int]: ...
    def int16(buffer: Buffer) -> MutableSequence[int]: ...
    def int32(buffer: Buffer) -> MutableSequence[int]: ...


# As in flock.kernels.sequencer.
_PLACE = const(1)
_RESULT = const(2)
_OUT_OF_RANGE = const(2)

# A field's entry is its index times 4, plus its kind. A method's is its frame times 256, plus its word.
_NUMBER = const(0)
_SEQUENCE = const(2)


class View:
    """These methods have few locals, since a frame of over 11 words must find a place in the heap."""

    def __init__(self, sequencer: "Sequencer", at: int) -> None:
        object.__setattr__(self, "sequencer", sequencer)
        object.__setattr__(self, "at", at)

    def __getattr__(self, name: str) -> "Any":
        """Only a number or a buffer comes without garbage."""
        entry = self.sequencer.names[name]
        word = self.sequencer.words[self.at + (entry >> 2 & 255)]
        if entry & 3 == _NUMBER:
            return word
        return self.sequencer.items(word) if entry & 3 == _SEQUENCE else self.sequencer.value(word)

    def __setattr__(self, name: str, value: object) -> None:
        sequencer = self.sequencer
        sequencer.words[self.at + (sequencer.names[name] >> 2 & 255)] = sequencer.word(value)

    def empty(self) -> None:
        """Frees all that any record holds, even if a pointer to the sequencer is left on the stack."""
        sequencer = self.sequencer
        sequencer.objects.clear()
        sequencer.words = None
        for index in range(len(sequencer.addresses)):
            sequencer.addresses[index] = 0


class Sequencer:
    """Nothing else may compute while it is paused, since all stages share their working vectors."""

    if False:  # the loader fills these in
        names: dict[str, int]
        words: Any
        objects: list[Any]
        addresses: Any  # of those
        add: Any  # while it sets up, gives the word for a new sequence or object

    def word(self, value: "Any") -> int:
        if isinstance(value, int) or isinstance(value, bool):  # noqa: SIM101 (a pair would allocate)
            return value
        if isinstance(value, View):
            return int(value.at)
        return 0 if value is None else int(self.add(value))

    def value(self, word: int) -> "Any":
        return View(self, word) if word > 0 else self.objects[-word] if word else None

    def items(self, at: int) -> "tuple[Any, ...]":
        return tuple(map(self.value, self.words[at + 1 : at + 1 + self.words[at]]))

    def start(self, record: "Any", name: str) -> int:
        """Gives the word that takes the method's first argument."""
        frame = self.names[name] >> 8 & 255
        self.words[_PLACE] = self.words[self.names[name] & 255]
        self.words[frame], self.words[frame + 1] = 0, record.at
        return frame + 2

    def resume(self) -> "int | None":
        """Gives the method's result, or None after a bounded amount of work."""
        state = run_steps(self.words, 0, self.addresses, self.objects)
        if state == _OUT_OF_RANGE:
            raise IndexError("token, class or position")
        if state < 0:
            self.objects[-state](self.words[_RESULT])
        return None if state else self.words[_RESULT]
