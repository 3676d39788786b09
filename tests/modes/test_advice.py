"""What `plan` advises must work when it is followed."""

import json
import re

import pytest

from espflock import api
from espflock.errors import UserError


def followed(advice, boards, options):
    """The boards and options that each cure leads to."""
    for cure in re.search(r"It fits with (.*)\.", advice)[1].split(", or "):
        if setting := re.match(r"--(\w+) (\w+)", cure):
            changes = {setting[1]: int(setting[2]) if setting[2].isdecimal() else setting[2]}
            yield boards, options | changes | ({"training": False} if "--generate" in cure else {})
        else:
            count, name = re.match(r"(\d+) more (\S+)", cure).groups()
            yield f"{boards},{count}x{name}", options


@pytest.mark.parametrize(
    "boards", ["4xesp32-s3-psram", "esp32-s3-psram,3xesp32-c3", "esp32-c3,esp32-s3-psram,esp32"]
)
def test_speculative_mode_finds_the_room_that_some_of_the_boards_have(boards):
    planned = api.plan("fables-mini", boards, mode="speculative")
    assert planned["mode"] == "speculative" and all(
        each["bytes"] < each["capacity"] for each in planned["shards"]
    )


@pytest.mark.parametrize(
    ("model", "boards", "options"),
    [
        ("fables", "4xesp32-s3", {"context": 128}),
        ("fables", "6xesp32-s3", {"rank": 12}),
        ("fables", "esp32-c6", {}),
        ("fables", "esp32", {"link": "uart"}),
        ("fables", "esp32-s3", {"streams": 4, "context": 128}),
        *(
            (model, boards, {"mode": mode} | options)
            for mode in ("speculative", "tensor")
            for model, boards, options in (
                ("fables-mini", "2xesp32-c3", {"context": 128}),
                ("fables", "2xesp32-c3", {"link": "uart", "context": 256}),
                ("fables-mini", "esp32-c3", {}),
            )
        ),
        ("fables", "esp32-s3-psram", {"mode": "tensor"}),
        ("fables", "esp32-s3,esp32-c3", {"mode": "speculative"}),
        ("fables", "6xesp32", {"mode": "experts"}),
    ],
)
def test_each_cure_works_and_names_no_board_too_many(model, boards, options):
    with pytest.raises(UserError) as refusal:
        api.plan(model, boards, **options)
    for more, changed in followed(str(refusal.value), boards, options):
        assert api.plan(model, more, **changed)["shards"]
        if more != boards:
            count, name = more.rpartition(",")[2].split("x", 1)
            with pytest.raises(UserError):
                api.plan(model, boards + f",{name}" * (int(count) - 1), **options)


def test_the_split_that_plan_prints_is_taken_back():
    planned = api.plan("fables", "esp32-c6,5xesp32-s3")
    assert api.plan("fables", planned["boards"], split=planned["split"])["split"] == planned["split"]


@pytest.mark.parametrize(("width", "layers", "divides"), [(1024, 1, True), (1024, 40, False)])
def test_tensor_mode_is_advised_only_where_it_fits(tmp_path, monkeypatch, width, layers, divides):
    monkeypatch.setattr("espflock.modes.planning.MAX_BOARDS", 4)  # which makes the search short
    sizes = {"hidden_size": width, "intermediate_size": 6144, "num_hidden_layers": layers, "vocab_size": 512}
    rest = {"model_type": "llama", "num_attention_heads": 8, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest))
    assert ("--mode tensor" in api.plan(tmp_path, link="espnow")["verdict"]) == divides
    assert api.plan(tmp_path, link="espnow", mode="tensor")["fits"] == divides
