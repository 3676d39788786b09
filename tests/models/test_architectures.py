"""Small models that `transformers` builds, with each feature that published checkpoints use."""

import os
import shutil

import numpy as np
import pytest

from espflock import api
from espflock.defaults import PROJECTIONS
from espflock.models.adapter import Adapter
from espflock.models.catalog import load_model
from espflock.models.float_reference import FloatReference
from espflock.models.formats.checkpoint import pairs_to_halves, reordered
from espflock.models.language import open_language_model
from espflock.models.tokenizer.conversion import as_json
from tests.firmware.test_stages import check_against_reference
from tests.models.test_against_transformers import logits_of
from tests.models.test_reference import with_random_b
from tests.tiny import tiny_tokenizer, write_gguf

pytestmark = pytest.mark.skipif(
    not os.environ.get("ESPFLOCK_TEST_TRANSFORMERS"), reason="needs ESPFLOCK_TEST_TRANSFORMERS=1"
)

TOKENS = [*range(1, 320, 7)]
ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "longrope": {"short_factor": [1.0, 1.3, 2.0, 2.0, 3.0, 5.0], "long_factor": [9.0] * 6, **ORIGINAL},
}
FEATURES = {
    name: ("Llama", {"rope_scaling": {"rope_type": name, **own}}) for name, own in SCALINGS.items()
} | {
    "attention_bias": ("Llama", {"attention_bias": True}),
    "qwen2": ("Qwen2", {"sliding_window": 8}),
    "qwen3": ("Qwen3", {}),
    "qwen2 with yarn": ("Qwen2", {"rope_scaling": {"type": "yarn", **SCALINGS["yarn"], "truncate": False}}),
    "qwen3 with yarn": (
        "Qwen3",
        {"rope_scaling": {"rope_type": "yarn", **SCALINGS["yarn"], "beta_fast": 4.0}},
    ),
}


def build(folder, feature):
    """Its `head_dim` is not its width over its heads."""
    import torch
    import transformers

    torch.manual_seed(0)
    family, settings = FEATURES[feature]
    sizes = {"hidden_size": 32, "intermediate_size": 40, "head_dim": 12, "vocab_size": 320}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    usual = {"rope_theta": 321.0, "max_position_embeddings": 256, "initializer_range": 0.2, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, **usual, **settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases begin as zeros, and gains as ones
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    as_json(tiny_tokenizer()).library.save(str(folder / "tokenizer.json"))
    return model


@pytest.mark.parametrize("feature", FEATURES)
def test_float_logits_boards_and_peft_all_agree(micropython64, tmp_path, feature):
    import peft
    import transformers

    theirs = build(folder := tmp_path / "model", feature)
    model = open_language_model(folder, trust_tokenizer=True)
    llama = model.source.llama
    np.testing.assert_allclose(FloatReference(llama).logits(TOKENS), logits_of(theirs, TOKENS), atol=1e-3)

    adapter = with_random_b(Adapter.fresh(model, 2, 0, PROJECTIONS))
    (tuned := check_against_reference([micropython64], tmp_path, model, adapter, 7, 3, 2621)).save(
        tmp_path / "a"
    )

    shutil.copy(folder / "config.json", folder / "other.json")  # for which the base is exported too
    for given in (folder, folder / "other.json"):
        options = {"format": "peft", "adapter": tmp_path / "a", "trust_tokenizer": True}
        base = api.export(given, out := tmp_path / f"of {given.name}", **options)["base"]
        loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), out)
        expected = FloatReference(tuned.merged(llama)).logits(TOKENS)
        np.testing.assert_allclose(logits_of(loaded, TOKENS), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_gguf_scales_rope_as_transformers_does(tmp_path, kind):
    theirs = build(tmp_path, kind)
    (tmp_path / "plain.json").write_text(
        (tmp_path / "config.json").read_text().replace(f'"{kind}"', '"dynamic"')
    )
    llama = reordered(load_model(tmp_path / "plain.json", trust_tokenizer=True).llama, pairs_to_halves)
    scaling = {"type": kind, "factor": SCALINGS[kind]["factor"], "original_context_length": 64}
    settings = {f"qwen2.rope.scaling.{key}": value for key, value in scaling.items()}
    path = write_gguf(
        tmp_path / "m.gguf", llama, tiny_tokenizer(), settings=settings | {"general.architecture": "qwen2"}
    )
    ours = FloatReference(load_model(path, trust_tokenizer=True).llama)
    np.testing.assert_allclose(ours.logits(TOKENS), logits_of(theirs, TOKENS), atol=1e-3)
