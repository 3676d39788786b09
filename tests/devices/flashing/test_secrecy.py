import os
import traceback

import pytest

from espflock.devices.flashing.repl import TRANSPORTS, Repl
from espflock.devices.network import cluster_key
from espflock.devices.ports import Port
from espflock.devices.private import private_dir
from espflock.errors import RunError, UserError

pytest_plugins = ["tests.desk"]


def test_the_key_is_made_once_for_its_owner_alone(desk):
    umask = os.umask(0)
    try:
        assert cluster_key() == cluster_key()
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (private_dir(), private_dir() / "key.json")] == [
        0o700,
        0o600,
    ]


def test_a_damaged_key_is_neither_replaced_nor_shown(desk):
    key, path = cluster_key().hex(), private_dir() / "key.json"
    path.write_text(damaged := path.read_text()[:-2])
    with pytest.raises(UserError, match="damaged") as raised:
        cluster_key()
    assert key not in "".join(traceback.format_exception(raised.value)) and path.read_text() == damaged


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_error_quotes_nothing_that_the_board_repeats(desk, transport):
    repl = Repl(Port(desk.virtual("esp32").ports[0]), transport, 10)
    assert repl.enter(5, lambda *_: None, "")
    key = cluster_key().hex()
    with pytest.raises(RunError) as raised:
        repl.run(f"raise OSError({key!r})")
    repl.close()
    assert key not in "".join(traceback.format_exception(raised.value))
