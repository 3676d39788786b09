"""The published models under ESPFLOCK_TEST_DATA."""

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cluster.loading import key_of
from espflock.devices.flashing.ownership import STAGES
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.float_reference import FloatReference
from espflock.models.quantise import quantise

# A prompt, and what the float model makes of it.
GREEDY = {
    "tinystories-656K": (
        "Once upon a time, ",
        "there was a little girl named Lily. She loved to eat yummy food.",
    ),
    "stories3M-q80": (
        "",
        "Once upon a time, there was a little girl named Lily. She loved to play outside in the sunshine. "
        "One day, she went to the park with her mom.",
    ),
}


def test_stories260k_is_the_same_model_as_gguf(test_data, stories260k):
    paths = stories260k, test_data / "test-only/stories260K-gguf"
    original, converted = map(load_model, paths)
    assert quantise(original.llama).sha256 == quantise(converted.llama).sha256
    assert open_checkpoint(paths[1]).shape.tied and converted.llama.shape.tied
    text = (test_data / "test-only/tinystories-text/tinystories_val.txt").read_text("utf-8")[:50_000]
    assert original.tokenizer.encode(text) == converted.tokenizer.encode(text)
    assert (converted.tokenizer.end, converted.tokenizer.end_tokens) == (1, {1, 2})
    one, other = (api.generate(path, "One day", where=Where(reference=True), tokens=30) for path in paths)
    assert one["streams"] == other["streams"]


@pytest.mark.parametrize("name", GREEDY)
def test_the_float_text(test_data, name):
    model = load_model(test_data / "test-only" / name)
    prompt = model.tokenizer.encode(GREEDY[name][0])
    written = model.tokenizer.decode(prompt + FloatReference(model.llama).generate(prompt, 40))
    assert written.startswith("".join(GREEDY[name]))
    assert model.tokenizer.end == (2 if name == "tinystories-656K" else 1)


@pytest.mark.parametrize("name", GREEDY)
def test_perplexity_is_within_1_percent_of_float(test_data, tmp_path, name):
    text = (test_data / "test-only/tinystories-text/tinystories_val.txt").read_bytes()[:5000]
    (tmp_path / "start.txt").write_bytes(text)
    result = api.evaluate(test_data / "test-only" / name, tmp_path / "start.txt", where=Where(reference=True))
    print(f"{name}: perplexity ratio {result['perplexity_ratio']:.4f} on {result['tokens']} tokens")
    assert np.isclose(result["perplexity_ratio"], 1, atol=0.01)


@pytest.mark.parametrize("name", GREEDY)
def test_boards_generate_and_train_with_the_references_bits(test_data, tmp_path, name):
    """The boards start with the weights on their flash, since uploading them would take a minute."""
    model, text = test_data / "test-only" / name, tmp_path / "text.txt"
    text.write_text("Ship log, day 9. We left Mars.")
    (val := tmp_path / "val.txt").write_text("Ship log, day 9. We left Earth.")
    blobs = [stage.blob() for stage in quantise(load_model(model).llama).stages]

    def outcome(where):
        settings = {"tokens": 48, "rate": 0.002, "context": 16, "runs": tmp_path}
        trained = api.train(model, text, val=val, where=where, **settings)
        assert trained["loss_after"] < trained["loss_before"] and trained["text_before"]
        return [trained[key] for key in ("adapter_sha256", "loss_after", "text_before", "text_after")]

    with api.virtual_boards(
        "2xesp32-s3-psram", stored={STAGES + key_of(blob): blob for blob in blobs}
    ) as boards:
        assert outcome(Where(ports=boards.ports)) == outcome(Where(reference=True))
