import errno
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from espflock.defaults import TARGETS
from espflock.demo import SHIP_LOG_HELD_OUT
from espflock.models.adapter import Adapter
from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from espflock.models.quantise import quantise
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_gguf, write_tiny_model

TEXT = SHIP_LOG_HELD_OUT.read_text().splitlines()[0][:100] + " (é)"


def tuned(model, targets=TARGETS):
    """Saves an adapter that changes its targets, and returns the merged float model."""
    llama, rng = load_model(model).llama, np.random.default_rng(0)
    fresh = Adapter.fresh(quantise(llama), 3, 0, targets)
    masters = {name: rng.integers(-1500, 1500, values.shape) for name, values in fresh.masters.items()}
    adapter = replace(fresh, masters=masters)
    adapter.save("adapter")
    return adapter.merged(llama)


def losses(llama, tokenizer):
    return FloatReference(llama).score([*tokenizer.encode(TEXT), tokenizer.end])[0]


def export(espflock, model, format, output, *more):
    return espflock("export", model, "--adapter", "adapter", "--format", format, "-o", output, *more)


@pytest.mark.parametrize("targets", [TARGETS, ("q", "up")])
def test_peft_gets_an_adapter_a_tokenizer_and_a_base(espflock, targets):
    merged = tuned("fables-mini", targets)
    assert "AutoPeftModelForCausalLM" in export(espflock, "fables-mini", "peft", "new/out").out
    config = json.loads(Path("new/out/adapter_config.json").read_text())
    base = Path(config["base_model_name_or_path"])
    assert quantise(load_model(base).llama).sha256 == quantise(load_model("fables-mini").llama).sha256

    # Merge as PEFT would, in its layout, and import the result.
    weights = safetensors.numpy.load((base / "model.safetensors").read_bytes())
    lora = safetensors.numpy.load_file("new/out/adapter_model.safetensors")
    for name in weights:
        if name.split(".")[-2] in config["target_modules"]:
            a, b = (lora.pop(f"base_model.model.{name[:-7]}.lora_{factor}.weight") for factor in "AB")
            weights[name] = weights[name] + b @ a * config["lora_alpha"] / config["r"]
    assert not lora
    safetensors.numpy.save_file(weights, base / "model.safetensors")
    again, expected = load_model(base), losses(merged, load_model("fables-mini").tokenizer)
    np.testing.assert_allclose(losses(again.llama, again.tokenizer), expected, atol=1e-3)


def test_a_hugging_face_base_is_not_copied(espflock, test_data):
    tuned(model := test_data / "test-only/tinystories-656K")
    assert export(espflock, model, "peft", "out", "--json").json["base"] == str(model)
    assert not Path("out/base").exists()
    assert json.loads(Path("out/tokenizer_config.json").read_text())["eos_token"] == "<|end_story|>"


@pytest.mark.parametrize("source", ["llama2.c", "another epsilon and end", "tinystories-656K"])
def test_the_merged_model_imports_again(espflock, request, source):
    if source == "llama2.c":
        model = write_tiny_model(Path())
    elif source == "tinystories-656K":
        model = request.getfixturevalue("test_data") / "test-only" / source
    else:
        model = write_gguf(Path("m.gguf"), random_llama(tiny_shape(norm_epsilon=0.02)), tiny_tokenizer())
    expected = losses(tuned(model), load_model(model).tokenizer)
    result = export(espflock, model, "llama2c", "merged.bin", "--json").json
    again = load_model("merged.bin")
    np.testing.assert_allclose(losses(again.llama, again.tokenizer), expected, atol=1e-3)
    assert ("no byte pieces" in "".join(result["notes"])) == (source == "tinystories-656K")


