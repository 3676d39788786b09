"""Every split, on either interpreter, gives the reference's tokens and adapter."""

import contextlib
import functools
from dataclasses import replace

import pytest

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from tests.rig import boards_with, stage_files
from tests.tiny import tiny_shape, write_tiny_model

CLUSTERS = ["1xesp32-s3-psram", "6xesp32-s3", "3xesp32-s3,2xesp32-c6,1xesp32-c3"]
RESULTS = ("adapter_sha256", "loss_before", "loss_after", "text_before", "text_after")


@contextlib.contextmanager
def holding(model, where):
    """Boards that have the stages already. Those on ports get them by upload."""
    if not where.sim:
        yield where
        return
    with boards_with(where, stored=stage_files(model)) as boards:
        yield replace(where, sim=None, faults=None, ports=[port for port in boards.ports if port])


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    val = folder / "val.txt"
    val.write_text(SHIP_LOG_HELD_OUT.read_text().splitlines()[0])

    def run(model, where):
        with holding(model, where) as where:
            trained = api.train(model, SHIP_LOG, val=val, where=where, tokens=200, seed=3, runs=folder)
            greedy = api.generate(model, "Once upon", where=where, tokens=24, temperature=0)
        return [trained[key] for key in RESULTS], greedy["tokens"]

    return run


@pytest.fixture(scope="module")
def reference(outcome):
    return functools.cache(lambda model: outcome(model, Where(reference=True)))


@pytest.mark.parametrize("boards, bits", [*((boards, 64) for boards in CLUSTERS), (CLUSTERS[-1], 32)])
def test_stories260k(outcome, reference, stories260k, boards, bits, request, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(request.getfixturevalue(f"micropython{bits}")))
    assert outcome(stories260k, Where(boards)) == reference(stories260k)


def test_the_demo_model_on_32_bits(outcome, reference, micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    assert outcome("fables", Where("6xesp32-s3")) == reference("fables")


def test_vectors_in_fragments_and_an_untied_head(outcome, reference, tmp_path):
    model = write_tiny_model(tmp_path, tiny_shape(dim=120, hidden=100, heads=6, kv_heads=3, tied=False))
    assert outcome(model, Where("3xesp32-c6")) == reference(model)


def test_two_plain_boards_on_a_lossy_radio(outcome, reference):
    where = Where("2xesp32", faults="loss=0.2,corrupt=0.02")
    assert outcome("fables-mini", where) == reference("fables-mini")


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_one_of_six_boards_on_a_port(outcome, reference, link):
    with boards_with(Where("6xesp32-s3", link=link)) as boards:
        assert outcome("fables", Where(ports=boards.ports[2:3])) == reference("fables")


@pytest.mark.parametrize(
    "where",
    [
        Where("2xesp32", link="uart", faults="loss=0.05,corrupt=0.05"),
        Where("1xesp32-c6,2xesp32,1xesp32-c6", link="uart", topology="line", baud=921_600),
        Where("1xesp32-c3,1xesp32-c6,1xesp32,1xesp32-c6", link="uart"),
    ],
    ids=["a lossy pair", "a line", "a one-way ring"],
)
def test_wires(outcome, reference, where):
    model = "fables-mini" if where.faults else "fables"
    assert outcome(model, where) == reference(model)


@functools.cache
def reference_streams(prompts):
    return api.generate("fables", list(prompts), where=Where(reference=True), tokens=12, seed=5)["streams"]


@pytest.mark.parametrize("boards", ["1xesp32-s3-psram", "3xesp32-s3-psram"])
def test_streams_side_by_side(boards):
    prompts = ["Once", "", "The king said", "Once", "A", "When the", "Alice", "x y z"]
    with holding("fables", Where(boards)) as where:
        on_boards = api.generate("fables", prompts, where=where, tokens=12, seed=5)
    assert on_boards["streams"] == reference_streams(tuple(prompts))
    assert on_boards["streams"][0] != on_boards["streams"][3]
    assert (
        on_boards["tokens"]
        == api.generate("fables", "Once", where=Where(reference=True), tokens=12, seed=5)["tokens"]
    )
    assert on_boards["plan"]["workload"]["streams"] >= len(on_boards["plan"]["shards"]) == int(boards[0])


def learns_the_ship_log(model, where, folder):
    result = api.train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where, tokens=8192, runs=folder)
    assert result["loss_before"] == pytest.approx(3.8, abs=0.15)
    assert result["loss_after"] <= 1.40
    written = api.generate(model, where=where, adapter=result["adapter"], temperature=0)
    assert written["text"].startswith("Ship log, ")


@pytest.mark.long
def test_the_ship_log_is_learned(stories260k, tmp_path):
    learns_the_ship_log(stories260k, Where(reference=True), tmp_path)


def test_the_ship_log_is_learned_on_six_boards(full_size, stories260k, tmp_path):
    learns_the_ship_log(stories260k, Where("6xesp32-s3"), tmp_path)
