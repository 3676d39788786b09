"""How a board chooses its kernels. The PC's viper code stands in the faster tiers' folders."""

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.connection import connect
from espflock.devices.firmware import TIER_MARKER, cross_compile, sources, tier_of
from espflock.devices.profiles import profiles
from espflock.progress import Observer
from espflock.sim.interpreter import find_interpreter
from tests.rig import MODEL, boards_with, boot_py, reference_tokens, until, with_modules, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

STOPPED = "the board stopped while it checked the native kernels"
BOTH = ("native", "vector")
CRASH = "source = ptr32(8); source[0] = 0"


@pytest.fixture
def native(tmp_path):
    """A change to a board's files: faster tiers. In the `spoiled`, `line` ends the kernel `largest`."""

    def change(line="pass", marker=None, ending="", tiers=("native",), spoiled=("native",), others=()):
        def with_native(modules):
            source = sources()["flock/kernels/vectors.py"].read_text()
            (tmp_path / "v.py").write_text(
                source.replace("    return best", f"    {line}\n    return best") + ending
            )
            kernels = {path: data for path, data in modules.items() if path.startswith("/kernels/")}
            added = {f"/{tier}{path}": data for tier in tiers for path, data in kernels.items()}
            changed = cross_compile(tmp_path / "v.py", find_interpreter().architecture)
            added |= dict(others)
            return modules | added | {f"/{tier}/kernels/vectors.mpy": changed for tier in spoiled}

        return lambda files: with_modules(with_native)(files) | ({TIER_MARKER: marker} if marker else {})

    return change


def tiers(boards):
    with connect(Where(ports=boards.ports), Observer()) as (_, found):
        about = {board.mac: board.about for board in found}
    assert not any(each["failed_kernels"] for each in about.values())
    return [(about[mac]["tier"], about[mac]["tier_note"]) for mac in boards.macs]


def restart(boards, cause, resets):
    boards.reset(0, cause)
    until(lambda: len(boards.statistics()[0].resets) >= resets)


def test_each_chip_runs_the_tier_that_the_planner_expects(native):
    for radio in (True, False):  # one chip without a radio would bring all onto wires
        kinds = {name: profile for name, profile in profiles().items() if profile.radio == radio}
        with boards_with(",".join(kinds), dict.fromkeys(range(len(kinds)), native(tiers=BOTH))) as boards:
            assert tiers(boards) == [(tier_of(profile), None) for profile in kinds.values()]


@pytest.mark.parametrize(
    ("machine", "tier"),
    [
        ("LOLIN_S2_MINI with ESP32-S2FN4R2", "viper"),
        ("CoreS2 with ESP32S3", "vector"),
        ("S3 with ESP32", "native"),
    ],
)
def test_the_chips_name_decides_however_its_maker_spells_it(native, machine, tier):
    named = boot_py(f"""
        import os
        class Named:
            release, machine = os.uname().release, {machine!r}
        os.uname = Named
    """)
    with boards_with("esp32-s3", {0: lambda files: named(native(tiers=BOTH)(files))}) as boards:
        assert tiers(boards) == [(tier, None)]


def test_a_board_that_passes_serves_and_leaves_no_marker(native):
    with boards_with("esp32-s3", {0: native()}) as boards:
        assert write(boards.ports)["tokens"] == reference_tokens()
        restart(boards, "panic", 1)
        assert tiers(boards) == [("native", None)]


def test_a_virtual_board_has_only_viper():
    with boards_with("esp32-s3") as boards:
        assert tiers(boards) == [("viper", None)]


def test_a_crash_brings_viper_and_three_end_the_tries(native):
    with boards_with("esp32-s3", {0: native(CRASH)}) as boards:
        assert tiers(boards) == [("viper", STOPPED)]
        assert write(boards.ports)["tokens"] == reference_tokens()
        for resets in (3, 5, 6):
            restart(boards, "power", resets)
            assert tiers(boards) == [("viper", STOPPED)]
        assert boards.statistics()[0].resets == ("panic", "power") * 3


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ({"line": "best += 1"}, "native kernels gave wrong answers: largest"),
        ({"ending": "raise ValueError(7)\n"}, "the native kernels raised ValueError(7,)"),
    ],
)
def test_a_failed_check_brings_viper_for_good(native, fault, note):
    with boards_with("esp32-s3", {0: native(**fault)}) as boards:
        assert tiers(boards) == [("viper", note)]
        restart(boards, "power", 2)
        assert write(boards.ports)["tokens"] == reference_tokens()
        assert tiers(boards) == [("viper", note)]
        assert boards.statistics()[0].resets == ("hard", "power")


@pytest.mark.parametrize(
    ("line", "spoiled", "tier", "note", "resets"),
    [
        ("best += 1", ["vector"], "native", "vector kernels gave wrong answers: largest", ("hard",)),
        (CRASH, ["vector"], "native", STOPPED.replace("native", "vector"), ("panic",)),
        (CRASH, BOTH, "viper", f"{STOPPED.replace('native', 'vector')}, and {STOPPED}", ("panic", "panic")),
    ],
)
def test_an_s3_falls_back_a_tier_at_a_time(native, line, spoiled, tier, note, resets):
    with boards_with("esp32-s3", {0: native(line, tiers=BOTH, spoiled=spoiled)}) as boards:
        assert tiers(boards) == [(tier, note)]
        assert boards.statistics()[0].resets == resets
        assert write(boards.ports)["tokens"] == reference_tokens()
        restart(boards, "panic", len(resets) + 1)
        assert tiers(boards) == [(tier, note)]


def test_two_power_cuts_during_the_check_cost_nothing(native):
    with boards_with("esp32-s3", {0: native(marker=b"..")}) as boards:
        assert tiers(boards) == [("native", None)]
        restart(boards, "hard", 1)
        assert tiers(boards) == [("native", None)]


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ImportError"])  # as an import's search reports it
def test_ctrl_c_during_the_check_costs_nothing(native, error):
    once = f"import machine\nif machine.reset_cause() == machine.PWRON_RESET:\n    raise {error}\n"
    with boards_with("esp32-s3", {0: native(ending=once)}) as boards:
        assert tiers(boards) == [("native", None)]  # the host finds it at the REPL, and restarts it
        assert boards.statistics()[0].resets


def test_the_kernel_of_narrow_weights_comes_late_from_the_same_tier_and_is_checked(native, tmp_path):
    source = sources()["flock/kernels/narrow_weights.py"].read_text()
    (tmp_path / "wrong.py").write_text(source.replace("out[7]", "out[6]"))
    wrong = cross_compile(tmp_path / "wrong.py", find_interpreter().architecture)
    with boards_with(
        "esp32-psram", {0: native(others={"/native/kernels/narrow_weights.mpy": wrong})}
    ) as boards:
        assert tiers(boards) == [("native", None)]
        texts = [
            api.generate(MODEL, where=where, tokens=4, bits=4)["tokens"]
            for where in (Where(ports=boards.ports), Where(reference=True))
        ]
        assert texts[0] == texts[1]
        assert tiers(boards) == [("viper", "native kernels gave wrong answers: decode")]
