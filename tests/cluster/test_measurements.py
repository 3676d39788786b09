import json

import numpy as np
import pytest

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule
from espflock.cluster import checkup, findings, measurements
from espflock.cluster.board import Board
from espflock.cluster.links import Radio, Traffic
from espflock.cluster.measurements import Measurement
from espflock.devices.firmware import sources
from espflock.models.kernel_costs import Call, instructions


@pytest.fixture(autouse=True)
def stored_file(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path))
    return tmp_path / "measurements.json"


def chips(count, profile="esp32-s3", link="espnow"):
    about = {"architecture": 10, "capacity": 90_000, "installed": {"profile": profile, "link": link}}
    about["tier"] = "viper"
    return [Board(bytes([index] * 6), None, about) for index in range(count)]


def measured(slowness, **losses):
    return Measurement("esp32-s3", "espnow", 90_000, slowness, losses)


def test_noise_does_not_set_boards_apart_and_a_slow_board_stays_slow():
    boards = chips(5)
    figures = (1.38, 1.41, 1.43, 2.6)  # the last board was not measured
    measurements.store({board.name: measured(each) for board, each in zip(boards, figures, strict=False)})
    offers = measurements.offers(boards, measurements.of_boards(boards))
    assert [offer.slowness for offer in offers] == [1.4, 1.4, 1.4, 2.6, 1.4]
    kernels = {board: checkup.Kernels([], 1, each) for board, each in zip(boards, figures, strict=False)}
    assert [finding.subject for finding in findings.of_speeds(kernels)] == [boards[3].name]


def test_a_lossy_direction_costs_its_resends():
    boards = chips(2)
    plain = Radio([board.profile for board in boards])
    lossy = measurements.with_losses(plain, boards, {boards[0].name: measured(1, **{boards[1].name: 0.21})})

    def airtime(link, source):
        link.carry(130, source, 1 - source, traffic := Traffic())
        return traffic.media["the radio"]

    assert airtime(lossy, 0) == pytest.approx(airtime(plain, 0) / 0.8)
    assert airtime(lossy, 1) == airtime(plain, 1)


def test_figures_hold_only_for_that_firmware_profile_and_link(stored_file):
    first, second = chips(2)
    measurements.store({first.name: measured(2)})
    measurements.store({second.name: measured(3)})
    assert measurements.of_boards([first, second]) == {first.name: measured(2), second.name: measured(3)}
    assert measurements.of_boards(chips(1, profile="esp32") + chips(1, link="uart")) == {}
    good = json.loads(stored_file.read_text())
    wrong_figure = {first.name: good["boards"][first.name] | {"slowness": "fast"}}
    for change in ({"firmware": "other"}, {"version": 2}, {"boards": []}, {"boards": wrong_figure}):
        stored_file.write_text(json.dumps(good | change))
        assert measurements.load() == {}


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
