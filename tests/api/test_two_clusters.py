"""`flash --cluster`, and the advice that leads to it."""

import json
import re

import pytest

from espflock.devices import network
from espflock.devices.network import Network
from espflock.errors import UserError

pytest_plugins = ["tests.desk"]


def test_clusters_do_not_hear_each_other_and_an_update_keeps_them_apart(desk):
    boards = desk.virtual("2xesp32-s3")
    macs = [mac.hex(":") for mac in boards.macs]
    assert "--only left" in desk.espflock("flash", "--port", boards.ports[0], "--cluster", "Left").out
    assert [board["cluster"] for board in desk.flash(boards.ports).boards] == ["left", "default"]
    found = desk.espflock("discover", "--json", "--port", boards.ports[0]).boards
    assert [board["mac"] for board in found] == macs[:1]

    generate = ("generate", "fables-mini", "--tokens", 2, "--json")
    advised = re.findall(r"--only ([\w:,]*\w)", desk.espflock(*generate).err)
    assert sorted(advised) == sorted(macs)
    for only, mac in ((macs[1], macs[1]), ("left", macs[0])):
        written = json.loads(desk.espflock(*generate, "--only", only).out)
        assert [board["mac"] for board in written["boards"]] == [mac]


def test_a_board_is_in_one_cluster_which_remembers_its_own_channel():
    left = network.choose_network(11, None, None, "left")
    network.join(left, "02:00:00:00:00:01")
    usual = network.choose_network(None, None, None)
    assert network.choose_network(None, None, None, "left") == left
    assert usual == Network(network.cluster_key()) and usual.key != left.key
    network.join(usual, "02:00:00:00:00:01")
    assert network.members() == {"default": ["02:00:00:00:00:01"], "left": []}


def test_a_cluster_of_an_earlier_version_keeps_its_id():
    assert Network(bytes(16)).id == "69dabfe0"


@pytest.mark.parametrize("name", ["", "../key", "a,b"])
def test_a_name_that_only_would_misread_is_refused(name):
    with pytest.raises(UserError, match="cannot be a cluster's name"):
        network.cluster_named(name)
