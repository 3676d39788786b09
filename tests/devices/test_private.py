import pytest

from espflock.devices.known import known_ports, remembered_port
from espflock.devices.network import members
from espflock.devices.private import make_private_dir
from espflock.errors import UserError

READERS = {
    "deployed.json": lambda: known_ports(deployed=True),
    "devices.json": known_ports,
    "whereabouts.json": lambda: remembered_port("02:00:00:00:00:01"),
    "cluster-left.json": members,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    "text",
    [
        '{"serials": [[]], "plugged": {}}',
        '{"serials": [], "plugged": {"a": []}}',
        '{"serials": {"a": []}, "stays": {"a": 1}}',
        '{"channel": 6, "link": "espnow", "baud": 1, "macs": [{}]}',
        pytest.param("[" * 100_000, id="nested"),
        pytest.param(None, id="folder"),
    ],
)
def test_a_damaged_record_is_named_with_its_cure(name, text):
    path = make_private_dir() / name
    path.write_text(text) if text else path.mkdir()
    with pytest.raises(UserError, match=rf"{name}.*Delete it"):
        READERS[name]()
