"""An embedding and a head that boards divide by rows give the reference's bits."""

import dataclasses
import math

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.links import Radio, Wires
from espflock.data.corpus import Window
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.devices.profiles import parse_boards, profile, wiring
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.language import open_language_model
from espflock.models.llama import Shape
from espflock.models.quantise import outline
from espflock.models.reference.fixed import Update
from espflock.modes import pipeline_plan
from espflock.modes.interface import Checkpoints, Job, Prompt, Sampling, Step
from espflock.modes.pipeline_plan import offer_of
from espflock.modes.session import open_session
from espflock.progress import Observer
from tests.tiny import tiny_shape, write_tiny_model

SMOLLM2 = Shape(576, 1536, 30, 9, 3, 64, 49152, 8192, tied=True)
THREE = "0=head..embedding,1=head..embedding,2=head..embedding,3=attention0..feed-forward0"
TWO = "0=head..embedding,1=head..embedding,2=attention0..feed-forward0"
SAMPLINGS = [
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 2, "top_k": 200, "top_p": 0.9},
]


def trained(model, where, folder):
    (val := folder / "val.txt").write_text(SHIP_LOG_HELD_OUT.read_text().splitlines()[0])
    result = api.train(model, SHIP_LOG, val=val, where=where, tokens=96, context=16, seed=3, runs=folder)
    return [
        result[key] for key in ("adapter_sha256", "loss_before", "loss_after", "text_before", "text_after")
    ]


def written(model, where, **options):
    result = api.generate(model, ["Once upon", ""], where=where, tokens=8, seed=3, **options)
    return [stream["tokens"] for stream in result["streams"]], result


@pytest.mark.parametrize(
    ("tied", "bits", "where"),
    [
        (True, 32, Where("4xesp32-s3-n8r2", split=THREE, faults="loss=0.05")),
        (False, 64, Where("3xesp32-c6", split=TWO, link="uart")),
    ],
)
def test_training(tied, bits, where, tmp_path, request, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(request.getfixturevalue(f"micropython{bits}")))
    model = write_tiny_model(tmp_path, tiny_shape(layers=1, vocabulary=333, tied=tied))
    assert trained(model, where, tmp_path) == trained(model, Where(reference=True), tmp_path)


@pytest.mark.parametrize("options", SAMPLINGS)
def test_generating(options, tmp_path):
    model = write_tiny_model(tmp_path, tiny_shape(layers=1))
    tokens, result = written(model, Where("4xesp32-c6", split=THREE), **options)
    assert tokens == written(model, Where(reference=True), **options)[0]
    assert [shard["rows"] for shard in result["plan"]["shards"]] == [[0, 112], [112, 224], [224, 320], None]


def test_a_chat_goes_on_from_the_cache(tmp_path):
    model, found = write_tiny_model(tmp_path, tiny_shape(layers=1)), []
    for where in (Where("3xesp32-c6", split=TWO), Where(reference=True)):
        with api.chat(model, where=where, tokens=4, **SAMPLINGS[0]) as chat:
            found.append([chat.say(message)["tokens"] for message in ("a", "b")])
    assert found[0] == found[1]


def test_more_tokens_than_16_bits_count(tmp_path):
    path = write_tiny_model(tmp_path, tiny_shape(dim=16, layers=1, vocabulary=70_000))
    model = open_language_model(path, trust_tokenizer=True)
    adapter, tokens = Adapter.fresh(model, 2, 0), [1, 69_999, 65_536, 7, 65_535, 34_999]
    step = Step([Window(tokens)], [256], Update(999, 0, 0, 4))
    never, results = Checkpoints(lambda *_: None, 5, math.inf), []
    for where in (Where("3xesp32-s3-n16r8"), Where(reference=True)):
        with open_session(model, adapter, Workload.for_training(16, 2), where, Observer()) as session:
            learned = list(session.mode.train([step], never))
            written = list(session.mode.generate({0: Prompt(tokens, 6)}, Sampling(4 * 4096, 0, ())))
            results.append((learned, written, session.mode.adapter().sha256))
    assert results[0] == results[1] and results[0][2] != adapter.sha256


def planned(shape, boards, wired=False, training=True):
    kinds = parse_boards(boards)
    link = Wires([(w.source, w.target) for w in wiring(kinds, "ring")], 2_000_000) if wired else Radio(kinds)
    workload = Workload.for_training(64, 2) if training else Workload.for_generating(64, 0, 1)
    return pipeline_plan.plan(Job(outline("It", shape), workload), [offer_of(k, wired) for k in kinds], link)


@pytest.mark.parametrize("wired", [False, True])
def test_smollm2_fits_twelve_boards_for_training(wired):
    plan = planned(SMOLLM2, "12xesp32-s3-n16r8", wired)
    group = [shard for shard in plan.shards if shard.rows]
    assert plan.fits and list(plan.shards[: len(group)]) == group
    assert [row for shard in group for row in shard.rows] == list(range(49152))
    assert sorted(stage for shard in plan.shards[len(group) :] for stage in shard.stages) == list(
        range(1, 61)
    )
    assert len({shard.board for shard in plan.shards}) == len(plan.shards)


def test_the_group_has_the_boards_with_most_flash_and_is_made_only_where_needed():
    shape = dataclasses.replace(SMOLLM2, layers=1)
    plan = planned(shape, "esp32-s3-n8r8,esp32-s3-n16r8,esp32-s3-n16r8")
    assert [(shard.board, bool(shard.rows)) for shard in plan.shards] == [(1, True), (2, True), (0, False)]
    small = planned(dataclasses.replace(shape, vocabulary=20000), "3xesp32-s3-n16r8")
    assert not any(shard.rows for shard in small.shards)


def test_too_little_flash_is_named_with_the_boards_that_would_do():
    with pytest.raises(UserError, match=r"files take 135.8 MB.* 8 boards have 115.8 MB of flash.*\n.*2 more"):
        planned(SMOLLM2, "8xesp32-s3-n16r8")


def test_a_board_that_divides_the_head_can_hold_nothing_else():
    with pytest.raises(UserError, match="can hold nothing else"):
        api.plan("fables-mini", boards="2xesp32", split="0=head..embedding,1=all")


def test_an_s3_goes_by_its_module():
    assert (profile("esp32-s3-n16r8").filesystem, profile("esp32-s3-n8r2").filesystem) == (14 << 20, 6 << 20)
    assert profile("esp32-s3-n8r8").heap == profile("esp32-s3-psram").heap
    assert not profile("esp32-s3-n16").psram
