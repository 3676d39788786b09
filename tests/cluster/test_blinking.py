import pytest

from espflock.cluster.blinking import choose_pins
from espflock.cluster.board import Board
from espflock.devices.firmware import firmware_id
from espflock.devices.profiles import profiles
from espflock.errors import UserError


def wired(profile, **about):
    installed = {"profile": profile, "link": "uart", "firmware": firmware_id()}
    return Board(bytes(6), None, {"installed": installed, **about})


@pytest.mark.parametrize(
    "profile", ["esp32-psram", "esp32-s2-psram", "esp32-s3-psram", "esp32-c3", "esp32-c6"]
)
def test_the_usual_pins_pass_the_checks_that_the_wires_pins_fail(profile):
    for pin in choose_pins(wired(profile), None):
        assert choose_pins(wired(profile), pin) == [pin]
    for _, *pins in profiles()[profile].uarts:
        for pin in pins:
            with pytest.raises(UserError, match="for the wires"):
                choose_pins(wired(profile), pin)


def test_a_deployed_boards_pins_are_its_own():
    with pytest.raises(UserError, match="deployed"):
        choose_pins(wired("esp32", deployed={"model": "0"}), None)
