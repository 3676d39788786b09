import pytest

from espflock.errors import UserError
from espflock.sim.faults import Faults, parse_faults


def test_shares_are_parsed():
    assert parse_faults("loss=0.2, corrupt = 0.02,") == Faults(loss=0.2, corrupt=0.02)
    assert parse_faults("") == Faults()


@pytest.mark.parametrize("spec", ["loss", "loss=", "loss=20%", "loss=1.5", "loss=-1", "corrupt=nan"])
def test_a_bad_share_is_refused(spec):
    with pytest.raises(UserError, match="from 0 to 1"):
        parse_faults(spec)


def test_an_unknown_kind_is_refused():
    with pytest.raises(UserError, match=r"no fault 'rain'.*loss, corrupt"):
        parse_faults("rain=0.1")
