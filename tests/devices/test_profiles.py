import pytest

from espflock.devices.profiles import parse_boards, profiles
from espflock.errors import UserError


def test_a_spec_gives_one_profile_a_board():
    names = [profile.name for profile in parse_boards("2xesp32-s3, ESP32-C3,1 x esp32")]
    assert names == ["esp32-s3", "esp32-s3", "esp32-c3", "esp32"]


@pytest.mark.parametrize("spec", ["", "0xesp32", "2xesp33", "esp32,", "999999999xesp32", "20xesp32,20xesp32"])
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(UserError, match="esp32-s3"):
        parse_boards(spec)


def test_no_uart_uses_an_unsafe_pin():
    for profile in profiles().values():
        pins = [pin for _, *pair in profile.uarts for pin in pair]
        assert len(set(pins)) == len(pins) and not set(pins) & set(profile.unsafe_pins)