def test_exporting_beside_another_model_leaves_it_usable(espflock):
    model = write_tiny_model(Path(), tiny_shape(vocabulary=512))
    tuned("fables-mini")
    assert export(espflock, "fables-mini", "llama2c", "merged.bin").code == 0
    assert load_model(model).tokenizer.pieces == tiny_tokenizer(512).pieces
    assert load_model("merged.bin").tokenizer.pieces == load_model("fables-mini").tokenizer.pieces


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_base": 1e5}, "RoPE base is 100000"),
        ({"head_size": 4}, "add up"),
        ({"norm_epsilon": 0.0}, "epsilon"),
    ],
)
def test_what_llama2c_cannot_hold_is_refused(espflock, changes, cause):
    tuned(write_gguf(Path("m.gguf"), random_llama(tiny_shape(**changes)), tiny_tokenizer()))
    outcome = export(espflock, "m.gguf", "llama2c", "new/merged.bin")
    assert outcome.code == 2 and cause in outcome.err
    assert sorted(path.name for path in Path().iterdir()) == ["adapter", "m.gguf"]


@pytest.mark.parametrize(
    ("format", "output", "mine"),
    [
        ("peft", "out", "out/tokenizer.json"),
        ("llama2c", "m.bin", "m-tokenizer.bin"),
        ("llama2c", "out", "out/model.bin"),
    ],
)
def test_only_force_replaces_a_file(espflock, format, output, mine):
    tuned("fables-mini")
    Path("out").mkdir()
    for name in (mine, "out/notes.txt"):
        Path(name).write_text("mine")
    before = sorted(Path().rglob("*"))
    outcome = export(espflock, "fables-mini", format, output)
    assert outcome.code == 2 and "--force" in outcome.err
    assert (sorted(Path().rglob("*")), Path(mine).read_text()) == (before, "mine")
    assert export(espflock, "fables-mini", format, output, "--force").code == 0
    assert Path(mine).read_bytes() != b"mine" == Path("out/notes.txt").read_bytes()


def test_even_force_spares_the_base_model_and_the_adapter(espflock):
    tuned(model := write_tiny_model(Path("tiny")))
    for name, output in ((model, model), ("tiny", model), (model, "adapter")):
        before = Path(output).read_bytes()
        assert export(espflock, name, "llama2c", output, "--force").code == 2
        assert Path(output).read_bytes() == before


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("model", "adapter", "output"),
    [
        ("tiny/model.bin", "run", "run/adapter.safetensors"),
        ("tiny/model.bin", "run", "linked/adapter.safetensors"),
        ("tiny/model.bin", "linked/adapter.safetensors", "run/adapter.safetensors"),
        ("tiny/model.bin", "run", "tiny/tokenizer.bin"),
        ("tiny/model.bin", "run", "tiny/model.v2"),  # whose tokenizer would pass for that of model.bin
        ("hf/base/config.json", None, "hf/base/model.safetensors"),
    ],
)
def test_even_force_spares_the_inputs_that_the_command_does_not_name(espflock, model, adapter, output):
    tiny = write_tiny_model(Path("tiny")).rename("tiny/model.bin")
    next(path for path in tiny.parent.iterdir() if path != tiny).rename("tiny/tokenizer.bin")
    tuned(tiny)
    assert export(espflock, tiny, "peft", "hf").code == 0
    Path("run").mkdir()
    Path("adapter").rename("run/adapter.safetensors")
    Path("linked").symlink_to("run")
    before, given = contents(), ["--adapter", adapter] if adapter else []
    outcome = espflock("export", model, *given, "--format", "llama2c", "-o", output, "--force")
    assert outcome.code == 2 and "Give -o another path" in outcome.err and contents() == before
    for _ in range(2):
        beside = Path(output).with_name("merged.bin")
        assert espflock("export", model, *given, "--format", "llama2c", "-o", beside, "--force").code == 0


def test_a_full_disk_leaves_the_earlier_export_whole(espflock, monkeypatch):
    tuned("fables-mini")
    assert espflock("export", "fables-mini", "--format", "llama2c", "-o", "m.bin").code == 0
    before = contents()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, OSError(errno.ENOSPC, "No space")]))
    assert "Free some space" in export(espflock, "fables-mini", "llama2c", "m.bin", "--force").err
    assert contents() == before


def test_mistakes_are_explained(espflock):
    tuned("fables-mini")
    assert "another base model" in export(espflock, "fables", "peft", "out").err
    assert "Cannot write" in export(espflock, "fables-mini", "peft", "adapter").err
    assert "--adapter" in espflock("export", "fables", "--format", "peft", "-o", "out").err
