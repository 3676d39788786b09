import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli.output import tally_text
from espflock.cluster.statistics import Statistics
from espflock.demo import SHIP_LOG

MAC = b"abcdef"


def beat(boots, count):
    names = ("frames_sent", "bytes_sent", "frames_received", "bytes_received", "resends", "damaged")
    return SimpleNamespace(mac=MAC, boots=boots, load=51, free=9, tokens=count, **dict.fromkeys(names, count))


def test_totals_outlast_a_restart_and_a_wrap():
    statistics = Statistics()
    for boots, count in [(1, 100), (1, 130), (2, 200), (2, 205), (2, 4)]:
        statistics.hear(beat(boots, count))
    assert statistics.links([])[0]["bytes_sent"] == 30 + 200 + 5 + 4


@pytest.mark.parametrize(("sampling", "kept"), [(True, 1024), (False, 0)])
def test_samples_are_bounded_and_can_be_turned_off(sampling, kept):
    statistics = Statistics()
    statistics.sampling = sampling
    for now in range(0, 3_000_000, 250):
        statistics.sample(now, [beat(1, now)])
    assert len(statistics.samples) == kept


def test_a_run_records_what_the_simulator_saw(tmp_path):
    with api.virtual_boards(Where("2xesp32", faults="corrupt=0.02")) as boards:
        result = api.train(
            "fables-mini", SHIP_LOG, where=Where(ports=boards.ports), tokens=1500, runs=tmp_path
        )
        seen = dict(zip((mac.hex(":") for mac in boards.macs), boards.statistics(), strict=True))
    between = [row for row in result["links"] if row["link"] == "boards"]
    for row in between:  # the last heartbeat may be half a second old
        assert 0.6 < row["frames_sent"] / seen[row["at"]].radio_frames_sent <= 1
        assert row["resends"] > 0 and row["damaged"] > 0
    assert len(between) == 2
    assert all(row["bytes_sent"] > 10_000 for row in result["links"] if row["link"] == "console")
    assert "Between boards: " in tally_text(result) and "Errors" not in tally_text(result)
    samples = Path(result["run"], "samples.jsonl").read_text().splitlines()
    assert set(json.loads(samples[-1])["boards"]) == set(seen)
