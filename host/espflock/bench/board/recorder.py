"""Runs on a virtual board, from `boot.py`: writes the kernel calls of chosen tokens to a file on the PC.

Each event is a line of JSON. The bytes of the buffer follow a `before` or an `after`.
"""

import json
import sys

import uctypes
import vfs

if False:
    from typing import Any


class Recorder:
    def __init__(self, file: "Any", tokens: "list[int]") -> None:
        self.file = file
        self.wanted = tokens
        self.tokens = 0
        self.recording = self.updating = False
        # By address and size: the buffer, so that nothing takes its place, and its bytes.
        self.seen: dict[tuple[int, int], tuple[Any, bytes]] = {}

    def emit(self, *event: "Any") -> None:
        self.file.write(json.dumps(event) + "\n")

    def begin(self, name: str, scratch: "Any", recording: bool) -> None:
        self.recording = recording
        self.updating = name == "update"
        self.seen = {}
        if recording:
            working = list(scratch.__dict__.values()) + list(scratch.vectors)
            working += [getattr(scratch.tokens[0], name) for name in ("input", "ratios", "out")]
            self.emit("step", name, [place for place in map(place_of, working) if place])

    def look(self, when: str, buffers: "list[Any]") -> None:
        for buffer in buffers:
            contents = bytes(buffer)
            place = (uctypes.addressof(buffer), len(contents))
            if place not in self.seen or self.seen[place][1] != contents:
                self.seen[place] = (buffer, contents)
                self.emit(when, *place)
                self.file.write(contents)

    def kernel(self, name: str, function: "Any") -> "Any":
        def recorded(*arguments: "Any") -> "Any":
            if not self.recording:
                return function(*arguments)
            buffers = [argument for argument in arguments if not isinstance(argument, (int, bool))]
            self.look("before", buffers)
            result = function(*arguments)
            self.emit("call", name, [place_of(each) or int(each) for each in arguments], result or 0)
            self.look("after", buffers)
            return result

        return recorded

    def run(self, method: "Any", ways: "Any") -> "Any":
        def recorded(chain: "Any", chunk: "Any", way: int) -> "Any":
            scratch = chain.stages[0].scratch
            if way == ways.FORWARD and chain.index == 0:
                self.begin("back" if chunk.keep else "token", scratch, self.tokens in self.wanted)
                self.tokens += 1
            elif way == ways.UPDATE and not self.updating:
                self.begin("update", scratch, True)
            chain.locks = False  # recording allocates
            return method(chain, chunk, way)

        return recorded


def place_of(value: "Any") -> "tuple[int, int] | None":
    try:
        return uctypes.addressof(value), len(bytes(value))
    except TypeError:
        return None


def start(path: str, kernels: "list[str]", tokens: "list[int]") -> None:
    """`tokens` are numbered from the boot on. One that is trained on counts again on its way back."""
    recorder = Recorder(vfs.VfsPosix().open(path, "wb"), tokens)  # type: ignore[attr-defined]
    # The kernels are wrapped before the stages import them by name.
    __import__("flock.kernels.language")
    for name, module in sys.modules.items():
        for kernel in kernels:
            if name.startswith("flock.kernels") and callable(getattr(module, kernel, None)):
                setattr(module, kernel, recorder.kernel(kernel, getattr(module, kernel)))
    stages: Any = __import__("flock.stages").stages
    stages.Chain.run = recorder.run(stages.Chain.run, stages)
