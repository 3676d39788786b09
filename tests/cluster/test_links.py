"""Long frames: where the planner expects them, and that boards use them there."""

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.links import Radio, Wires
from espflock.devices.profiles import parse_boards
from espflock.sim.faults import Quirks
from tests.rig import boards_with

SHORT, LONG = 221, 1442
PROMPT = "Once upon a time there was a little fox who lived in a wood beside the river. " * 2


def test_a_link_has_long_frames_only_if_it_is_fast_and_all_on_the_way_take_them():
    profiles = parse_boards("2xesp32-s3-psram,esp32-c3")
    assert [Radio(profiles).room(0, target) for target in (1, 2)] == [LONG, SHORT]
    assert Radio(profiles, fast=False).room(0, 1) == Radio(profiles, long={0}).room(0, 1) == SHORT
    line = [(0, 1), (1, 2)]
    assert [Wires(line, 460_800, long).room(0, 2) for long in ({0, 1, 2}, {0, 2})] == [LONG, SHORT]
    assert Wires(line, 115_200, {0, 1, 2}).room(0, 2) == SHORT


@pytest.mark.parametrize("most", [1470, 250])
def test_a_chunk_crosses_the_air_whole_if_both_radios_carry_it(most):
    expected = api.generate("fables", PROMPT, where=Where(reference=True), tokens=4)["tokens"]
    with boards_with("2xesp32-s3-psram", quirks={1: Quirks(max_data_len=most)}) as boards:
        where = Where(ports=boards.ports, split="0=head..attention0,1=feed-forward0..feed-forward4")
        with boards.medium.listen() as heard:
            assert api.generate("fables", PROMPT, where=where, tokens=4)["tokens"] == expected
        assert (max(len(frame.payload) for frame in heard) > 250) == (most > 250)
