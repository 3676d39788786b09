"""The compiler of stages' steps and the sequencer, against what Python makes of the same source."""

import random
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from espflock.bench.program import Pointer
from espflock.bench.replay import Replayer
from espflock.devices.firmware import BUILDS, module_name, sources
from espflock.devices.steps import with_compiled_steps
from espflock.devices.steps.program import StepsError
from tests.firmware import twins

KERNELS = {module_name(name): file.read_text() for name, file in sources().items() if "kernels/" in name}
HEAD = """
class Box(Record):
    n: int
    other: "Box"
    items: "list[int]"
    buffer: "Buffer"
    def change(self, by: int) -> int:
        self.n = self.n + by & 1023
        return self.n - by
class Crate(Box):
    def change(self, by: int) -> int:
        self.n = by - self.n & 1023
        return twice(self.n)
@compiled
def twice(a: int) -> int:
    return a + a
"""
WORDS = 300
BOX, CRATE, ITEMS = 260, 270, 280


def compiled(source):
    """The module's globals, as a board has them, and all code."""
    texts, code = with_compiled_steps(
        KERNELS | {"sample": source, "user": "start(x, 'main'), x.n, x.other, x.items, x.buffer"}
    )
    exec(texts["sample"], names := {"tally": "tally"})
    return names, code


def random_main(seed):
    rng = random.Random(seed)
    places = ["a", "b", "c", "self.n", "other.n"]

    def value(depth):
        if not depth:
            return rng.choice(
                [*places, "self.other.n", "len(self.items)", "self.items[1]", "0", "-7", "3", "999"]
            )
        left, right = value(depth - 1), value(rng.randrange(depth))
        return rng.choice(
            [
                f"({left} {rng.choice('+-&|')} {right})",
                f"(({left} & 255) * ({right} & 255))",
                f"({left} // ({right} | 1))",
                f"({left} >> ({right} & 63))",
                f"(({left} & 255) << ({right} & 7))",
                f"{rng.choice(('min', 'max'))}({left}, {right})",
                f"({left} if {test(depth - 1)} else {right})",
                f"(-{left})",
                f"{rng.choice(('self', 'other', 'self.other'))}.change({left})",
                f"self.items[{left} & 1]",
                f"{rng.choice(('uint8', 'int16', 'int32'))}(self.buffer)[{left} & 3] // 256",
                f"tally(4, 8, self.buffer, {left} & 255, {right} & 1)",
            ]
        )

    def test(depth):
        relation = rng.choice(("<", "<=", ">", ">=", "==", "!="))
        if not depth:
            return rng.choice((value(0), f"{value(0)} {relation} {value(0)}", f"a < b {relation} c"))
        both = f"({test(depth - 1)} {rng.choice(('and', 'or'))} {test(depth - 1)})"
        return rng.choice((both, f"(not {both})", f"{value(depth)} {relation} {value(depth)}"))

    def block(depth):
        for _ in range(rng.randrange(2, 6)):
            first, second = rng.sample(places, 2)
            yield from rng.choice(
                [
                    [f"{first} = {value(2)} & 65535"],
                    [f"{first} -= {value(1)} & 255"],
                    [f"{first}, {second} = {value(0)}, {value(0)}"],
                    [f"{rng.choice(('int16', 'int32'))}(self.buffer)[{value(0)} & 3] = {value(1)} & 4095"],
                    [
                        "self.items.clear()",
                        f"self.items.append({value(0).replace('.items[1]', '.n')})",
                        "self.items.append(a)",
                    ]
                    if depth == 2
                    else ["c = b = a"],
                ]
            )
            if depth:
                opening = rng.choice((f"if {test(1)}:", "for c in self.items:", f"while i{depth} < 3:"))
                inner = [*block(depth - 1), f"i{depth} += 1"]
                yield from (f"i{depth} = 0", opening, *(f"    {line}" for line in inner))
                if opening.startswith("if"):
                    yield from ("else:", *(f"    {line}" for line in block(0)))

    lines = ["a, b, c = 5, -9, 700", "other = self.other", *block(2), "return a + b * 3 + c * 5"]
    return "class Main(Box):\n    def main(self) -> int:\n" + "".join(f"        {line}\n" for line in lines)


