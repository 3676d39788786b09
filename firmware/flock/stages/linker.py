"""Gives a sequencer the compiled steps of all imported modules, and then its records."""

import sys
from array import array

import uctypes

from flock import forget
from flock.stages.records import Sequencer, View
from flockcore import const

if False:
    from typing import Any, TypeVar

    T = TypeVar("T")

_GROWTH = const(512)  # bytes
_FIRST_OBJECT = const(2)  # after 0, and the list for a kernel's arguments


class Linker:
    def __init__(self, training: bool) -> None:
        """The modules then leave the heap with the loader. `espflock.devices.steps` writes their `STEPS`."""
        self.sequencer = sequencer = Sequencer()
        sequencer.names, sequencer.words, sequencer.objects = {}, array("i"), [0, [0] * 8]
        sequencer.add, sequencer.addresses = self.add, ()
        self.names: dict[str, int] = {}  # those that outlast the set-up
        modules = [forget(name).STEPS for name in list(sys.modules) if hasattr(sys.modules[name], "STEPS")]
        self.used = 0
        self.take(max(steps[0] for steps in modules))
        words = sequencer.words
        for _, values, lasting, names, pieces in modules:
            for code, places in pieces[: 1 + training]:
                start = -sequencer.word(code or None) << 16
                for at in places:
                    words[at] = start + places[at]
            for at in values:
                words[at] = words[at] or sequencer.word(values[at])
            self.names.update(lasting)
            sequencer.names.update(lasting)
            sequencer.names.update(names)

    def take(self, count: int) -> int:
        self.used += count
        while len(self.sequencer.words) < self.used:
            self.sequencer.words.extend(array("i", bytes(_GROWTH)))
        return self.used - count

    def add(self, value: "Any") -> int:
        sequencer = self.sequencer
        if not isinstance(value, (tuple, list)):
            sequencer.objects.append(value)
            return 1 - len(sequencer.objects)
        at = self.take(len(value) + 1) if value else 0
        sequencer.words[at] = len(value)
        for index, item in enumerate(value, at + 1):
            sequencer.words[index] = sequencer.word(item)
        return at

    def new(self, kind: "type[T]") -> "T":
        """The class has become its size, and the fields that hold its own methods."""
        description: Any = kind
        size, methods = description
        at, words = self.take(size), self.sequencer.words
        for field in methods:
            words[at + field] = words[methods[field]]
        record: Any = View(self.sequencer, at)
        return record  # type: ignore[no-any-return]

    def shared(self, items: "list[Any]") -> "Any":
        """A sequence that several records can hold."""
        return View(self.sequencer, self.add(items))

    def finish(self, keeps_names: bool = False) -> None:
        sequencer = self.sequencer
        sequencer.add = None
        sequencer.words, sequencer.objects = (
            sequencer.words[: self.used],
            sequencer.objects[:],
        )  # no spare room
        if not keeps_names:
            sequencer.names = self.names
        sequencer.addresses = addresses = array("L", range(len(sequencer.objects)))
        for index, each in enumerate(sequencer.objects):
            if index >= _FIRST_OBJECT:
                addresses[index] = id(each) if callable(each) else uctypes.addressof(each)
