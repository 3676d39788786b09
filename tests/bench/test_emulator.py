import numpy as np
import pytest

from espflock.bench import qemu as qemu_runner
from espflock.bench.emulator import ARCHITECTURES, EmulatedModule, EmulationError
from espflock.bench.runtime import DIVISION_INSTRUCTIONS
from espflock.errors import UserError

SOURCE = """
import micropython
from micropython import const

STEP = const(3)
SETTINGS = ("a string of some length", 1.5, (None, b"nested"), 12345678901234567890)

def ordinary(values):
    return [lambda: value for value in values]

@micropython.native
def native():
    return SETTINGS

@micropython.viper
def dot(a: ptr8, b: ptr32, n: int) -> int:
    total = 0
    for i in range(n):
        if a[i] & 1:
            total += a[i] * b[i]
    return total

class Holder:
    def method(self):
        return 1

@micropython.viper
def step(source: ptr16, target: ptr16, n: int):
    for i in range(n):
        target[i] = source[i] + STEP

@micropython.viper
def divide(a: int, b: int) -> int:
    return a // b

@micropython.viper
def modulo(a: int, b: int) -> int:
    return a % b

@micropython.viper
def poke(p: ptr8, index: int):
    p[index] = 1

@micropython.viper
def peek(p: ptr32, index: int) -> int:
    return p[index]

@micropython.viper
def constants(i: int) -> int:
    return int(0x7F000000) + ptr8(b"a table of constants")[i]

@micropython.viper
def calls(n: int):
    ordinary(n)

@micropython.viper
def attribute(thing):
    return thing.size

@micropython.viper
def forever():
    while True:
        pass
"""


@pytest.fixture(scope="module", params=ARCHITECTURES)
def module(request, qemu, tmp_path_factory):
    source = tmp_path_factory.mktemp("emulator") / "sample.py"
    source.write_text(SOURCE)
    return EmulatedModule(source, request.param)


@pytest.fixture
def vectors():
    random = np.random.default_rng(0)
    return random.integers(0, 256, 300, np.uint8), random.integers(-9999, 99, 300, np.int32)


def test_lists_only_viper_functions(module):
    assert module.names[:3] == ("dot", "step", "divide")
    assert len(module.names) == SOURCE.count("@micropython.viper")
    assert 500 < module.code_bytes < 3000


def test_returns_a_signed_word(module, vectors):
    a, b = vectors
    assert module.call("dot", a, b, np.int64(300)) == (a * (a & 1)) @ b < 0
    assert module.call("peek", np.array([0, 2**31], np.uint32), 1) == -(2**31)


def test_updates_buffers_in_place(module):
    source, target = np.arange(20_000, dtype=np.int16).reshape(2, -1), bytearray(40_000)
    assert module.call("step", source, target, source.size) == 0
    assert target == (source + 3).tobytes()


def test_overlapping_buffers_alias(module):
    base = np.zeros(5, np.int16)
    module.call("step", base[:4], base[1:], 4)
    assert base.tolist() == [0, 3, 6, 9, 12]
    module.call("step", base, base, 5)
    assert base.tolist() == [3, 6, 9, 12, 15]


def test_reads_large_and_bytes_constants(module):
    assert module.call("constants", 2) == 0x7F000000 + ord("t")


@pytest.mark.parametrize("a", [7, -7, 6, -6, 0, 2**30, -(2**30)])
@pytest.mark.parametrize("b", [3, -3])
def test_division_floors(module, a, b):
    assert (module.call("divide", a, b), module.call("modulo", a, b)) == divmod(a, b)


def test_division_wraps_where_the_firmware_does(module):
    assert module.call("divide", -(2**31), 2) == (2**31 - 1) // 2


def test_each_division_is_charged(module, monkeypatch):
    counts = {module.count(name, a, 3)[1] for name in ("divide", "modulo") for a in (7, -7)}
    monkeypatch.setattr(module, "_charges", {segment: {} for segment in module._charges})
    assert counts == {module.count("divide", 7, 3)[1] + DIVISION_INSTRUCTIONS}


def test_block_counts_equal_single_steps(module, vectors, monkeypatch):
    by_blocks = module.count("dot", *vectors, 300)
    monkeypatch.setenv("QEMU_SINGLESTEP", "1")  # Before QEMU 8.1.
    monkeypatch.setenv("QEMU_ONE_INSN_PER_TB", "1")
    monkeypatch.setattr(
        qemu_runner, "read_log", lambda lines, *_: [sum(line.startswith(b"Trace") for line in lines)]
    )
    assert module.count("dot", *vectors, 300) == by_blocks
    assert by_blocks[1] > 3000


@pytest.mark.parametrize("way", ["call", "count"])
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("poke", (bytearray(8), 8), "wrote byte 8 of argument 0, which has 8 bytes"),
        ("poke", (bytearray(8), -1), "wrote byte -1 of argument 0"),
        ("poke", (bytes(8), 2), "read-only"),
        ("poke", (bytearray(8), 100_000), "wild access at address 0x0?40"),
        ("peek", (0, 0), "wild access"),
        ("poke", (bytearray(8),), "wrong number of arguments"),
        ("divide", (1, 0), "divided by zero"),
        ("modulo", (1, 0), "divided by zero"),
        ("calls", (1,), "uses a global"),
        ("attribute", (1,), "calls the MicroPython runtime"),
    ],
)
def test_names_what_went_wrong(module, way, name, arguments, message):
    with pytest.raises(EmulationError, match=f"{name} on {module.architecture} .*{message}"):
        getattr(module, way)(name, *arguments)


def test_a_write_past_a_view_is_outside_although_its_base_goes_on(module):
    base = np.zeros(8, np.int16)
    with pytest.raises(EmulationError, match="byte 8 of argument 1"):
        module.call("step", base[4:], base[:4], 5)
    assert not base.any()


def test_only_xtensa_refuses_an_unaligned_word(module):
    view = np.arange(8, dtype=np.uint8)[2:]
    if module.architecture == "xtensawin":
        with pytest.raises(EmulationError, match="unaligned"):
            module.call("peek", view, 0)
    else:
        assert module.call("peek", view, 0) == 0x05040302


def test_refuses_a_view_with_gaps(module):
    with pytest.raises(ValueError, match="contiguous"):
        module.call("peek", np.zeros(8, np.int32)[::2], 0)


def test_stops_an_endless_loop(module, monkeypatch):
    monkeypatch.setattr(qemu_runner, "TIME_LIMIT_S", 0.2)
    with pytest.raises(EmulationError, match="did not return"):
        module.count("forever")


def test_says_how_to_get_qemu(module, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="apt install qemu-user"):
        module.call("divide", 1, 1)
