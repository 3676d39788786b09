"""`flash`, `deploy` and `pull` on boards that take long to start."""

import pytest

from espflock import api
from espflock.api import Where
from espflock.devices.flashing import repl, target
from espflock.devices.flashing.ownership import DEPLOYED
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named
from espflock.progress import Observer
from espflock.sim.faults import Quirks
from tests.desk import files_on, slow_boot
from tests.rig import boards_with

pytest_plugins = ["tests.desk"]

SLOWEST_S = 15


def outcomes(result):
    return [board["error"] or board["status"] for board in result["boards"]]


@pytest.mark.long
def test_flash_waits_for_a_board_in_mid_boot_and_for_a_late_heartbeat(desk):
    booting = slow_boot(SLOWEST_S, after="machine.reset_cause() == machine.PWRON_RESET")
    boards = desk.virtual("2xesp32", [booting, slow_boot(SLOWEST_S)])
    assert outcomes(api.flash(boards.ports)) == ["ready", "ready"]


def deploy_writer(boards, **options):
    return api.deploy("fables", context=16, where=Where(ports=boards.ports), **options)


@pytest.mark.long
def test_a_writers_lead_may_boot_slowly_and_pull_waits_for_it(desk):
    with boards_with("3xesp32-c6", {0: lambda files: files | slow_boot(SLOWEST_S)}) as boards:
        assert set(outcomes(deploy_writer(boards))) == {"deployed"}
        assert boards.statistics()[0].resets.count("hard") <= 1
        assert outcomes(api.pull(where=Where(ports=boards.ports[:1]))) == ["pulled"]


def test_a_soft_reset_may_be_slow_too(desk, impatient, monkeypatch):
    monkeypatch.setattr(repl, "_BOOT_PY_S", 0.1)
    monkeypatch.setattr(repl, "_SILENCE_S", 0.7)
    [port] = desk.virtual(
        "esp32", [slow_boot(1.5, after="machine.reset_cause() == machine.SOFT_RESET")]
    ).ports
    board = Target(port_named(port), "mpremote", lambda *_: None)
    assert board.greet()
    board.release()


def test_a_writer_goes_no_further_than_a_board_that_fails(desk):
    class PullTheCable(Observer):
        def phase(self, name, *_):
            if name == "Uploading":
                boards.reset(0, "power")

    with boards_with("3xesp32-c6") as boards:
        lead, *followers = outcomes(deploy_writer(boards, observer=PullTheCable()))
        assert lead not in ("deployed", "skipped") and set(followers) == {"skipped"}
        assert DEPLOYED not in files_on(boards.ports[1])


@pytest.mark.timeout(60)
def test_only_a_chip_that_says_it_has_no_program_is_sent_to_flash(desk, impatient, monkeypatch):
    monkeypatch.setattr(target, "BOOT_S", 3600)  # which a blank chip is spared
    [blank] = outcomes(api.pull(where=Where(ports=[desk.whole_board("esp32c3").port])))
    assert "`espflock flash`" in blank
    monkeypatch.setattr(target, "BOOT_S", 0.5)
    boards = desk.virtual("esp32", quirks={0: Quirks(never_answers=True)})
    [silent] = outcomes(api.pull(where=Where(ports=boards.ports)))
    assert "RESET" in silent and "espflock flash" not in silent
