"""A model of the S3's vector instructions that the kernels use, since QEMU has none.

It shares nothing with their encoder, and is stricter than a chip: it refuses a misaligned address, a result
that saturates, and a load from between the buffers. It leaves noise wherever emulators disagree.
"""

import ast
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from espflock.bench.elf import Segment
from espflock.bench.runtime import TARGETS
from espflock.devices import native
from espflock.devices.folding import numbers_in
from espflock.devices.native import viper
from espflock.devices.native import xtensa as xt
from espflock.devices.native.function import Function, Test, Value
from espflock.devices.native.instructions import wrapped
from espflock.devices.native.xtensa_function import XtensaFunction

_SOURCE = Path(__file__).with_name("board").joinpath("vector_unit.py").read_text("utf-8")
_NUMBERS = numbers_in(_SOURCE)
FAULTS = {  # By the status with which the program exits.
    _NUMBERS["MISALIGNED"]: "gave the vector unit a misaligned address",
    _NUMBERS["SATURATED"]: "made the vector unit saturate",
    _NUMBERS["OUTSIDE"]: "loaded a vector from outside its buffers",
    _NUMBERS["TOO_FAR"]: "shifted a vector further than is defined",
}

# The model's memory begins with the 16 address registers, and the 8 vector registers.
_PLACES = {"qacc": 192, "accx": 232, "sar": 240, "sar_byte": 244, "block": 248, "pair": 256}
_STATE_BYTES = 288
_SAR, SPARE = 3, 35  # Special registers. The second is MAC16's m3, which no kernel uses.

_IP = "1 i[7] u[2:1] {} u[0] i[6:0] a[3:0] 0100"
_XP = "10 u[2:1] 1101 u[0] {} d[3:0] a[3:0] 0100"
_ONE = "11 u[2:1] 1101 u[0] {} 0100"
_LANES = "10 u[2:1] 1110 u[0] y[2] {} y[1:0] x[2:0] {} 0100"
_PAIR = "11 y[2:1] 1100 y[0] x[2:0] {} 0100"
_SUM = "0001 1010 0 y[2] {} y[1:0] x[2:0] 1000 0100"
_QACC = "0 i[7] {} 0 i[6:0] a[3:0] 0100"
_LOGIC = "{} y[2:1] {} x[2:1] y[0] x[0]"
_USAR = "logic sar_byte a a 15 0 1; logic block a a -16 0 1; load u block 16 16"
_COPY = "logic pair x x -1 0 4; logic pair+16 y y -1 0 4"

