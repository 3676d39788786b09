"""`deploy` of a language model: what it spares itself, and a new adapter through the lead's port alone."""

import contextlib
import shutil
from unittest import mock

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.cluster import Cluster
from espflock.demo import SHIP_LOG
from espflock.devices.private import private_dir
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from tests.gadgets import WRITE, PcDied, deploy, random_adapter, written
from tests.rig import Uploads, boards_with, name_of
from tests.sensors import at_the_prompt

MODEL, BOARDS = "fables", "3xesp32-s3"
MODEL_BYTES = 260_000
OWN = {"/main.py": b"print('mine')\n", "/notes.txt": b"also mine"}


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """Saved as `first` and `second`."""
    monkeypatch.chdir(tmp_path)
    model = open_language_model(MODEL)
    made = {"first": random_adapter(model, 1, 0, targets=("o", "up")), "second": random_adapter(model, 2, 1)}
    for name, adapter in made.items():
        adapter.save(name)
    return made


def text_on(port):
    with at_the_prompt(port) as board:
        assert {path: board.read(path) for path in OWN} == OWN
        return board.evaluate(WRITE, "text")


@contextlib.contextmanager
def at_call(name, count, action):
    """Just before the host asks for that, the `count`th time."""
    ask, names = Cluster.ask, []

    def asking(self, board, *call):
        names.append(call[0])
        if call[0] == name and names.count(name) == count:
            action()
        return ask(self, board, *call)

    with mock.patch.object(Cluster, "ask", asking):
        yield
    assert names.count(name) >= count


def die():
    raise PcDied


@contextlib.contextmanager
def deployed(link):
    with boards_with(Where(BOARDS, link=link), {0: lambda files: files | OWN}) as boards:
        assert len(deploy(MODEL, boards.ports, adapter="first", context=32)) == 3
        yield boards, boards.ports[0]


@pytest.mark.long
@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_a_cluster_takes_an_adapter_through_its_leads_port(adapters, link):
    assert written("first", MODEL) != written("second", MODEL)
    with deployed(link) as (boards, lead):
        if link == "uart":  # the earlier adapter must then come from the boards
            shutil.rmtree(private_dir() / "adapters")
        result = deploy(MODEL, [lead], adapter="second", observer=(uploads := Uploads()))
        assert [(board["mac"], board["relayed"], board["status"]) for board in result] == [
            (name_of(boards, index), index > 0, "deployed") for index in range(3)
        ]
        assert uploads.total < MODEL_BYTES / 5
        assert (
            Adapter.load(result[0]["adapter"], open_language_model(MODEL)).sha256 == adapters["first"].sha256
        )
        assert text_on(lead) == written("second", MODEL)
        with at_the_prompt(boards.ports[2]) as board:
            assert adapters["second"].sha256.encode() in board.read("/espflock/model/model.json")


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_all_its_boards_switch_or_none(full_size, adapters, link):
    def dying(name, count, adapter):
        with at_call(name, count, die), contextlib.suppress(PcDied):
            deploy(MODEL, [lead], adapter=adapter)

    first, second = (written(name, MODEL) for name in adapters)
    with deployed(link) as (boards, lead):
        with (
            at_call("commit", 4, lambda: boards.reset(1, "power")),
            pytest.raises(RunError, match="keep what"),
        ):
            deploy(MODEL, [lead], adapter="second")
        assert text_on(lead) == first
        dying("rename", 1, "second")  # the other boards are then still leased to the dead host
        assert text_on(lead) == first
        dying("rename", 2, "second")
        assert text_on(lead) == second
        deploy(MODEL, [lead], bare=True)
        assert text_on(lead) == written(None, MODEL)
        boards.kill(2)
        with pytest.raises(UserError, match=f"does not hear .*{name_of(boards, 2)}"):
            deploy(MODEL, [lead], adapter="first")


def test_deploy_leaves_the_stages_where_training_put_them(adapters, tmp_path):
    split = "2=head..attention1,0=feed-forward1..attention3,1=feed-forward3..feed-forward4"
    with boards_with(BOARDS) as boards:
        where, uploads = Where(ports=boards.ports, split=split), Uploads()
        api.train(MODEL, SHIP_LOG, where=where, context=16, rank=1, tokens=16, runs=tmp_path)
        ports = boards.ports[2:] + boards.ports[:2]
        result = api.deploy(MODEL, where=Where(ports=ports), adapter="first", context=32, observer=uploads)
        assert {board["status"] for board in result["boards"]} == {"deployed"}
        assert uploads.total < MODEL_BYTES / 5


def test_a_first_deploy_to_a_blank_board_goes_on_where_it_was_killed(adapters):
    class Killing(Uploads):
        left = MODEL_BYTES * 3 // 4

        def advance(self, count, loss=None):
            self.left -= count
            if self.left < 0:
                die()

    with boards_with("esp32-s3-psram", {0: lambda files: OWN}) as boards:
        with pytest.raises(PcDied):
            deploy(MODEL, boards.ports, observer=Killing())
        [board] = deploy(MODEL, boards.ports, observer=(uploads := Uploads()))
        assert (board["status"], board["copies"]) == ("deployed", []) and uploads.total < MODEL_BYTES * 0.4
        assert text_on(boards.ports[0]) == written(None, MODEL)
