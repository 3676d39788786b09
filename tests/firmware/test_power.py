"""Radios start in turn, and boards find a transmit power that works."""

import json

import pytest

from espflock import api
from espflock.api import Where
from espflock.devices.network import SETTINGS_PATH
from espflock.errors import RunError
from espflock.sim.faults import Quirks
from tests.rig import Script, boards_with, name_of, reference_tokens, until, write

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")


def described(boards):
    found = {board["mac"]: board for board in api.discover(Where(ports=boards.ports))["boards"]}
    return [found[mac.hex(":")] for mac in boards.macs]


def powers(boards):
    return [each.tx_power_dbm for each in boards.statistics()]


def test_radios_start_in_turn():
    def every_fourth_turn(files):  # a busy PC starts its interpreters raggedly
        settings = json.loads(files[SETTINGS_PATH])
        return files | {SETTINGS_PATH: json.dumps(settings | {"turn": 4 * settings["turn"]}).encode()}

    quirks = dict.fromkeys(range(3), Quirks(weak_supply=True))
    with boards_with("3xesp32", dict.fromkeys(range(3), every_fourth_turn), quirks=quirks) as boards:
        assert [(each["reset"], each["power_dbm"]) for each in described(boards)] == [("power-on", 20)] * 3
        assert [each.resets for each in boards.statistics()] == [()] * 3


def test_a_board_that_browns_out_lowers_its_power_and_keeps_it():
    with boards_with("esp32", quirks={0: Quirks(brownout_above_dbm=12)}) as boards:
        report = api.doctor(Where(ports=boards.ports))
        assert (report["boards"][0]["reset"], report["boards"][0]["power_dbm"]) == ("brown-out", 11)
        assert not report["ok"]
        assert "hub" in report["findings"][0]["cure"]
        boards.reset(0, "power")
        assert [(each["reset"], each["power_dbm"]) for each in described(boards)] == [("power-on", 11)]
        assert boards.statistics()[0].resets == ("brownout", "brownout", "power")


def test_a_board_that_browns_out_at_every_power_says_so():
    with boards_with("esp32", quirks={0: Quirks(brownout_above_dbm=1)}) as boards:
        assert "browns out even at the lowest power" in described(boards)[0]["problem"]


def test_a_board_tries_the_hosts_limit_again_after_16_boots():
    def lowered(boots, limit=20):
        state = {"version": 1, "power": 8.5, "limit": limit, "cause": "brown-out", "boots": 1, "start": False}
        stored = {"/espflock/power.json": json.dumps(state).encode(), "/espflock/boots": b"%d" % boots}
        return lambda files: files | stored

    def damaged(files):
        return files | {"/espflock/power.json": b'{"vers'}

    changes = dict(enumerate([lowered(15), lowered(16), lowered(16, limit=11), damaged]))
    with boards_with("4xesp32", changes) as boards:
        assert [each["power_dbm"] for each in described(boards)] == [8.5, 20, 11, 20]


def test_other_resets_are_named_and_leave_the_power_alone():
    causes = {"power": "power-on", "hard": "hard", "watchdog": "watchdog", "soft": "soft"}
    with boards_with("4xesp32") as boards:
        described(boards)
        for index, cause in enumerate(causes):
            boards.reset(index, cause)
        assert [(each["reset"], each["power_dbm"]) for each in described(boards)] == [
            (name, 20) for name in causes.values()
        ]


@pytest.mark.parametrize("unheard", [(1,), (0, 1)], ids=["one", "both"])
def test_a_board_that_nobody_hears_cures_itself_without_a_cable(unheard):
    quirks = dict.fromkeys(unheard, Quirks(unheard_above_dbm=8.5))
    with api.virtual_boards("2xesp32", quirks=quirks) as boards:
        assert write(boards.ports[:1])["tokens"] == reference_tokens()
        expected = [8.5 if index in unheard else 20 for index in range(2)]
        until(lambda: powers(boards) == expected)
        boards.kill(0)  # so that only its flash can tell it
        boards.reset(1, "power")
        assert api.discover(Where(ports=boards.ports[1:]))["boards"][0]["power_dbm"] == 8.5


def test_a_brown_out_in_mid_run_is_named_and_lowers_the_power_until_it_is_restored():
    with boards_with("2xesp32") as boards:
        # Once it has its shard: before that, it may load after its boot and be done before a heartbeat.
        observer = Script()
        observer.text = lambda _: boards.reset(1, "brownout")
        with pytest.raises(RunError, match=rf"{name_of(boards, 1)}: it restarted \(brown-out\).* 15 dBm"):
            write(boards.ports, observer)
        boards.reset(1, "power")
        assert [each["power_dbm"] for each in described(boards)] == [20, 15]
        assert api.doctor(Where(ports=boards.ports), power=20)["findings"] == []
        boards.reset(1, "power")
        assert [each["power_dbm"] for each in described(boards)] == [20, 20]