def in_python(source):
    casts = {"uint8": "B", "int16": "h", "int32": "i"}
    names = {name: lambda buffer, kind=kind: memoryview(buffer).cast(kind) for name, kind in casts.items()}
    exec(source, names := names | {"Record": SimpleNamespace, "compiled": lambda f: f, "tally": twins.tally})
    box = names["Main"](n=4, other=names["Crate"](n=77), items=[3, -2], buffer=bytearray(range(120, 136)))
    return box.main(), box.n, box.other.n, bytes(box.buffer)


def in_the_sequencer(replayer, source):
    module, code = compiled(source)
    _, values, names, ((_, places), _) = module["STEPS"]
    words, field = [0] * WORDS, {name: entry >> 2 & 255 for name, entry in names.items()}
    for at, value in values.items():
        words[at] = -4 if value == "tally" else value
    for at, offset in places.items():
        words[at] = 2 << 16 | offset
    for record, kind in ((BOX, "Main"), (CRATE, "Crate")):
        for index, at in module[kind][1].items():
            words[record + index] = words[at]
    for name, value in {"n": 4, "other": CRATE, "items": ITEMS, "buffer": -3}.items():
        words[BOX + field[name]] = value
    words[CRATE + field["n"]], words[ITEMS : ITEMS + 3] = 77, (2, 3, -2)
    frame, entry = divmod(names["main"] & 65535, 256)
    words[1], words[frame + 1] = words[entry], BOX
    memory = np.frombuffer(struct.pack(f"<{WORDS}i", *words) + bytes(range(120, 136)) + code, np.uint8)
    objects, state = [None, None, Pointer(4 * WORDS + 16), Pointer(4 * WORDS), "tally"], 1
    while state == 1:
        [state], memory, _ = replayer.sequence(Pointer(0), objects, memory, 1, counted=False)
    words = memory[: 4 * WORDS].view("<i4").tolist()
    outcome = words[2], words[BOX + field["n"]], words[CRATE + field["n"]], memory[4 * WORDS :][:16].tobytes()
    return state or outcome


@pytest.mark.parametrize(("architecture", "tier"), BUILDS)
def test_random_steps_do_what_python_does(qemu, architecture, tier):
    replayer = Replayer(architecture, tier)
    for seed in range(12):
        source = HEAD + random_main(seed + 12 * BUILDS.index((architecture, tier)))
        assert in_the_sequencer(replayer, source) == in_python(source), source


@pytest.mark.parametrize(
    "line", ["assert self.n < 4", "return self.items[self.n]", "return self.items[3 - self.n]"]
)
def test_a_step_out_of_range_stops_the_run(qemu, line):
    source = HEAD + f"class Main(Box):\n    def main(self):\n        {line}\n"
    assert in_the_sequencer(Replayer("rv32imc", "native"), source) == 2


@pytest.mark.parametrize(
    "line",
    [
        "a = self.n % 3",
        "a = self.n < 3",
        "for a in range(3): pass",
        "self.unknown = 1",
        "twice(1, 2)",
        "tally(1)",
    ],
)
def test_what_steps_cannot_do_is_refused(line):
    with pytest.raises(StepsError, match=r"sample, line \d+: steps cannot do"):
        compiled(HEAD + f"class Main(Box):\n    def main(self):\n        {line}\n")


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("def change(self): pass", "the name of another class's method"),
        ("n: 'Box'", "n is a number in one class"),
    ],
)
def test_a_name_with_two_meanings_is_refused(member, message):
    with pytest.raises(StepsError, match=message):
        compiled(HEAD + f"class Other(Record):\n    {member}\n")
