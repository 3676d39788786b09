"""How rounds look for boards again."""

from unittest import mock

from espflock.cluster.where import Where
from espflock.modes.federated.clients import ClientSupervisor


def test_a_board_that_was_heard_from_the_start_is_expected_once():
    """A search that expects more boards than there are waits until its patience ends."""
    serving = mock.Mock(mac=b"serving", deployed=None)
    cluster = mock.MagicMock(now=0, unavailable=set(), heard_through={b"serving": None, b"too small": None})
    rounds = ClientSupervisor(cluster, [serving], mock.Mock(), ({}, {}), mock.Mock(roles={}), False, Where())
    with (
        mock.patch.object(rounds, "load"),
        mock.patch.object(rounds, "_regroup", lambda: searches.append(rounds.expected)),
    ):
        searches = []
        rounds._refresh()
        assert searches == []
        rounds._refresh()
    assert searches == [2]
