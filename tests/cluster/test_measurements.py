import json

import numpy as np
import pytest

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule
from espflock.cluster import checkup, findings, measurements
from espflock.cluster.board import Board
from espflock.cluster.connection import connect
from espflock.cluster.links import Radio, Traffic
from espflock.cluster.measurements import Measurement
from espflock.cluster.where import Where
from espflock.devices.firmware import sources
from espflock.devices.profiles import profile as profile_named
from espflock.devices.speeds import Slowness
from espflock.models.kernel_costs import Call, instructions
from espflock.progress import Observer


@pytest.fixture(autouse=True)
def stored_file(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path))
    return tmp_path / "measurements.json"


def chips(count, profile="esp32-s3", link="espnow"):
    about = {"architecture": 10, "capacity": 90_000, "installed": {"profile": profile, "link": link}}
    about["tier"] = "viper"
    return [Board(bytes([index] * 6), None, about) for index in range(count)]


def measured(slowness, **losses):
    return Measurement(
        "esp32-s3", "espnow", 90_000, 2_000_000, {"instructions": slowness, "flash": 3}, losses
    )


def test_noise_does_not_set_boards_apart_and_a_slow_board_stays_slow():
    boards = chips(5)
    figures = (1.38, 1.41, 1.43, 2.6)  # the last board was not measured
    measurements.store({board.key: measured(each) for board, each in zip(boards, figures, strict=False)})
    offers = measurements.offers(boards, measurements.of_boards(boards))
    assert [offer.slowness for offer in offers] == [Slowness(x, flash=3) for x in (1.4, 1.4, 1.4, 2.6, 1.4)]
    usual = measurements.typical(profile_named("esp32-s3"), "espnow", measurements.load())
    assert (usual.slowness, usual.filesystem) == (Slowness(1.4, flash=3), 2_000_000)
    kernels = {
        board: checkup.Timings({}, 1, checkup.Timing(each, 1))
        for board, each in zip(boards, figures, strict=False)
    }
    assert [finding.subject for finding in findings.of_speeds(kernels)] == [boards[3].key]


def test_a_lossy_direction_costs_its_resends():
    boards = chips(2)
    plain = Radio([board.profile for board in boards])
    lossy = measurements.with_losses(plain, boards, {boards[0].key: measured(1, **{boards[1].key: 0.21})})

    def airtime(link, source):
        link.carry(130, source, 1 - source, traffic := Traffic())
        return traffic.media["the radio"]

    assert airtime(lossy, 0) == pytest.approx(airtime(plain, 0) / 0.8)
    assert airtime(lossy, 1) == airtime(plain, 1)


def test_figures_hold_only_for_that_firmware_profile_and_link(stored_file):
    first, second = chips(2)
    measurements.store({first.key: measured(2)})
    measurements.store({second.key: measured(3)})
    assert measurements.of_boards([first, second]) == {first.key: measured(2), second.key: measured(3)}
    assert measurements.of_boards(chips(1, profile="esp32") + chips(1, link="uart")) == {}
    good = json.loads(stored_file.read_text())
    figures = ("fast", 2, {"calls": 0}, {"calls": float("inf")}, {"luck": 1})
    wrong = [{"boards": {first.key: good["boards"][first.key] | {"slowness": each}}} for each in figures]
    for change in ({"firmware": "other"}, {"version": 1}, {"boards": []}, *wrong):
        stored_file.write_text(json.dumps(good | change))
        assert measurements.load() == {}


@pytest.mark.parametrize(
    ("spec", "link", "works"),
    [("esp32-s3-psram-quad", "espnow", 5), ("2xesp32-c3", "uart", 4)],
)
def test_a_paced_board_takes_the_estimated_time_for_each_kind_of_work(spec, link, works):
    with connect(Where(spec, link=link, paced=True), Observer()) as (cluster, boards):
        cluster.pause(1200)  # for heartbeats to show the routes
        started = cluster.seconds()
        timed = checkup.time_board(cluster, boards[0], boards[-1])
        assert cluster.seconds() - started < 0.4 * works
    assert len(timed.slowness) == works
    assert timed.slowness == pytest.approx(dict.fromkeys(timed.slowness, 1), abs=0.07)


@pytest.mark.usefixtures("qemu")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("tier", ["viper", "native"])
def test_a_chip_runs_as_many_instructions_as_its_time_is_compared_with(architecture, tier):
    rows, columns = checkup._ROWS, checkup._COLUMNS
    module = EmulatedModule(sources()["flock/kernels/products.py"], architecture, tier)
    ratios, out = np.zeros(columns + 2, np.int32), np.zeros(rows, np.int32)
    module.call("prepare", columns, 14, ratios, 0, ratios)
    counted = module.count("product", bytes(rows * columns), ratios, out, bytes(rows), 0, rows, columns)[1]
    assert counted == pytest.approx(
        instructions(Call("product", columns, rows), architecture, tier), rel=0.03
    )
