"""What broke for others with machine code and pins. Each test's docstring names the report."""

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.devices.firmware import cross_compile, sources
from espflock.devices.profiles import profiles
from espflock.errors import UserError
from espflock.sim.faults import Quirks
from espflock.sim.interpreter import find_interpreter
from tests.rig import boards_with, boot_py, name_of, reference_tokens, with_modules, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

SCARCE = {0: Quirks(scarce_executable_ram=True)}
# Before each call of a kernel, this collects, and then writes over what was freed.
CHURN = boot_py("""
    import gc
    from flock.kernels import language, products, vectors
    def churning(kernel):
        def call(*arguments):
            gc.collect()
            junk = None
            for size in (600, 300, 150, 70, 30) * 6:
                junk = junk, b"\\xa5" * size
            return kernel(*arguments)
        return call
    for module in (language, products, vectors):
        for name in dir(module):
            if type(getattr(module, name)).__name__ == "function":
                setattr(module, name, churning(getattr(module, name)))
""")


def test_report_09_a_board_whose_kernel_is_miscompiled_does_not_serve(tmp_path):
    """micropython/micropython#18821."""
    source = sources()["flock/kernels/vectors.py"].read_text()
    (tmp_path / "vectors.py").write_text(source.replace("best = i\n", "best = i + 1\n"))
    wrong = cross_compile(tmp_path / "vectors.py", find_interpreter().architecture)
    with (
        boards_with(
            "esp32-s3", {0: with_modules(lambda modules: modules | {"/kernels/vectors.mpy": wrong})}
        ) as boards,
        pytest.raises(UserError, match=f"{name_of(boards, 0)} cannot serve: .*wrong answers.*largest"),
    ):
        write(boards.ports)


def test_report_09_an_older_micropython_does_not_serve():
    older = boot_py("""
        import os
        now = os.uname()
        class Older:
            release, machine = "1.27.0-preview", now.machine
        os.uname = Older
    """)
    with (
        boards_with("esp32-s3", {0: older}) as boards,
        pytest.raises(UserError, match="0-preview is older"),
    ):
        write(boards.ports)


def test_report_10_kernels_are_imported_once_and_before_wifi():
    """micropython/micropython#16168."""
    with boards_with("esp32-s2-psram", quirks=SCARCE) as boards:
        assert write(boards.ports)["tokens"] == reference_tokens()
        assert write(boards.ports, tokens=5)["tokens"] == reference_tokens()[:5]
        assert not boards.statistics()[0].resets


def test_report_10_a_soft_reset_that_leaves_wifi_on_is_followed_by_a_hard_one():
    with boards_with("esp32-s2-psram", quirks=SCARCE) as boards:
        api.discover(Where(ports=boards.ports))
        with serial.Serial(boards.ports[0], timeout=10) as port:
            port.write(b"\x03")
            assert port.read_until(b">>> ").endswith(b">>> ")
        (board,) = api.discover(Where(ports=boards.ports))["boards"]
        assert board["problem"] is None
        assert boards.statistics()[0].resets == ("soft", "hard")


def test_report_11_collecting_and_churning_the_heap_changes_no_result(micropython, monkeypatch):
    """emlearn/emlearn-micropython#12."""
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython))
    with boards_with("esp32-s3", {0: CHURN}) as boards:
        result = write(boards.ports, tokens=4)
        assert not boards.statistics()[0].resets
    assert result["tokens"] == reference_tokens()[:4]


def test_report_12_every_profile_starts_its_uarts_on_safe_pins():
    """micropython/micropython#18544. A virtual UART refuses default pins, and unsafe ones."""
    boards = api.discover(Where(",".join(profiles()), link="uart"))["boards"]
    assert {board["profile"]: board["problem"] for board in boards} == dict.fromkeys(profiles())
