import contextlib
import dataclasses

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.cluster.links import Radio, Wires
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.models.quantise import outline
from espflock.modes import exchanges, tensor
from espflock.modes.exchanges import Action
from espflock.modes.tensor import slices
from tests.rig import boards_with
from tests.tiny import tiny_shape, write_tiny_model

MODEL = "fables-mini"
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 2, "top_k": 40},
    {"temperature": 3, "top_k": 200, "top_p": 0.9},
]


def write(model, where, **options):
    result = api.generate(model, ["Once upon", ""], where=where, **{"tokens": 12, "seed": 3} | options)
    return [stream["tokens"] for stream in result["streams"]], result


def agrees(model, where, **options):
    tokens, result = write(model, where, mode="tensor", **options)
    assert tokens == write(model, Where(reference=True), **options)[0], options
    return result


@pytest.fixture
def every_board(monkeypatch):
    plan = tensor.plan
    monkeypatch.setattr(
        tensor, "plan", lambda job, *rest: plan(dataclasses.replace(job, every_board=True), *rest)
    )


def noisy_adapter(model, path, **options):
    fresh = Adapter.fresh(open_language_model(model), 3, 0, **options)
    rng = np.random.default_rng(0)
    masters = {name: rng.integers(-3000, 3000, each.shape) for name, each in fresh.masters.items()}
    dataclasses.replace(fresh, masters=masters).save(path)
    return path


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("link", [Radio([]), Wires([], 1)])
def test_every_pattern_brings_each_boards_part_to_all_once_and_in_runs(count, link):
    for pattern in exchanges.patterns(count, link):
        held, left, posted = [[at] for at in range(count)], [list(own) for own in pattern], {}
        for _ in range(4 * count):
            for at, own in enumerate(left):
                with contextlib.suppress(IndexError, KeyError):
                    action, other = own[0]
                    if action == Action.SEND:
                        assert held[at] == list(range(held[at][0], held[at][-1] + 1))
                        posted.setdefault((at, other), []).append(held[at])
                    else:
                        held[at] = sorted(posted[other, at].pop(0) + held[at] * (action == Action.MERGE))
                    own.pop(0)
        assert not any(left) and not any(posted.values())
        assert held == [list(range(count))] * count


def test_slices_follow_the_boards_speeds():
    shape = tiny_shape(dim=192, hidden=512, heads=6, kv_heads=3, vocabulary=4090)
    slow, fast = slices.Widths.of(outline("", shape)).divide([1, 2])
    assert (slow.groups, slow.rows, slow.hidden) == (range(1), range(64), range(176))
    assert (fast.groups, fast.rows, fast.tokens) == (range(1, 3), range(64, 192), range(1360, 4090))


def test_a_pair_writes_the_pipelines_text_however_it_samples(micropython32, monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    adapter = noisy_adapter(MODEL, tmp_path / "adapter")
    with boards_with(Where("esp32-s3,esp32-c6", link="uart")) as boards:
        for options in [*SAMPLINGS, {"adapter": adapter}]:
            result = agrees(MODEL, Where(ports=boards.ports[:1]), **options)
            assert (result["plan"]["topology"], result["recoveries"]) == ("pair", 0)


@pytest.mark.parametrize(
    ("where", "topology"),
    [
        (Where("3xesp32-s3"), "star"),
        (Where("4xesp32-s3", link="uart"), "ring"),
        (Where("3xesp32-c6", link="uart"), "ring"),
    ],
)
def test_odd_shapes_and_boards_without_heads(every_board, tmp_path, where, topology):
    shape = tiny_shape(dim=40, hidden=70, heads=4, kv_heads=2, layers=2, vocabulary=301, tied=False)
    model = write_tiny_model(tmp_path, shape)
    adapter = noisy_adapter(model, tmp_path / "adapter", targets=("o", "k", "v", "up", "down"))
    result = agrees(model, where, adapter=adapter, tokens=8, top_p=0.8)
    assert (result["plan"]["topology"], result["plan"]["left_out"], result["recoveries"]) == (topology, [], 0)


def test_it_outlasts_loss_and_a_dead_board():
    result = agrees(MODEL, Where("3xesp32-s3", faults="loss=0.2,kill=1@5"), tokens=5)
    assert result["recoveries"] >= 1 and result["plan"]["mode"] == "tensor"


@pytest.mark.parametrize("large", [{"hidden": 1200}, {"vocabulary": 3600}], ids=str)
def test_a_stage_that_no_heap_holds_is_divided(tmp_path, large):
    model = write_tiny_model(tmp_path, tiny_shape(**{"dim": 32, "layers": 1, "vocabulary": 300} | large))
    whole = api.plan(model, "4xesp32-s3", mode="pipeline", training=False, context=16)
    assert any(shard["weights_on_flash"] for shard in whole["shards"])
    tokens, result = write(model, Where("4xesp32-s3"), tokens=4, mode="tensor")
    assert result["recoveries"] == 0
    assert tokens == write(model, Where(reference=True), tokens=4)[0]
    pairs = zip(result["boards"], result["plan"]["shards"], strict=True)
    slack = [shard["bytes"] - (board["capacity"] - board["free"]) for board, shard in pairs]
    assert 0 < min(slack) < 10_000  # none takes more than planned, and the plan is not far too cautious


def test_plan_says_when_one_board_is_faster(capsys):
    assert main(["plan", "fables", "--boards", "2xesp32-s3-psram", "--mode", "tensor"]) == 0
    assert "faster than 2 in tensor mode" in capsys.readouterr().out
