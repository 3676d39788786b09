"""Links find the fastest rate that they carry."""

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.arrangement import BaudRate, survey
from espflock.cluster.connection import connect
from espflock.demo import SHIP_LOG
from espflock.progress import Observer
from espflock.sim.faults import Quirks

RING = Where("3xesp32-s3", link="uart")


@pytest.mark.parametrize(("highest", "found"), [(None, 2_000_000), (1_000_000, 921_600)])
def test_wires_take_the_fastest_clean_rate_behind_one_port(highest, found):
    with (
        api.virtual_boards(RING, quirks={2: Quirks(highest_baud=highest)}) as running,
        connect(Where(ports=running.ports[:1]), Observer()) as (cluster, boards),
    ):
        assert survey(cluster, boards).link.baud == found
        cluster.boards = boards
        assert len(cluster.call_all("statistics")) == 3


def test_wires_slow_down_when_they_begin_to_damage_frames(monkeypatch, tmp_path):
    monkeypatch.setattr(BaudRate, "_worst_loss", lambda _: 0)  # they were clean when tried
    notes = []

    class StopAtNote(Observer):
        def note(self, text):
            notes.append(text)
            raise KeyboardInterrupt

    where = Where("2xesp32-c3", link="uart", faults="corrupt=0.3")
    with pytest.raises(KeyboardInterrupt):
        api.train("fables-mini", SHIP_LOG, where=where, runs=tmp_path, context=128, observer=StopAtNote())
    assert notes[0] == "The wires damage frames, so they slow down to 921,600 baud."
