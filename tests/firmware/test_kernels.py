"""Every kernel of each tier, as Xtensa and RV32 machine code under QEMU, against numpy."""

import functools
import json

import pytest

from espflock.bench.emulator import EmulatedModule
from espflock.devices.firmware import (
    BUILDS,
    LANGUAGE_CODE_BYTES,
    MACHINE_CODE_BYTES,
    NARROW_CODE_BYTES,
    sources,
)
from tests.firmware import kernel_cases, native_twins, twins
from tests.firmware.recording import by_module, copied
from tests.micropython import run_with_firmware

kernels = twins.emulated_kernels
NAMES = list(kernels("rv32imc"))  # found in the source, so a kernel without cases or a twin fails below


def outcome(function, arguments):
    arguments = copied(arguments)
    return function(*arguments) or 0, [a.hex() for a in arguments if not isinstance(a, int)]


def cases(name):
    found = list(getattr(kernel_cases, name)())
    assert len(found) >= 4
    return found


@pytest.mark.parametrize(("architecture", "tier"), BUILDS)
@pytest.mark.parametrize("name", NAMES)
def test_machine_code_equals_numpy(qemu, name, tier, architecture):
    emulated = functools.partial(kernels(architecture, tier)[name][1].call, name)
    twin = getattr(twins, name) if tier == "viper" else native_twins.twin_of(name)
    for number, arguments in enumerate(cases(name)):
        arguments = arguments if tier == "viper" else native_twins.adapted(name, arguments)
        assert outcome(emulated, arguments) == outcome(twin, arguments), f"case {number}"


def test_the_interpreters_equal_numpy(micropython, tmp_path):
    expected = []
    script = """
from binascii import unhexlify
from flock.kernels import language, narrow_weights, products, vectors
import json
def call(module, name, buffers, arguments):
    buffers = [bytearray(unhexlify(buffer)) for buffer in buffers]
    arguments = [buffers[a[0]] if isinstance(a, list) else a for a in arguments]
    result = getattr(globals()[module], name)(*arguments) or 0
    print((result, [a.hex() for a in arguments if isinstance(a, bytearray)]))
for line in open("cases"):
    call(*json.loads(line))
"""
    with open(tmp_path / "cases", "w") as file:
        for name in NAMES:
            for arguments in map(copied, cases(name)):
                ids = [id(a) for a in arguments]
                buffers = ["" if isinstance(a, int) else a.hex() for a in arguments]
                places = [a if isinstance(a, int) else [ids.index(id(a))] for a in arguments]
                print(json.dumps([kernels("rv32imc")[name][0], name, buffers, places]), file=file)
                expected.append(str(outcome(getattr(twins, name), arguments)))
    assert run_with_firmware(micropython, tmp_path, script).splitlines() == expected


def test_stages_and_the_boot_check_hold_no_viper():
    """There, it would escape these tests; and machine code is never freed."""
    plain = [path for name, path in sources().items() if name.startswith(("flock/stages/", "flock/selftest"))]
    assert len(plain) > 1
    assert not any("@micropython." in path.read_text() for path in plain)


def boot_check(function_named):
    with twins.firmware_with(by_module(kernels("rv32imc"), function_named)):
        from flock import selftest

        selftest.run_steps = lambda: True  # which needs a board's addresses
        return selftest.failures()


def test_the_boot_checks_answers_are_those_of_numpy():
    assert boot_check(lambda name: getattr(twins, name)) == []


@pytest.mark.parametrize(("architecture", "tier"), BUILDS)
def test_the_boot_check_passes_on_the_chips_code(qemu, tier, architecture):
    def emulated(name):
        def call(*arguments):
            views = [a if isinstance(a, int) else memoryview(a).cast("B") for a in arguments]
            return kernels(architecture, tier)[name][1].call(name, *views)

        return call

    assert boot_check(emulated) == []


@pytest.mark.parametrize("broken", NAMES)
def test_the_boot_check_names_a_kernel_that_is_wrong(broken):
    def off_by_one(*arguments):
        return (getattr(twins, broken)(*arguments) or 0) + 1

    assert boot_check(lambda name: off_by_one if name == broken else getattr(twins, name)) == [broken]


@pytest.mark.parametrize(("architecture", "tier"), BUILDS)
def test_machine_code_is_as_small_as_the_planner_takes_it_to_be(tier, architecture):
    modules = {module for _, module in kernels(architecture, tier).values()}
    modules.add(EmulatedModule(sources()["flock/kernels/sequencer.py"], architecture, tier))
    allowed = MACHINE_CODE_BYTES[architecture][tier]
    late = NARROW_CODE_BYTES[architecture][tier]
    assert allowed - 300 < sum(module.code_bytes for module in modules) <= allowed
    assert allowed - late <= (20_000 if tier == "viper" else 16_000)
    assert late <= kernels(architecture, tier)["decode"][1].code_bytes < late + 100
    spared = LANGUAGE_CODE_BYTES[architecture][tier]
    assert spared <= kernels(architecture, tier)["swiglu"][1].code_bytes < spared + 300
