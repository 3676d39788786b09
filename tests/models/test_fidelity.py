from dataclasses import replace

import numpy as np
import pytest

from espflock import api
from espflock.demo import FABLES_TOKENIZER, SHIP_LOG_HELD_OUT
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from espflock.models.formats import llama2c
from espflock.models.language import open_language_model, rescaled
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.progress import Observer
from espflock.tasks.bases import base_of

ON_THE_PC = api.Where(reference=True)
LLAMA = load_model("fables-mini").llama


class Notes(Observer):
    def __init__(self):
        self.notes = []
        self.note = self.notes.append


def two_of(count, factor):
    factors = np.ones(count, np.float32)
    factors[2:4] = factor
    return factors


def with_outliers(where, factor=1e-3):
    """The same function in float, with two channels made smaller and the columns that read them larger."""
    shape, (block,) = LLAMA.shape, LLAMA.blocks
    dim, hidden = two_of(shape.dim, factor), two_of(shape.hidden, factor)
    keys = two_of(shape.kv_heads * shape.head_size, factor)
    queries = keys.reshape(shape.kv_heads, -1).repeat(shape.heads // shape.kv_heads, axis=0).ravel()
    if where == "head":
        untied = replace(shape, tied=False)
        return replace(
            LLAMA, shape=untied, final_gain=LLAMA.final_gain * dim, classifier=LLAMA.classifier / dim
        )
    changes = {
        "attention": {"attention_gain": block.attention_gain * dim}
        | {name: getattr(block, name) / dim for name in "qkv"},
        "feed-forward": {"feedforward_gain": block.feedforward_gain * dim}
        | {name: getattr(block, name) / dim for name in ("gate", "up")},
        "hidden": {"up": block.up * hidden[:, None], "down": block.down / hidden},
        "values": {"v": block.v * keys[:, None], "o": block.o / queries},
        "keys": {"k": block.k * keys[:, None], "q": block.q / queries[:, None]},
    }
    return replace(LLAMA, blocks=(replace(block, **changes[where]),))


def saved(folder, llama):
    llama2c.write_model(folder / "m.bin", llama)
    (folder / "tokenizer.bin").write_bytes(FABLES_TOKENIZER.read_bytes())
    return folder / "m.bin"


@pytest.mark.parametrize("factor", [1e-4, 1e4])
@pytest.mark.parametrize("where", ["attention", "feed-forward", "hidden", "values", "keys", "head"])
def test_outlier_channels_cost_little(tmp_path, where, factor):
    llama = with_outliers(where, factor)
    result = api.evaluate(saved(tmp_path, llama), SHIP_LOG_HELD_OUT, where=ON_THE_PC)
    assert result["perplexity_ratio"] < 1.05
    tokens = list(range(300, 320))
    np.testing.assert_array_equal(*(FloatReference(each).logits(tokens) for each in (llama, rescaled(llama))))


def test_a_rescaled_model_says_so_and_trains(tmp_path):
    model, seen = saved(tmp_path, with_outliers("feed-forward")), Notes()
    run = api.train(model, SHIP_LOG_HELD_OUT, where=ON_THE_PC, tokens=256, runs=tmp_path, observer=seen)
    assert any("outlier channels rescaled" in note for note in seen.notes)
    result = api.evaluate(model, SHIP_LOG_HELD_OUT, where=ON_THE_PC, adapter=run["adapter"])
    assert result["perplexity_ratio"] < 1.02 and run["loss_after"] < run["loss_before"]


def test_a_rescaled_model_is_exported_as_its_adapters_base(tmp_path):
    model = saved(tmp_path, with_outliers("feed-forward"))
    opened = open_language_model(model)
    Adapter.fresh(opened, 2, 0).save(tmp_path / "a.safetensors")
    exported = api.export(model, tmp_path / "out", format="peft", adapter=tmp_path / "a.safetensors")
    assert quantise(load_model(exported["base"]).llama).sha256 == opened.sha256


def test_a_model_that_cannot_be_mended_is_refused(tmp_path):
    table = LLAMA.embedding.copy()
    table[:, 2] = 300 * np.abs(table).max()  # the head is tied, and a constant changes no probability
    llama = replace(LLAMA, embedding=table, classifier=table, final_gain=LLAMA.final_gain * 100)
    with pytest.raises(UserError, match=r"times the perplexity.*The limit is 1.2"):
        api.generate(saved(tmp_path, llama), where=ON_THE_PC, trust_tokenizer=True)


def test_a_model_that_quantises_well_keeps_its_hash_and_its_bits(tmp_path):
    llama = with_outliers("hidden", 0.1)
    opened, plain = open_language_model(saved(tmp_path, llama), None), quantise(llama)
    assert quantise(rescaled(llama)).sha256 != plain.sha256
    assert (opened.sha256, list(opened.notes)) == (plain.sha256, [])
    assert [stage.blob() for stage in opened.stages] == [stage.blob() for stage in plain.stages]


def test_an_adapter_of_the_model_without_rescaling_opens_and_gives_its_bits(tmp_path):
    llama, seen = with_outliers("feed-forward"), Notes()
    trained = Reference(plain := quantise(llama), Adapter.fresh(plain, 2, 0))
    trained.train(list(range(300, 320)), 2000)
    (tmp_path / "run" / "adapters").mkdir(parents=True)
    trained.adapter.save(file := tmp_path / "run" / "adapters" / "one.safetensors")
    options = {"adapter": file, "temperature": 0, "tokens": 8, "observer": seen}
    result = api.generate(saved(tmp_path, llama), "He", where=ON_THE_PC, **options)
    assert result["tokens"] == list(trained.generate(result["prompt_tokens"], 8, 0, 0))
    assert any("times the perplexity" in note for note in seen.notes)
    assert base_of(tmp_path / "run") == plain.sha256
