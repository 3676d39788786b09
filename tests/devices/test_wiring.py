import pytest

from espflock import api
from espflock.devices.profiles import parse_boards, wiring
from espflock.errors import UserError


def links(spec, topology):
    profiles = parse_boards(spec)
    wires = wiring(profiles, topology)
    pins = [(wire.source, wire.tx) for wire in wires] + [(wire.target, wire.rx) for wire in wires]
    assert len(set(pins)) == len(pins)
    assert not any(pin in profiles[board].unsafe_pins for board, pin in pins)
    return sorted((wire.source, wire.target) for wire in wires)


def test_boards_with_two_uarts_form_a_ring_both_ways():
    assert links("2xesp32-s3,esp32", "ring") == [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]


def test_a_board_with_one_uart_makes_the_ring_one_way():
    assert links("2xesp32-s3,esp32-c3", "ring") == [(0, 1), (1, 2), (2, 0)]


def test_a_pair_needs_two_wires_and_one_board_none():
    assert links("2xesp32-c3", "ring") == [(0, 1), (1, 0)]
    assert links("esp32", "ring") == []


def test_a_line_takes_boards_with_one_uart_only_at_its_ends():
    assert links("esp32-c6,esp32,esp32-c3", "line") == [(0, 1), (1, 0), (1, 2), (2, 1)]
    with pytest.raises(UserError, match="only be at an end"):
        links("esp32,esp32-c6,esp32", "line")


def test_a_plan_follows_the_wires():
    plan = api.plan("fables", "esp32,3xesp32-s3,esp32,esp32-s3", link="uart")
    boards = [shard["board"] for shard in plan["shards"]]
    places = [(board - boards[0]) % 6 for board in boards]
    assert places == sorted(places) and len(plan["wiring"]) == 12


def test_a_slow_wire_is_named_as_the_limit():
    plan = api.plan(
        "fables", "3xesp32-c6", link="uart", baud=9600, context=128
    )  # which one board cannot train
    assert "wire" in plan["estimate"]["bottleneck"]
