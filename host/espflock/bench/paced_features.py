"""What `bench features` times on a paced board: work through its console, and its owner's programs."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import serial

from espflock import api
from espflock.api.rehearsing import own_boards
from espflock.bench.feature_cases import BOARD, Inputs
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named
from espflock.errors import RunError
from espflock.files import FilePath
from espflock.models.tokenizer import STORY
from espflock.progress import Observer

_PACED = api.Where(BOARD, paced=True)
_PROMPT_LENGTHS = (12, 120)  # characters
_SILENCE_S = 600  # of paced time

# A board's programs print a `Timing` for each piece of work.
_TIMED = """
import json, time
def timed(feature, size, unit, work):
    started = time.ticks_us()
    count = work()
    seconds = time.ticks_diff(time.ticks_us(), started) / 1e6
    print(json.dumps([feature, size, seconds, count if unit else 0, unit]))
def start():
    global model
    model = __import__(MODULE, None, None, ["Model"]).Model()
timed(MODULE + " start", "import and Model()", "", start)
"""
_WRITER = """
def generate(prompt, tokens):
    return len(list(model.generate(prompt, tokens, 0, go_on=True)))
timed("flock.writer load", "the first token", "", lambda: generate("", 1))
for prompt in PROMPTS:
    size = "%d characters" % len(prompt)
    timed("flock.writer encode", size, "tokens", lambda: len(model._encoded(prompt)))
    tokens = len(model._encoded(prompt))
    timed("flock.writer prompt", size, "tokens", lambda: generate(prompt, 1) and tokens)
for tokens in (8, 256):
    timed("flock.writer generate", "%d tokens" % tokens, "tokens", lambda: generate("", tokens))
"""
_SENSOR = """
width = len(model.inputs())
def each(count, use):
    for number in range(count):
        use([number % 7 + at / 10 for at in range(width)], model.labels[number % len(model.labels)])
    return count
timed("flock.sensor predict", "100 rows", "rows", lambda: each(100, lambda row, _: model.predict(row)))
for rows in (7, 140):
    model.reset()
    timed("flock.sensor learn", "%d rows" % rows, "rows", lambda: each(rows, model.learn))
    timed("flock.sensor save", "%d rows" % rows, "", model.save)
each(1, model.learn)
timed("flock.sensor poll", "141 rows, to the end", "", lambda: all(model.poll() for _ in range(1 << 29)))
"""


class Timing(NamedTuple):
    feature: str
    size: str
    seconds: float
    amount: int = 0
    unit: str = ""


class _Stopwatch(Observer):
    def __init__(self) -> None:
        self.seconds: Callable[[], float] = float
        self._phases: list[tuple[str, float, int]] = []

    def clock(self, seconds: Callable[[], float]) -> None:
        self.seconds = seconds

    def phase(self, name: str, total: int | None = None, unit: str = "tokens") -> None:
        self._phases.append((name, self.seconds(), total or 0))

    def of(self, phase: str) -> tuple[float, int]:
        """Its seconds, and its total."""
        pairs = itertools.pairwise(self._phases)
        return next((end - start, total) for (name, start, total), (_, end, _) in pairs if name == phase)


def console(inputs: Inputs) -> Iterator[Timing]:
    watch = _Stopwatch()
    api.evaluate(inputs.model, inputs.text(200), where=_PACED, observer=watch)
    seconds, size = watch.of("Uploading")
    yield Timing("upload", f"{size:,} bytes", seconds, size, "bytes")
    yield Timing("load", f"{size:,} bytes", watch.of("Loading shards")[0], size, "bytes")
    yield Timing("eval", "200 words", *watch.of("Scoring"), "tokens")
    prompts = [STORY[:length] for length in _PROMPT_LENGTHS]
    with api.writer(
        inputs.model, prompts[-1], where=_PACED, mode="pipeline", tokens=1, observer=watch
    ) as writer:
        for prompt in prompts:
            started = watch.seconds()
            tokens = len(writer.write(prompt)["prompt_tokens"])
            yield Timing("prompt", f"{len(prompt)} characters", watch.seconds() - started, tokens, "tokens")


def writer(inputs: Inputs) -> Iterator[Timing]:
    prompts = [STORY[:length] for length in _PROMPT_LENGTHS]
    return _on_board(inputs.model, f"MODULE, PROMPTS = 'flock.writer', {prompts!r}{_TIMED}{_WRITER}")


def sensor(inputs: Inputs) -> Iterator[Timing]:
    return _on_board(inputs.classifier, f"MODULE = 'flock.sensor'{_TIMED}{_SENSOR}")


def _on_board(model: FilePath, program: str) -> Iterator[Timing]:
    """The board is set up unpaced, which spares the console's time, and then starts again paced."""
    with tempfile.TemporaryDirectory() as kept:
        with own_boards(BOARD, kept) as boards:
            [board] = api.deploy(model, where=api.Where(ports=boards.ports))["boards"]
            target = Target(port_named(boards.ports[0]))
            if board["status"] != "deployed" or not target.greet():
                raise RunError(f"The virtual board did not take the model: {board['error']}")
            target.filesystem().write("/main.py", program.encode())
            target.release()
        with own_boards(_PACED, kept) as boards, serial.Serial(boards.ports[0], timeout=_SILENCE_S) as port:
            boards.wait(0)
            boards.reset(0, "power")  # what it printed before the port was open is lost
            printed = b""
            while b">>>" not in (run := printed.rpartition(b"POWERON")[2]) or run == printed:
                if not (count := boards.wait(_SILENCE_S)[1]):
                    raise RunError(f"The virtual board fell silent, after: {run.decode(errors='replace')}")
                printed += port.read(count)
    if b"Traceback" in run:
        raise RunError(f"The virtual board's program failed: {run.decode(errors='replace')}")
    return (Timing(*json.loads(line)) for line in run.splitlines() if line.startswith(b'["'))
