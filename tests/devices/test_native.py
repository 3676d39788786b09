"""The generator. tests/firmware/test_kernels.py runs the kernels that it makes."""

import random

import numpy as np
import pytest

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule, EmulationError
from espflock.bench.runtime import TARGETS
from espflock.devices.firmware import BUILDS, compile_tier, modules, sources
from espflock.devices.native import mpyfile, rv32, xtensa
from espflock.devices.native.instructions import Instruction
from espflock.devices.native.xtensa_function import XtensaFunction

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)
EDGES = (
    0,
    1,
    -1,
    15,
    16,
    95,
    96,
    -32,
    -33,
    127,
    128,
    255,
    256,
    2047,
    2048,
    -2049,
    32767,
    32768,
    65535,
    0x3FFFFFFF,
)


def module_of(folder, *functions):
    source = folder / "module.py"
    source.write_text("".join(f"@micropython.viper\n{function}\n" for function in functions))
    return source


def random_function(name, seed):
    """More variables than a chip has registers, in branches too long for a short jump, in loops."""
    rng = random.Random(seed)
    names = [f"v{i}" for i in range(rng.choice((4, 12, 32)))]

    def expression(depth):
        if not depth:
            leaves = (
                f"x[{rng.randrange(8)}]",
                f"((h[{rng.choice(names)} & 7] ^ 32768) - 32768)",
                f"({rng.choice(EDGES)})",
            )
            return rng.choice((*leaves, *rng.sample(names, 4)))
        left, right = expression(depth - 1), expression(rng.randrange(depth))
        symbol = rng.choice(("+", "-", "*", "&", "|", "^", "<<", ">>", "//"))
        right = {"<<": f"({right} & 31)", ">>": f"({right} & 31)", "//": f"({right} & 254 | 1) * -3"}.get(
            symbol, right
        )
        variable = rng.choice(names)  # mpy-cross would fold two constants into one too large
        return (
            f"(({left} ^ {variable}) {symbol} ({right}))"
            if symbol != "//"
            else f"(({variable} >> 2) // ({right}))"
        )

    def block(depth, count):
        for _ in range(count):
            a, b = rng.sample(names, 2)
            relation = rng.choice(("<", ">", "<=", ">=", "==", "!="))
            choice = rng.randrange(7 if depth < 2 else 5)
            if choice < 2:
                yield f"{a} = {expression(2 * choice)}"
            elif choice == 2:
                yield f"{rng.choice('xh')}[{a} & 7] = {expression(1)}"
            elif choice < 5:
                yield from (
                    f"if {a} {relation} {b}:",
                    f"    {rng.choice((f'{a} = {b}', f'{b} = {a}', f'{a} = 5'))}",
                )
            else:
                size, step = rng.choice((1, 3, 9)), [f"i{depth} -= 1"] * (choice == 5)
                inner = list(block(depth + 1, size))
                if step:
                    yield from (f"i{depth} = {a} & 3", f"while i{depth}:")
                else:
                    yield f"if uint({a}) {relation} uint({b}):"
                # Counting down first asks for a zero-overhead loop, which must be short.
                yield from (f"    {line}" for line in (step + inner if len(inner) < 5 else inner + step))
                if not step and rng.randrange(2):
                    yield from ("else:", *(f"    {line}" for line in block(depth + 1, 2)))

    lines = [f"{each} = x[{i % 8}] + {i}" for i, each in enumerate(names)]
    lines += [*block(0, 10), f"return {' + '.join(names)}"]
    return f"def {name}(x: ptr32, h: ptr16) -> int:\n" + "".join(f"    {line}\n" for line in lines)


@each_architecture
def test_random_functions_do_what_viper_does(qemu, tmp_path, architecture):
    source = module_of(tmp_path, *(random_function(f"f{seed}", seed) for seed in range(16)))
    tiers = [EmulatedModule(source, architecture, tier) for tier in ("viper", "native")]
    for seed, name in enumerate(tiers[0].names):
        outcomes = []
        for module in tiers:
            rng = np.random.default_rng(seed)
            x, h = rng.integers(-(2**31), 2**31, 8).astype("<i4"), rng.integers(0, 2**16, 8).astype("<u2")
            outcomes.append((module.call(name, x, h), x.tolist(), h.tolist()))
        assert outcomes[0] == outcomes[1], name


@each_architecture
def test_a_wrong_number_of_arguments_is_refused(qemu, architecture):
    module = EmulatedModule(sources()["flock/kernels/vectors.py"], architecture, "native")
    with pytest.raises(EmulationError, match="wrong number of arguments"):
        module.call("largest", 1)


@each_architecture
def test_every_argument_is_converted_as_a_pointer_which_may_also_be_an_integer(
    qemu, tmp_path, monkeypatch, architecture
):
    """Here each conversion gives four times the value, plus the type that it was asked for."""
    second = {
        "xtensawin": xtensa.entry(xtensa.A1, 32)
        + xtensa.addx4(xtensa.A2, xtensa.A2, xtensa.A3)
        + xtensa.retw(),
        "rv32imc": rv32.slli(rv32.A0, rv32.A0, 2) + rv32.add(rv32.A0, rv32.A0, rv32.A1) + rv32.ret(),
    }
    monkeypatch.setattr(TARGETS[architecture], "identity", lambda: second[architecture])
    function = "def f(a: int, b: ptr8, c: ptr16, d: ptr32) -> int:\n"
    function += " return a + int(b) * 50 + int(c) * 2500 + int(d) * 125000"
    result = EmulatedModule(module_of(tmp_path, function), architecture, "native").call("f", 1, 2, 3, 4)
    assert result == 4 * (8 + 12 * 50 + 16 * 2500 + 20 * 125000) + 2


@pytest.mark.parametrize(
    "line", ["a = a % 3", "a = int(len(()))", "for i in range(3): a += 1", "a = b[0] if a else 1"]
)
def test_what_it_cannot_translate_is_refused(tmp_path, line):
    source = module_of(tmp_path, f"def f(a: int, b: ptr8):\n {line}")
    with pytest.raises(NotImplementedError, match="line 3: the native tier cannot translate"):
        compile_tier(source, "rv32imc", "native")


def test_each_xtensa_loop_begins_within_one_word():
    """QEMU does not mind, but a chip does."""
    for address in range(4):
        padding = XtensaFunction([], False, 0).padding(Instruction(xtensa.loopnez), address)
        assert (address + len(padding) + xtensa.SIZE) % 4 + xtensa.SIZE <= 4


@pytest.mark.parametrize(("architecture", "tier"), [build for build in BUILDS if build[1] != "viper"])
def test_a_board_gets_all_tiers_which_differ_only_in_their_code(architecture, tier):
    files = modules(architecture)
    kernels = {name: source for name, source in sources().items() if name.startswith("flock/kernels/")}
    for source in kernels.values():
        viper, native = (files[f"/{folder}/{source.stem}.mpy"] for folder in ("kernels", f"{tier}/kernels"))
        code = mpyfile.read_module(native).viper_code
        assert code == mpyfile.read_module(compile_tier(source, architecture, tier)).viper_code
        assert mpyfile.splice(native, mpyfile.read_module(viper).viper_code) == viper
        assert len(native) < len(viper) or not code or (tier, source.stem) == ("vector", "products")
