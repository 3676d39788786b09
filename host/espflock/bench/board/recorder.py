"""Runs on a virtual board, from `boot.py`: writes the sequencer's work on chosen tokens to a file on the PC.

Each event is a line of JSON. The bytes of the buffer follow a `before` or an `after`.
"""

import json
import sys

import uctypes
import vfs

if False:
    from typing import Any

_FORWARD, _UPDATE = 0, 2  # a board has no names for these
_OWN_FORM = {"prepare": 4, "transposed": 2}  # the argument that each tier fills in its own way


class Recorder:
    def __init__(self, file: "Any", tokens: "list[int]") -> None:
        self.file = file
        self.wanted = tokens
        self.tokens = 0
        self.recording = False
        self.names: dict[int, str] = {}  # of the kernels, by their ids
        self.seen: dict[tuple[int, int], bytes] = {}  # by address and size

    def emit(self, *event: "Any") -> None:
        self.file.write(json.dumps(event) + "\n")

    def begin(self, name: str, worker: "Any", recording: bool) -> None:
        self.recording = recording
        self.seen = {}
        if recording:
            objects = [self.names.get(id(each)) or place_of(each) for each in worker.sequencer.objects]
            self.emit("step", name, place_of(worker.sequencer.words), objects)

    def look(self, when: str, buffers: "list[Any]") -> None:
        for buffer in buffers:
            place = place_of(buffer)
            if place and self.seen.get(place) != bytes(buffer):
                self.seen[place] = bytes(buffer)
                self.emit(when, *place)
                self.file.write(self.seen[place])

    def kernel(self, name: str, function: "Any") -> "Any":
        def recorded(*arguments: "Any") -> "Any":
            if self.recording:
                self.emit("kernel", name)
                if name in _OWN_FORM:
                    self.emit("scratch", place_of(arguments[_OWN_FORM[name]]))
            return function(*arguments)

        self.names[id(recorded)] = name
        return recorded

    def run_steps(self, function: "Any") -> "Any":
        def recorded(words: "Any", code: int, addresses: "Any", objects: "list[Any]") -> "Any":
            if not self.recording:
                return function(words, code, addresses, objects)
            self.look("before", [words] + objects)
            state = function(words, code, addresses, objects)
            self.emit("call", state)
            self.look("after", [words] + objects)
            return state

        return recorded

    def start(self, method: "Any") -> "Any":
        def recorded(worker: "Any") -> None:
            if worker.way == _FORWARD:
                self.begin("back" if worker.keep else "token", worker, self.tokens in self.wanted)
                self.tokens += 1
            elif worker.way == _UPDATE:
                self.begin("update", worker, True)
            method(worker)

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
        for kernel in kernels if name.startswith("flock.kernels") else ():
            if callable(function := getattr(module, kernel, None)):
                wrapped = (
                    recorder.run_steps(function)
                    if kernel == "run_steps"
                    else recorder.kernel(kernel, function)
                )
                setattr(module, kernel, wrapped)
    flock: Any = __import__("flock.modes.pipeline")
    worker = flock.modes.pipeline.PipelineWorker
    worker.start = recorder.start(worker.start)
