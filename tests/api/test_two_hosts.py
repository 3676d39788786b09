"""Two runs within reach of the same boards."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster import discovery
from espflock.cluster.connection import connect
from espflock.cluster.discovery import find_deployed
from espflock.cluster.recovery import Failure
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.sim.medium import shared_medium
from tests.rig import CONTEXT, MODEL, Script, boards_with, main_py, name_of, reference_tokens, write
from tests.sensors import deployed_files, random_classifier

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

DISCOVER = discovery.discover  # which expects no number of boards
ON_AN_ACCESS_POINT = """
    from flock.rounds import Model
    import network, time
    station = network.WLAN(network.STA_IF)
    station.active(True)
    station.connect("home", "secret")
    model = Model()
    while True:
        model.poll() or time.sleep_ms(10)
"""
TRAINING = {"tokens": 64, "context": 16}


@pytest.fixture(scope="module")
def boards():
    with boards_with("3xesp32-s3") as running:
        yield running


@contextlib.contextmanager
def first_run(where, tmp_path, is_suspended=False):
    """A run that stays at its first step while the block lasts. It notices nothing, unless suspended."""
    training, ended, clusters = threading.Event(), threading.Event(), []

    def on_step(_):
        training.set()
        while not ended.wait(None if is_suspended else 0):
            clusters[0].pump()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        discover = discovery.discover
        patch.setattr(discovery, "discover", lambda on, **_: clusters.append(on) or discover(on))
        text = tmp_path / "log.txt"
        text.write_text("\n".join(line[:40] for line in SHIP_LOG.read_text().splitlines()[:10]))
        run = pool.submit(api.train, MODEL, text, where=where, runs=tmp_path, on_step=on_step, **TRAINING)
        try:
            while not training.wait(0.1):
                assert not run.done(), run.exception()
            yield lambda: (ended.set(), run)[1]
        finally:
            ended.set()
        result = run.result()
    expected = api.train(MODEL, text, where=Where(reference=True), runs=tmp_path, **TRAINING)
    assert result["adapter_sha256"] == expected["adapter_sha256"]
    assert bool(result["recoveries"]) == is_suspended


def test_a_second_run_gets_only_the_boards_that_the_first_does_not_use(boards, tmp_path):
    split = f"{name_of(boards, 0)}=head..attention0,{name_of(boards, 1)}=feed-forward0"
    with first_run(Where(ports=boards.ports[:1], split=split, retries=0), tmp_path):
        [flashed] = api.flash(boards.ports[1:2], yes=True)["boards"]
        assert flashed["status"] == "refused" and "busy for another run" in flashed["error"]
        script = Script()
        second = write(boards.ports[1:], script)
        assert second["tokens"] == reference_tokens()
        assert [board["mac"] for board in second["boards"]] == [name_of(boards, 2)]
        assert any(name_of(boards, 1) in note and "busy" in note for note in script.notes)

        with pytest.raises(UserError, match=r"busy for another run.*reached only through"):
            write(boards.ports[1:2])
        with connect(Where(ports=boards.ports[1:2]), Observer()) as (cluster, found):
            assert [board.summary()["busy"] for board in found[:2]] == [True, True]
            for call in (["restart", found[0].about["boots"]], ["release"], ["seek", 3], ["remove", "00"]):
                with pytest.raises(Failure, match="busy for another run"):
                    cluster.answers([cluster.ask(found[0], *call)])
    assert not any(each.resets for each in boards.statistics())


def test_a_silent_hosts_boards_are_free_and_it_does_not_take_them_back(boards, tmp_path):
    split = f"{name_of(boards, 0)}=head..attention0,{name_of(boards, 1)}=feed-forward0"
    with (
        first_run(Where(ports=boards.ports[:1], split=split), tmp_path, is_suspended=True) as wake,
        connect(Where(ports=boards.ports[1:2]), Observer()) as (cluster, found),
    ):
        assert not any(board.busy for board in found)
        cluster.boards = discovery.usable(cluster, found[:1])
        cluster.call_all("release")
        cluster.wait(wake().done, 10**6)
        assert cluster.call_all("statistics")
    assert not any(each.resets for each in boards.statistics())


def test_a_command_that_ends_leaves_its_boards_free_for_one_on_another_port(boards):
    with connect(Where(ports=boards.ports[:2]), Observer()) as (cluster, found):
        assert len(discovery.usable(cluster, found)) == 3
    script = Script({"Asking whether another run still uses its boards": pytest.fail})
    with connect(Where(ports=boards.ports[2:]), script) as (_, found):
        assert [board.busy for board in found] == [False] * 3


def test_only_the_named_boards_work_even_through_another(boards, monkeypatch):
    monkeypatch.setattr(discovery, "discover", lambda on, **_: DISCOVER(on))
    api.name(name_of(boards, 2), "right")
    where = Where(ports=boards.ports[1:2], only=["right"], retries=0)
    result = api.generate(MODEL, "Once upon", where=where, tokens=30, context=CONTEXT)
    assert result["tokens"] == reference_tokens()
    assert [board["mac"] for board in result["boards"]] == [name_of(boards, 2)]
    with pytest.raises(UserError, match="No board has the name 'rihgt'"):
        Where(only=["rihgt"])
    with pytest.raises(UserError, match="02:00:00:00:00:09 does not answer"):
        api.discover(Where(ports=boards.ports[1:2], only=["02:00:00:00:00:09"]))


def test_a_search_for_deployed_boards_retunes_neither_another_runs_board_nor_a_writers():
    sensor = deployed_files(random_classifier((12, 8, 3)))
    writer = {"/espflock/model/model.json": b'{"version": 1, "kind": "llama", "sha256": "00"}'}
    changes = {2: lambda files: files | writer, 3: lambda files: main_py(ON_AN_ACCESS_POINT)(files) | sensor}
    ended = threading.Event()
    with (
        shared_medium() as medium,
        medium.listen() as air,
        boards_with("4xesp32-s3", changes, medium=medium) as boards,
        mock.patch.object(discovery, "discover", DISCOVER),
        ThreadPoolExecutor() as pool,
    ):
        boards.access_point(9)
        with connect(Where(ports=boards.ports[:1], only=[name_of(boards, 0)]), Observer()) as (first, found):
            discovery.usable(first, found)
            waiting = pool.submit(first.wait, ended.is_set, 10**6)
            try:
                with connect(Where(ports=boards.ports[1:3]), Observer()) as (second, found):
                    assert name_of(boards, 3) in [board.key for board in find_deployed(second, found)]
            finally:
                ended.set()
                waiting.result()
    assert {frame.channel for frame in air if frame.source in boards.macs[0:3:2]} == {6}
