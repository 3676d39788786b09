"""The encodings of the S3's vector instructions, and the model that executes them."""

import itertools

import capstone
import numpy as np
import pytest

from espflock.bench import detours, vector_model
from espflock.bench.program import Call, Pointer, Program
from espflock.bench.qemu import EmulationError
from espflock.devices.firmware import compile_tier, sources
from espflock.devices.native import mpyfile, pie
from espflock.devices.native import xtensa as xt
from espflock.devices.native.vector_function import A, B, VectorFunction
from espflock.errors import RunError

ENCODINGS = {
    each.name: each
    for each in (*vars(pie).values(), *pie.STORE_QACC, *pie.LOAD_QACC)
    if isinstance(each, pie.Encoding)
}
DISASSEMBLER = capstone.Cs(capstone.CS_ARCH_XTENSA, capstone.CS_MODE_XTENSA_ESP32S3)


def disassembled(code):
    [instruction] = DISASSEMBLER.disasm(code, 0)
    assert instruction.size == len(code)
    return instruction.mnemonic, [each.strip() for each in instruction.op_str.split(",") if each]


def samples(encoding):
    """Each bit of each operand by itself, and then all of them."""

    def value(field, number):
        is_negative = field.unit and len(field.bits) != 7 and number >> len(field.bits) - 1
        return (number - (is_negative << len(field.bits))) * (field.unit or 1)

    fields = encoding.fields[:2] if encoding is pie.srcmb else encoding.fields  # its last is always 0
    rest = [0] * (len(encoding.fields) - len(fields))
    for index, field in enumerate(fields):
        for bit in range(len(field.bits)):
            yield [value(field, 1 << bit) * (at == index) for at in range(len(fields))] + rest
    yield [value(field, (1 << len(field.bits)) - 1) for field in fields] + rest


def kind_of(field):
    """What the assembler writes before such an operand, unless it is a number."""
    return "" if field.unit else {3: "q", 4: "a"}.get(len(field.bits), "")


@pytest.mark.parametrize("name", ENCODINGS)
def test_capstone_reads_each_encoding_as_intended(name):
    encoding = ENCODINGS[name]
    kinds = [kind_of(field) for field in encoding.fields]
    if "vsmulas" in name:
        kinds[-1] = ""  # a lane
    for operands in samples(encoding):
        mnemonic, texts = disassembled(encoding(*operands))
        assert mnemonic == name
        assert [int(text.removeprefix(kind), 0) for text, kind in zip(texts, kinds, strict=True)] == operands


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (xt.nsau(3, 12), "nsau a3 a12"),
        (xt.abs_(3, 12), "abs a3 a12"),
        (xt.src(3, 12, 5), "src a3 a12 a5"),
        (xt.ssai(24), "ssai 0x18"),
        (xt.AGAINST_CONSTANT["<"](9, 8, 20), "blti a9 8 . +20"),
    ],
)
def test_capstone_reads_the_ordinary_instructions_around_them(code, text):
    mnemonic, operands = disassembled(code)
    assert " ".join([mnemonic, *operands]).replace("0x14", "20") == text


def test_an_operand_that_does_not_fit_is_refused():
    for operands in ((8, 2, 0), (0, 16, 0), (0, 2, 8), (0, 2, 2048)):
        with pytest.raises(ValueError, match="does not fit"):
            pie.vld(*operands)


def test_the_model_knows_the_same_instructions_and_tells_their_operands_apart():
    assert vector_model.INSTRUCTIONS.keys() == ENCODINGS.keys()
    for name, encoding in ENCODINGS.items():
        for operands in samples(encoding):
            decoded = vector_model.decode(encoding(*operands))
            in_units = [
                each // (field.unit or 1) for each, field in zip(operands, encoding.fields, strict=True)
            ]
            assert decoded.name == name
            assert sorted(filter(None, decoded.operands.values())) == sorted(filter(None, in_units))


@pytest.mark.parametrize("tier", ["native", "vector"])
def test_capstone_and_the_model_find_the_same_vector_instructions_in_the_kernels(tier):
    files = [source for name, source in sources().items() if name.startswith("flock/kernels/")]
    modules = [mpyfile.read_module(compile_tier(source, "xtensawin", tier)) for source in files]
    found = set()
    for code in itertools.chain(*(module.viper_code for module in modules)):
        for _, instruction in detours.instructions(code):
            name = next((each.mnemonic for each in DISASSEMBLER.disasm(instruction, 0)), "")
            decoded = vector_model.decode(instruction)
            assert (decoded and decoded.name) == (name if name.startswith(("ee.", "rur", "wur")) else None)
            found |= {name} if decoded else set()
    assert found == (ENCODINGS.keys() if tier == "vector" else set())  # so the model is no larger than needed


