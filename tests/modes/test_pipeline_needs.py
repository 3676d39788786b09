import json

import pytest

from espflock import api
from espflock.cli import main
from espflock.errors import UserError


@pytest.fixture
def config(tmp_path):
    """A folder with settings and no weights. The defaults are SmolLM2-135M's."""

    def write(**changes):
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152, "num_hidden_layers": 30}
        rest = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | rest | changes))
        return str(tmp_path)

    return write


def test_each_count_is_the_fewest_that_fit():
    result = api.plan("fables")
    assert result["fits"] and len(result["shards"]) == 1
    options = {option["profile"]: option for option in result["options"]}
    for name in ("esp32-s3", "esp32-c6"):
        count = options[name]["boards"]
        assert (
            api.plan("fables", f"{count}x{name}")["estimate"]["tokens_per_s"] == options[name]["tokens_per_s"]
        )
        with pytest.raises(UserError, match="does not fit"):
            api.plan("fables", f"{count - 1}x{name}")
    assert options["esp32-c3"]["oversized"] and options["esp32-c3"]["tokens_per_s"] is None
    with pytest.raises(UserError, match="does not fit"):
        api.plan("fables", "32xesp32-c3")


def test_one_port_uploads_every_shard_in_turn():
    one, six = (api.plan("fables", boards)["estimate"] for boards in ("esp32-s3-psram", "6xesp32-s3"))
    assert 0.6 * one["upload_s"] < six["upload_one_port_s"] < one["upload_s"]  # the others write meanwhile
    assert one["upload_s"] / 6 < six["upload_s"] < one["upload_s"] / 4


def test_a_stage_that_no_board_holds(config, capsys):
    model = config(hidden_size=1152, intermediate_size=6144, num_hidden_layers=2)
    result = api.plan(model)
    assert (result["fits"], result["shards"]) == (False, [])
    assert result["estimate"]["upload_bytes"] == pytest.approx(result["parameters"], rel=0.02)
    assert result["estimate"]["oversized"]["bytes"] > 3 * 1152 * 6144
    assert main(["plan", model]) == 0
    assert "No pipeline can run it: each feed-forward stage needs 21.3 MB of flash" in capsys.readouterr().out


def test_boards_that_divide_the_vocabulary_are_counted(config):
    result = api.plan(config(num_hidden_layers=4), link="espnow")
    assert [shard["rows"] for shard in result["shards"]] == [[0, 24576], [24576, 49152], None]


@pytest.mark.parametrize(
    ("changes", "answer"),
    [
        (
            {"vocab_size": 512, "num_hidden_layers": 120, "intermediate_size": 3072},
            r"(?s)at most 32 boards.* take 60 x esp32-s3-psram\. ",
        ),
        ({"hidden_size": 18432, "vocab_size": 128256}, r"(?s)its width is 18432.* take about [\d,]+ x"),
    ],
)
def test_a_model_beyond_any_cluster_is_told_what_it_would_take(config, changes, answer):
    with pytest.raises(UserError, match=answer) as refusal:
        api.plan(config(**changes), "2xesp32-s3")
    assert api.plan(config(**changes))["verdict"].splitlines()[1] in str(refusal.value)
