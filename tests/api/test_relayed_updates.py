"""`deploy` of a language model: what it spares itself, and a new adapter through the lead's port alone."""

import contextlib
import dataclasses
import shutil
from unittest import mock

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.cluster import Cluster
from espflock.devices.private import private_dir
from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.models.lexicon import Lexicon
from espflock.template import Template
from tests.gadgets import WRITE, PcDied, deploy, random_adapter, written
from tests.rig import Uploads, boards_with, name_of
from tests.sensors import at_the_prompt
from tests.tiny import tiny_shape, write_tiny_model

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
def test_a_cluster_takes_an_adapter_through_its_leads_port(adapters, link, request):
    if link == "espnow":
        request.getfixturevalue("full_size")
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


def test_deploy_leaves_the_stages_where_a_run_put_them(adapters):
    split = "2=head..attention1,0=feed-forward1..attention3,1=feed-forward3..feed-forward4"
    with boards_with(BOARDS) as boards:
        where, uploads = Where(ports=boards.ports, split=split), Uploads()
        api.generate(MODEL, where=where, context=16, tokens=1)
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


def test_small_boards_that_divide_a_vocabulary_keep_their_rows(
    full_size, micropython32, monkeypatch, tmp_path
):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    monkeypatch.chdir(tmp_path)
    path = write_tiny_model(tmp_path, tiny_shape(dim=16, layers=1, vocabulary=12000))
    model, options = open_language_model(path, trust_tokenizer=True), {"context": 24, "trust_tokenizer": True}
    for name, words in (("first", "zz"), ("second", "zz yx w")):
        asking = {"template": Template(), "lexicon": Lexicon.of([("ab", words)])}
        dataclasses.replace(random_adapter(model, 1, len(words)), **asking).save(name)
    with boards_with(Where("3xesp32-c3", link="uart")) as boards:
        first = api.deploy(path, where=Where(ports=boards.ports), adapter="first", **options)
        assert [bool(shard["rows"]) for shard in first["plan"]["shards"]] == [True, True, False]
        for ports, name in ((boards.ports[:1], "second"), (boards.ports, "first")):
            uploads = Uploads()
            api.deploy(path, where=Where(ports=ports), adapter=name, observer=uploads, **options)
            assert uploads.total < 10_000
            expected = api.generate(
                path, "ab", where=Where(reference=True), adapter=name, tokens=5, **options
            )
            with at_the_prompt(boards.ports[0]) as board:
                text = board.evaluate(
                    "from flock.writer import Model", "''.join(Model(30).generate('ab', 5))"
                )
                assert len([path for path in board.listing().files if "/model/" in path]) == 3
            assert "ab" + text == expected["text"]
