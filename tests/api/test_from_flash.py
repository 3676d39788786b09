"""Every mode, deployed boards and classifiers give the reference's bits with weights on flash."""

import dataclasses
import json

import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.loading import key_of
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.models.lexicon import Lexicon
from espflock.template import Template
from tests.api.test_largest_inputs import printed_after_a_reset
from tests.rig import boards_with, main_py, stage_files
from tests.sensors import at_the_prompt, predictions, random_classifier, random_rows, write_table
from tests.tiny import tiny_shape, write_tiny_model

REFERENCE = Where(reference=True)


@pytest.fixture(autouse=True)
def on_32_bits(micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))


def on_flash(result):
    return [shard["weights_on_flash"] for shard in result["plan"]["shards"]]


def on_ports(boards):
    return Where(ports=boards.ports, link=None, retries=0)


def test_stories260k_trains_on_one_s3_without_psram(stories260k, tmp_path):
    (val := tmp_path / "val.txt").write_text(SHIP_LOG_HELD_OUT.read_text().splitlines()[0])
    settings = {"val": val, "tokens": 128, "rank": 2, "context": 32, "runs": tmp_path}
    with boards_with(Where("esp32-s3", link="uart"), stored=stage_files(stories260k)) as boards:
        run = api.train(stories260k, SHIP_LOG, where=on_ports(boards), **settings)
    assert (
        run["adapter_sha256"]
        == api.train(stories260k, SHIP_LOG, where=REFERENCE, **settings)["adapter_sha256"]
    )
    assert on_flash(run)[0] > 200_000


@pytest.mark.parametrize(
    ("spec", "mode"), [("esp32-c3", "pipeline"), ("esp32-c3", "speculative"), ("2xesp32-c3", "tensor")]
)
def test_a_c3_with_its_radio_off_generates(spec, mode):
    settings = {"tokens": 32, "seed": 1, "mode": mode}
    result = api.generate("fables", "Once upon", where=Where(spec, link="uart", retries=0), **settings)
    assert result["tokens"] == api.generate("fables", "Once upon", where=REFERENCE, **settings)["tokens"]
    assert all(on_flash(result))


def test_a_damaged_file_is_sent_again_and_no_other():
    files = stage_files("fables")
    blob = open_language_model("fables").stages[4].blob()
    files[f"/espflock/stages/{key_of(blob)}"] = blob[:-900] + b"?" + blob[-899:]
    with boards_with("esp32-s3", stored=files) as boards:
        result = api.generate("fables", where=Where(ports=boards.ports), tokens=8, mode="pipeline")
    assert result["tokens"] == api.generate("fables", where=REFERENCE, tokens=8)["tokens"]
    assert (result["recoveries"], result["boards"][0]["uploaded"]) == (1, len(blob)) and all(on_flash(result))


def test_experts(tmp_path):
    (other := tmp_path / "sums.txt").write_text("\n".join(f"{n} plus {n} is {2 * n}." for n in range(20)))
    run = api.federate("fables", SHIP_LOG, other, mode="experts", where=REFERENCE, runs=tmp_path, tokens=64)
    settings = {"adapter": run["run"], "tokens": 8}
    with boards_with("esp32-s3", stored=stage_files("fables")) as boards:
        result = api.generate("fables", "Ship", where=on_ports(boards), **settings)
    assert result["tokens"] == api.generate("fables", "Ship", where=REFERENCE, **settings)["tokens"]
    assert result["plan"]["mode"] == "experts" and all(on_flash(result))


@pytest.fixture(scope="module")
def large_classifier(tmp_path_factory):
    """With its adapter, it is a third larger than a plain ESP32's heap."""
    source, folder = random_classifier((96, 160, 160, 5)), tmp_path_factory.mktemp("classifier")
    source.save(folder / "model")
    return source, folder / "model"


def test_a_deployed_classifier_predicts_and_learns(large_classifier, tmp_path):
    source, path = large_classifier
    rows = random_rows(source, [0, 1, 2])
    with boards_with("esp32") as boards:
        assert (
            api.deploy(path, where=Where(ports=boards.ports), output=tmp_path)["boards"][0]["status"]
            == "deployed"
        )
        with at_the_prompt(boards.ports[0]) as prompt:
            assert "held" in json.loads(prompt.read("/espflock/model/model.json"))
            prompt.evaluate("from flock.sensor import Model\nmodel = Model()", "None")
            found = [prompt.evaluate("", f"model.predict({row})") for row in rows.tolist()]
            lesson = f"model._recipe[1] = 2\nmodel.learn({rows[0].tolist()}, 'class 1')\nmodel.save()"
            assert prompt.evaluate(lesson, "model.rows()")["class 1"] == 1
    for (label, share), (own, expected) in zip(found, predictions(source, None, rows), strict=True):
        assert (label, share) == (own, pytest.approx(expected, abs=1e-6))


def test_rounds(large_classifier, tmp_path):
    source, path = large_classifier
    labels = [0, 1, 2, 3, 4] * 4
    write_table(data := tmp_path / "rows.csv", source, random_rows(source, labels), labels)
    write_table(val := tmp_path / "val.csv", source, random_rows(source, labels[:5], 1), labels[:5])
    settings = {"val": val, "rounds": 1, "anchor": 2, "runs": tmp_path}
    run = api.federate(path, data, where=Where("2xesp32-s3", retries=0), **settings)
    expected = api.federate(path, data, where=REFERENCE, boards="2xesp32-s3", **settings)
    assert (run["adapter_sha256"], run["loss_after"]) == (expected["adapter_sha256"], expected["loss_after"])


ASKING = """
    from flock.writer import Model
    import json
    model = Model()
    answer = model.answer("ab", ["zz", "yx w"], threshold=0)
    print("=", json.dumps([answer, "".join(model.generate("ab", 5))]))
"""


def test_deployed_boards_divide_a_vocabulary_that_no_heap_has_room_to_score(tmp_path):
    path = write_tiny_model(tmp_path, tiny_shape(dim=16, layers=1, vocabulary=12000))
    model, adapter = open_language_model(path, trust_tokenizer=True), tmp_path / "adapter.safetensors"
    lexicon = Lexicon.of([("ab", "zz yx w")])
    dataclasses.replace(Adapter.fresh(model, 1, 0), template=Template(), lexicon=lexicon).save(adapter)
    settings = {"adapter": adapter, "context": 24, "trust_tokenizer": True}
    with boards_with(Where("3xesp32-c3", link="uart"), {0: main_py(ASKING)}, expected=2) as boards:
        deployed = api.deploy(path, where=Where(ports=boards.ports), output=tmp_path, **settings)
        printed = printed_after_a_reset(boards)
    assert "\n= " in printed, printed
    assert [bool(shard["rows"]) for shard in deployed["plan"]["shards"]] == [True, True, False]
    [[answer, text]] = [json.loads(line[2:]) for line in printed.splitlines() if line.startswith("= ")]
    [expected] = api.answer(path, ["ab"], choices=["zz", "yx w"], threshold=0, **settings)["answers"]
    assert answer == [expected["answer"], pytest.approx(expected["confidence"], abs=1e-6)]
    assert "ab" + text == api.generate(path, "ab", where=REFERENCE, tokens=5, **settings)["text"]