# Each instruction's bits, the highest first, and its steps. u, x and y are vector registers, and a and d
# address registers. i is a signed constant, n and k are unsigned ones, and `=` stands for a number's address.
INSTRUCTIONS = {
    "ee.vld.128.ip": (_IP.format("0011"), "load u a 16 16; advance a =i*16"),
    "ee.vld.128.xp": (_XP.format("010"), "load u a 16 16; advance a d"),
    "ee.vst.128.ip": (_IP.format("1010"), "store u a 16; advance a =i*16"),
    "ee.vst.128.xp": (_XP.format("111"), "store u a 16; advance a d"),
    "ee.ld.128.usar.ip": (_IP.format("0001"), _USAR + "; advance a =i*16"),
    "ee.ld.128.usar.xp": (_XP.format("000"), _USAR + "; advance a d"),
    "wur.sar_byte": ("1111 0011 0000 1101 a[3:0] 0000", "logic sar_byte a a 15 0 1"),
    "ee.src.q": (_PAIR.format("0011 0 u[2:0]"), _COPY + "; funnel u pair sar_byte"),
    "ee.src.q.qup": (_PAIR.format("0111 0 u[2:0]"), _COPY + "; funnel u pair sar_byte; funnel x pair =16"),
    "ee.vldbc.8.ip": ("11 u[2:1] 0101 u[0] n[6:0] a[3:0] 0100", "load_byte u a; advance a =n"),
    "ee.vldbc.16.ip": ("10 u[2:1] 0101 u[0] n[6:0] a[3:0] 0100", "load u a 2 16; advance a =n*2"),
    "ee.vldbc.16.xp": (_XP.format("100"), "load u a 2 16; advance a d"),
    "ee.vldbc.32.ip": (_IP.format("0010"), "load u a 4 16; advance a =i*4"),
    "ee.movi.32.a": (_ONE.format("111 k[1:0] 01 a[3:0]"), "logic a u+k*4 u+k*4 -1 0 1"),
    "ee.zero.q": (_ONE.format("111 1111 1010"), "logic u u u 0 0 4"),
    "ee.notq": (_ONE.format("111 1111 x[2:1] 0 x[0]"), "load pair ==-1 4 16; logic u x pair 0 -1 4"),
    "ee.andq": (_ONE.format(_LOGIC.format("011", "00")), "logic u x y -1 0 4"),
    "ee.orq": (_ONE.format(_LOGIC.format("111", "00")), "logic u x y -1 -1 4"),
    "ee.xorq": (_ONE.format(_LOGIC.format("011", "01")), "logic u x y 0 -1 4"),
    "ee.vadds.s8": (_LANES.format(0, "1000"), "add_8 u x y"),
    "ee.vadds.s16": (_LANES.format(0, "0110"), "add_16 u x y"),
    "ee.vadds.s32": (_LANES.format(0, "0111"), "add_32 u x y"),
    "ee.vmax.s32": (_LANES.format(1, "0011"), "extreme u x y 0"),
    "ee.vmin.s32": (_LANES.format(1, "0110"), "extreme u x y -1"),
    "ee.vcmp.lt.s16": (_LANES.format(0, "1111"), "less_16 u x y"),
    "ee.vsl.32": (_ONE.format("011 1111 0 x[2:0]"), "shift x u sar 1"),
    "ee.vsr.32": (_ONE.format("011 1111 1 x[2:0]"), "shift x u sar 0"),
    "ee.vmul.s8": (_LANES.format(1, "1001"), "times_8 u x y sar"),
    "ee.vmul.u16": (_LANES.format(1, "1010"), "times_unsigned_16 u x y sar"),
    "ee.vzip.8": (_PAIR.format("0011 1101"), _COPY + "; interleave x y pair 1 0"),
    "ee.vzip.16": (_PAIR.format("0011 1011"), _COPY + "; interleave x y pair 2 0"),
    "ee.vunzip.16": (_PAIR.format("0011 1000"), _COPY + "; interleave x y pair 2 1"),
    "ee.zero.accx": ("0010 0101 0000 1000 0000 0100", "logic accx accx accx 0 0 2"),
    "ee.vmulas.s16.accx": (_SUM.format(0), "multiply accx 0 x y 1"),
    "ee.vmulas.s16.accx.ld.ip": (
        "1111 i[5:4] u[2:1] y[0] 000 u[0] 000 x[1:0] y[2:1] i[3:0] a[3:0] 111 x[2]",
        "multiply accx 0 x y 1; load u a 16 16; advance a =i*16",
    ),
    "rur.accx_0": ("1110 0011 a[3:0] 0000 0000 0000", "logic a accx accx -1 0 1"),
    "ee.zero.qacc": ("0010 0101 0000 1000 0100 0100", "logic qacc qacc qacc 0 0 10"),
    "ee.vmulas.s16.qacc": (_SUM.format(1), "multiply qacc 5 x y 1"),
    "ee.vsmulas.s16.qacc": (_LANES.format(1, "1100").replace("u", "k"), "multiply qacc 5 x y+k*2 0"),
    "ee.vsmulas.s16.qacc.ld.incp": (
        "111000 u[2:1] y[0] 111 u[0] k[2:0] x[1:0] y[2:1] 1100 a[3:0] 111 x[2]",
        "multiply qacc 5 x y+k*2 0; load u a 16 16; advance a =16",
    ),
    # A chip keeps the shifted sums. No kernel needs them.
    "ee.srcmb.s16.qacc": (_ONE.format("111 0010 a[3:0]"), "take u qacc a; load qacc ==0x5555 2 40"),
    "ee.st.qacc_l.l.128.ip": (_QACC.format("001100"), "store qacc a 16; advance a =i*16"),
    "ee.st.qacc_l.h.32.ip": (_QACC.format("011101"), "store qacc+16 a 4; advance a =i*4"),
    "ee.st.qacc_h.l.128.ip": (_QACC.format("001101"), "store qacc+20 a 16; advance a =i*16"),
    "ee.st.qacc_h.h.32.ip": (_QACC.format("010010"), "store qacc+36 a 4; advance a =i*4"),
    "ee.ld.qacc_l.l.128.ip": (_QACC.format("000000"), "load qacc a 16 16; advance a =i*16"),
    "ee.ld.qacc_l.h.32.ip": (_QACC.format("010110"), "load qacc+16 a 4 4; advance a =i*4"),
    "ee.ld.qacc_h.l.128.ip": (_QACC.format("000110"), "load qacc+20 a 16 16; advance a =i*16"),
    "ee.ld.qacc_h.h.32.ip": (_QACC.format("011110"), "load qacc+36 a 4 4; advance a =i*4"),
}


