import pytest

from espflock.errors import UserError
from espflock.sim.faults import Faults, Mishap, parse_faults


def test_shares_are_parsed():
    assert parse_faults("loss=0.2, corrupt = 0.02,") == Faults(loss=0.2, corrupt=0.02)
    assert parse_faults("") == Faults()


@pytest.mark.parametrize("spec", ["loss", "loss=", "loss=20%", "loss=1.5", "loss=-1", "corrupt=nan"])
def test_a_bad_share_is_refused(spec):
    with pytest.raises(UserError, match="from 0 to 1"):
        parse_faults(spec)


def test_mishaps_are_parsed_and_may_repeat():
    faults = parse_faults("kill=2@500,kill=3,slow=1x10@7:2.5,partition=4+0@9:3,usb=1,seed=7,delay=20")
    assert (faults.usb, faults.seed, faults.delay) == (1, 7, 20)
    assert faults.mishaps == (
        Mishap("kill=2@500", "kill", (2,), 500),
        Mishap("kill=3", "kill", (3,), 0),
        Mishap("slow=1x10@7:2.5", "slow", (1,), 7, 2.5, 10),
        Mishap("partition=4+0@9:3", "partition", (0, 4), 9, 3),
    )


@pytest.mark.parametrize(
    "spec, message",
    [
        ("kill", "as in kill=2@500"),
        ("kill=-1@5", "as in kill=2@500"),
        ("kill=1@5:3", "as in kill=2@500"),
        ("reboot=1x2@5", "as in reboot=2@500"),
        ("unplug=0@soon", "seconds that it lasts"),
        ("slow=1x1", "from 2 to 50"),
        ("delay=20ms", "milliseconds from 0"),
        ("seed=1.5", "a whole number"),
        ("usb=0", "from 1 to 32"),
        ("usb=4", "more boards than the 3"),
        ("kill=1+3@5", "no board 3"),
        ("usb=1,unplug=1@5", "no cable"),
        ("partition=0+1+2@5", "other side"),
    ],
)
def test_a_bad_fault_is_refused(spec, message):
    with pytest.raises(UserError, match=message):
        parse_faults(spec).check(boards=3)


def test_an_unknown_kind_is_refused():
    with pytest.raises(UserError, match=r"no fault 'rain'.*loss, corrupt"):
        parse_faults("rain=0.1")
