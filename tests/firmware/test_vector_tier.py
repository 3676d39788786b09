"""The vector tier's kernels, through the model of the unit: at every alignment, and in the boot check."""

import ast
import itertools
import re

import numpy as np
import pytest

from espflock.bench import qemu as qemu_runner
from espflock.bench.program import Call, Pointer
from espflock.bench.replay import Replayer
from espflock.devices.firmware import sources
from espflock.devices.native import viper_definitions
from espflock.devices.native.function import ELEMENT_BYTES
from tests.firmware import kernel_cases, native_twins, twins, vector_cases
from tests.firmware.recording import copied
from tests.firmware.test_kernels import boot_check

pytestmark = pytest.mark.usefixtures("qemu")
GUARD = b"\xa5"  # The model refuses to load a block of these.
TYPES = {
    definition.name: [ast.unparse(each.annotation or each) for each in definition.args.args]
    for name, source in sources().items()
    if name.startswith("flock/kernels/")
    for definition in viper_definitions(source.read_bytes())
}
WITH_VECTORS = [name for name in TYPES if hasattr(vector_cases, name)]


@pytest.fixture(scope="module")
def program():
    return Replayer("xtensawin", "vector")


def alignments(name, arguments):
    """By a buffer's identity: each that its type allows for one buffer, and then for all at once."""
    sizes = {}
    for each, kind in zip(arguments, TYPES[name], strict=True):
        if not isinstance(each, int):
            sizes[id(each)] = max(ELEMENT_BYTES[kind], sizes.get(id(each), 0))
    yield from ({key: offset} for key, size in sizes.items() for offset in range(size, 16, size))
    yield from (dict.fromkeys(sizes, offset) for offset in range(0, 16, 4))


@pytest.mark.parametrize("name", WITH_VECTORS)
def test_every_alignment_gives_numpys_bits(program, name):
    before, after, calls, results, numbers = bytearray(), bytearray(), [], [], []
    for number, case in enumerate(
        itertools.chain(getattr(kernel_cases, name)(), getattr(vector_cases, name)())
    ):
        given, changed = (copied(native_twins.adapted(name, case)) for _ in range(2))
        result = native_twins.twin_of(name)(*changed) or 0
        for offsets in alignments(name, given):
            places = {}
            for buffer, outcome in zip(given, changed, strict=True):
                if not isinstance(buffer, int) and id(buffer) not in places:
                    gap = GUARD * (-len(before) % 16 + 32 + offsets.get(id(buffer), 0))
                    places[id(buffer)] = Pointer(len(before) + len(gap))
                    before += gap + buffer
                    after += gap + outcome
            calls.append(Call(name, tuple(places.get(id(each), each) for each in given)))
            results.append(result)
            numbers.append((len(before), number, list(offsets.values())))
    returned, memory, _ = program.run(calls, np.frombuffer(before + GUARD * 48, np.uint8), counted=False)
    wrong = np.flatnonzero(memory != np.frombuffer(after + GUARD * 48, np.uint8))
    assert not wrong.size, next(each[1:] for each in numbers if each[0] + 32 > wrong[0])
    assert returned == results


def test_no_other_kernel_uses_the_vector_unit():
    vector = twins.emulated_kernels("xtensawin", "vector")
    for name, (_, module) in vector.items():
        start = module.kernels[name][0]
        end = min((at for at, _ in module.kernels.values() if at > start), default=2**32)
        assert any(start <= at < end for at in module.vector_addresses) == (name in WITH_VECTORS), name


def test_the_boot_check_reaches_every_vector_instruction(monkeypatch):
    kernels, listed = twins.emulated_kernels("xtensawin", "vector"), set()

    def read_log(lines, *_):
        listed.update(int(found[0], 16) for line in lines if (found := re.match(rb"0x\w+", line)))
        return [0]

    def emulated(name):
        def call(*arguments):
            views = [a if isinstance(a, int) else memoryview(a).cast("B") for a in arguments]
            listed.clear()
            result = module.count(name, *views)[0]
            reached.setdefault(module, set()).update(listed)
            return result

        module = kernels[name][1]
        return call if name in WITH_VECTORS else lambda *arguments: getattr(twins, name)(*arguments)

    reached = {}
    monkeypatch.setattr(qemu_runner, "read_log", read_log)
    assert boot_check(emulated) == []
    for name in WITH_VECTORS:
        module = kernels[name][1]
        start = module.kernels[name][0]
        end = min((at for at, _ in module.kernels.values() if at > start), default=2**32)
        wanted = {at for at in module.vector_addresses if start <= at < end}
        assert sorted(at - start for at in wanted - reached[module]) == [], name