def run(steps, *words, offset=0):
    """Loads A and B from the words, takes the steps, and gives the words of A and the count."""
    f = VectorFunction(["ptr32", "ptr32"], False, 0)
    source, out = f.parameters
    f.load_wide(source)
    steps(f, out)
    f.q(pie.vst, A, out, 0)
    program = Program("xtensawin")
    program.add_code({"f": f.machine_code()}, [mpyfile.Opaque.FUNCTION_TABLE], "vector")
    memory = np.array([0] * 8 + list(np.resize(words, 12)), np.int64).astype("<i4").view(np.uint8)
    _, after, [count] = program.run([Call("f", (Pointer(32 + offset), Pointer(0)))], memory)
    return after.view("<i4")[:4].tolist(), count


def repeated(times, *instruction):
    def steps(f, _):
        f.q(pie.zero_qacc)
        f.q(pie.zero_accx)
        with f.repeat(f.held(times)):
            f.q(*instruction)

    return steps


def shifted(encoding, amount):
    return lambda f, _: (f.emit(xt.ssr, f.held(amount)), f.q(encoding, A, A))


def taken(shift):
    return lambda f, out: (repeated(1, pie.vmulas, A, B)(f, out), f.q(pie.srcmb, A, f.held(shift), 0))


@pytest.mark.parametrize(
    ("steps", "word", "beyond"),
    [
        (repeated(1, pie.vadds_16, A, A, B), 0x3FFF, 0x4000),
        (repeated(1, pie.vadds_16, A, A, B), 0xC000, 0xBFFF),
        (repeated(1, pie.vadds_32, A, A, B), 2**30 - 1, 2**30),
        (repeated(1, pie.vadds_32, A, A, B), -(2**30), -(2**30) - 1),
        (repeated(512, pie.vmulas, A, B), 0x7FFF, 0x8000),
        (repeated(512, pie.vsmulas, A, B, 0), 0x7FFF, 0x8000),
        (repeated(128, pie.dot, A, B), 0x7FFF, 0x8000),
        (shifted(pie.vsl_32, 4), 2**27 - 1, 2**27),
        (shifted(pie.vsl_32, 4), -(2**27), -(2**27) - 1),
        (taken(0), 181, 182),
        (taken(15), 0x7FFF, 0x8000),
    ],
)
def test_the_model_refuses_saturation(qemu, steps, word, beyond):
    run(steps, word)
    with pytest.raises(EmulationError, match="made the vector unit saturate"):
        run(steps, beyond)


@pytest.mark.parametrize(
    ("encoding", "offset"),
    [
        (pie.vld, 8),
        (pie.vst, 4),
        (pie.vldbc_16, 1),
        (pie.vldbc_32, 2),
        *zip(pie.STORE_QACC + pie.LOAD_QACC, [4, 2] * 4, strict=True),
    ],
)
def test_the_model_refuses_a_misaligned_address(qemu, encoding, offset):
    def access(offset):
        return lambda f, out: f.q(encoding, *[B] * (len(encoding.fields) - 2), f.variable(out + offset), 0)

    run(access(16), 1)
    with pytest.raises(EmulationError, match="misaligned address"):
        run(access(offset), 1)


def test_the_model_refuses_a_load_from_between_buffers(qemu):
    with pytest.raises(EmulationError, match="outside its buffers"):
        run(lambda *_: None, 0xA5A5A5A5)


def test_the_model_refuses_a_shift_on_which_emulators_and_chips_differ(qemu):
    with pytest.raises(EmulationError, match="further than is defined"):
        run(lambda f, _: (f.emit(xt.ssl, f.held(0)), f.q(pie.vsr_32, A, A)), 1)


def test_a_loop_that_begins_across_a_word_is_refused():
    code = xt.loopnez(xt.A2, 6) + xt.sub(xt.A3, xt.A3, xt.A4)
    with pytest.raises(RunError, match="crosses a word"):
        Program("xtensawin").add_code({"f": code}, tier="native")


def test_the_model_shifts_in_neither_zeros_nor_signs(qemu):
    [positive, negative, *_], _ = run(shifted(pie.vsr_32, 8), 0x123400, -0x123400)
    assert [positive & 0xFFFFFF, negative & 0xFFFFFF] == [0x1234, -0x1234 & 0xFFFFFF]
    assert {positive >> 24, negative >> 24}.isdisjoint({0, -1})


def test_a_vector_instruction_counts_once_and_is_charged_more(qemu):
    (few, once), (many, often) = (run(repeated(times, pie.vadds_32, A, A, B), 1) for times in (1, 131))
    assert (few, many) == ([2] * 4, [132] * 4)
    assert (once.vector, often.vector, often - once) == (6, 136, 130)
    assert often.charged - once.charged == pytest.approx(130 * 1.6 / 1.3)