class Decoded(NamedTuple):
    name: str
    operands: dict[str, int]


@functools.cache
def _layout(pattern: str) -> tuple[re.Pattern[str], list[tuple[str, int]]]:
    """What matches the instruction's bits, and for each group its operand and lowest bit."""
    field = re.compile(r"(\w)\[(\d):?(\d)?\]")
    parts = [(found[1], int(found[3] or found[2])) for found in field.finditer(pattern)]
    expression = field.sub(
        lambda found: f"({'.' * (int(found[2]) - int(found[3] or found[2]) + 1)})", pattern
    )
    return re.compile(expression, re.VERBOSE), parts


@functools.cache
def decode(instruction: bytes) -> Decoded | None:
    bits = "".join(f"{byte:08b}" for byte in reversed(instruction))
    for name, (pattern, _) in INSTRUCTIONS.items():
        expression, parts = _layout(pattern)
        if found := expression.fullmatch(bits):
            operands = {letter: 0 for letter, _ in parts}
            for (letter, lowest), part in zip(parts, found.groups(), strict=True):
                # The first part of i is its highest.
                value = wrapped(int(part, 2), len(part)) if letter == "i" and lowest else int(part, 2)
                operands[letter] += value << lowest
            return Decoded(name, operands)
    return None


class _Step(XtensaFunction):
    """It runs inside a kernel's zero-overhead loop, so it must not have one."""

    @contextlib.contextmanager
    def loop(self, test: Callable[[], Test], trips: Value | None = None) -> Iterator[None]:
        with Function.loop(self, test):
            yield


@functools.cache
def _steps() -> dict[str, bytes]:
    steps = {}
    for definition in native.viper_definitions(_SOURCE.encode()):
        function = _Step([ast.unparse(each.annotation or each) for each in definition.args.args], True, 0)
        viper.translate(definition, function, _NUMBERS)
        steps[definition.name] = function.machine_code()
    return steps


class VectorModel:
    """Appends its steps to `code`, and keeps the unit's registers in `state`."""

    def __init__(self, code: Segment, state: Segment) -> None:
        self._code = code
        self._steps = {name: code.append(step) for name, step in _steps().items()}
        self._state = state.append(bytes(at * 37 % 256 for at in range(_STATE_BYTES)))

    def code_for(self, instruction: Decoded) -> bytes:
        """Ordinary instructions that do the same, and change no other register."""
        base, spare, result, arguments = xt.A8, xt.A9, xt.A10, xt.A13
        others = [each for each in range(xt.A2, xt.A15 + 1) if each != base]
        code = xt.write_special(SPARE, base) + xt.load_constant(base, self._state)
        code += b"".join(xt.s32i(each, base, 4 * each) for each in others)
        for special, place in ((SPARE, 4 * base), (_SAR, _PLACES["sar"])):
            code += xt.read_special(special, spare) + xt.s32i(spare, base, place)
        target = TARGETS["xtensawin"]
        number, status, *_ = target.system_registers
        stop = xt.mov(status, result) + xt.movi(number, target.exit_number) + target.system_call
        for step, words in self._calls(instruction):
            code += xt.load_constant(arguments, self._code.append_words(words)) + xt.movi(result, 0)
            code += xt.load_constant(base, step) + xt.callx8(base) + xt.ISA.unless(result, "==", stop)
        code += xt.load_constant(base, self._state)
        code += xt.l32i(spare, base, _PLACES["sar"]) + xt.write_special(_SAR, spare)
        return code + b"".join(xt.l32i(each, base, 4 * each) for each in (*others, base))

    def _calls(self, instruction: Decoded) -> Iterator[tuple[int, list[int]]]:
        names = {name: self._state + place for name, place in _PLACES.items()}
        for letter, value in instruction.operands.items():
            if letter in "uxyad":
                value = self._state + (4 * value if letter in "ad" else 64 + 16 * value)
            names[letter] = value

        def word(text: str) -> int:
            return self._code.append_words([word(text[1:])]) if text[0] == "=" else int(eval(text, {}, names))

        for step in INSTRUCTIONS[instruction.name][1].split(";"):
            name, *arguments = step.split()
            yield self._steps[name], [word(each) for each in arguments]
