"""These need torch, transformers and peft, and the last one downloads 270 MB.

Each imports those itself, so that only the worker that runs them spends seconds on it.
ESPFLOCK_TEST_FULL gives the sizes of the documented figures.
"""

import json
import os

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.data.corpus import read_corpus
from espflock.defaults import PROJECTIONS
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.models.adapter import Adapter
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.float_reference import FloatReference
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.models.reference.arithmetic import Vector
from espflock.models.reference.fixed import LOSS_ONE, PENALTY_ONE
from tests.byte_level import CHATML, REASONING, write_byte_level_model
from tests.cli.test_pairs import chat
from tests.released.release import run_program
from tests.tiny import SHAPE, random_llama, write_chat_model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not os.environ.get("ESPFLOCK_TEST_TRANSFORMERS"), reason="needs ESPFLOCK_TEST_TRANSFORMERS=1"
    ),
]

FULL = bool(os.environ.get("ESPFLOCK_TEST_FULL"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logits_of(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("penalty", [0.5, 1.1, 2])
def test_the_repetition_penalty_has_the_same_meaning(penalty):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    logits, history = np.random.default_rng(0).integers(-(2**30), 2**30, (1, 20)), [3, 3, 19, *range(9)]
    theirs = RepetitionPenaltyLogitsProcessor(float(penalty))(
        torch.tensor([history]), torch.tensor(logits / 1)
    )
    head = Reference(quantise(random_llama(SHAPE))).head
    ours = head.penalise(Vector(logits, np.array([[0]])), round(penalty * PENALTY_ONE), history)
    np.testing.assert_allclose(ours.values, theirs.numpy(), rtol=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_folder_as_transformers_saves_it(tmp_path, dtype):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "head_dim": 20, "vocab_size": 512}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **counts, rope_theta=321.0, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).to(getattr(torch, dtype)).save_pretrained(
        tmp_path, max_shard_size="60KB"
    )
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours, tokens = load_model(tmp_path, SHIP_LOG.parents[1] / "fables-tokenizer.bin"), [*range(1, 500, 9)]
    np.testing.assert_allclose(
        FloatReference(ours.llama).logits(tokens), logits_of(theirs, tokens), atol=1e-3
    )


@pytest.mark.parametrize(
    "name", ["fables", "stories260K", "stories260K-gguf", "stories3M-q80", "tinystories-656K"]
)
def test_peft_and_the_merged_file_reproduce_the_held_out_loss(test_data, tmp_path, monkeypatch, name):
    import torch

    monkeypatch.chdir(tmp_path)
    path = name if name == "fables" else test_data / "test-only" / name
    where = Where(reference=True)
    lines, tokens = SHIP_LOG_HELD_OUT.read_text().splitlines()[: None if FULL else 2], 2048 if FULL else 512
    (held_out := tmp_path / "held-out.txt").write_text("\n".join(lines))
    targets = {"targets": PROJECTIONS} if name == "fables" else {}
    trained = api.train(path, SHIP_LOG, val=held_out, where=where, tokens=tokens, **targets)
    api.export(path, "tuned", format="peft", adapter=trained["adapter"])
    api.export(path, tmp_path / "merged.bin", format="llama2c", adapter=trained["adapter"])
    merged = api.evaluate(tmp_path / "merged.bin", held_out, where=where)["loss"]

    loaded = run_program("docs/export-1.py")
    model, tokenizer = loaded["model"], loaded["tokenizer"]
    losses = []
    for line in lines:
        tokens = [*tokenizer(line).input_ids, tokenizer.eos_token_id]
        for window in (tokens[at : at + 65] for at in range(0, len(tokens) - 1, 64)):
            log_p = torch.tensor(logits_of(model, window[:-1])).log_softmax(1)
            losses += (-log_p[range(len(window) - 1), window[1:]]).tolist()
    before, after = trained["loss_before"], trained["loss_after"]
    print(f"{name}: {before:.4f} untuned, {after:.4f} tuned, {np.mean(losses):.4f} PEFT, {merged:.4f} merged")
    assert after < before - 0.5
    assert [np.mean(losses), merged] == pytest.approx([after] * 2, abs=0.02)
    if name == "fables":  # its base is exported too, so the folder can move
        moved = run_program("docs/export-2.py", **{key: loaded[key] for key in ("peft", "transformers")})
        np.testing.assert_array_equal(logits_of(moved["model"], window), logits_of(model, window))


def test_smollm2(test_data, tmp_path):
    import torch
    import transformers

    ours = load_model(SMOL)
    text = (test_data / "test-only/tinystories-text/tinystories_val.txt").read_text("utf-8")[:10_000]
    tokens = ours.tokenizer.encode(text)
    assert tokens[1:] == transformers.AutoTokenizer.from_pretrained(SMOL)(text).input_ids
    in_float = FloatReference(ours.llama)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    gap = np.abs(in_float.logits(tokens[:256]) - logits_of(theirs, tokens[:256])).max()
    print(f"logits differ by at most {gap:.1e}")
    assert gap < 5e-3

    quantised = quantise(ours.llama)
    reference = Reference(quantised)
    for context, count in ((64, 16), (256, 6)) if FULL else ((256, 1),):
        windows = [[tokens[0], *tokens[1 + at * context :][:context]] for at in range(count)]
        integer = np.mean([reference.score(window)[0] for window in windows]) / LOSS_ONE
        ratio = np.exp(integer - np.mean([in_float.score(window)[0] for window in windows]))
        print(f"perplexity ratio {ratio:.4f} at context {context}")
        assert 0.98 < ratio < 1.02

    Adapter.fresh(quantised, 2, 0).save(tmp_path / "adapter")
    assert api.export(SMOL, tmp_path / "out", format="peft", adapter=tmp_path / "adapter")["base"] == SMOL
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == tokens
    assert api.plan(SMOL, "12xesp32-s3-n16r8")["fits"]


@pytest.mark.parametrize(
    "template", [None, CHATML, REASONING], ids=["SmolLM2", "Qwen2.5's kind", "Qwen3's kind"]
)
def test_pairs_have_the_ids_that_transformers_gives_a_chat(tmp_path, template):
    import transformers

    model = write_byte_level_model(tmp_path, template=template) if template else SMOL
    ours, theirs = open_checkpoint(model).tokenizer(None), transformers.AutoTokenizer.from_pretrained(model)
    pair = ("user", "Turn on 2 lights, Zoë!", "assistant", "light on")
    for messages in (
        chat(*pair),
        chat("system", "Obey.", *pair),
        chat("user", "Hi", "assistant", "Yes?", *pair),
        chat("user", "Hi", "assistant", "<think>Hm.</think>\n\nYes?", *pair),
    ):
        (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
        window = read_corpus(tmp_path / "a.jsonl", ours, 128)[-1]
        asked = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, enable_thinking=False)
        assert window.tokens[: window.unscored + 1] == asked["input_ids"]
        assert window.tokens == theirs.apply_chat_template(messages)["input_ids"][:-1]  # less a line end


def test_an_exported_tokenizer_words_a_question_as_the_adapter_does(tmp_path):
    import transformers

    (tmp_path / "a.csv").write_text('question,answer,system\nab,cd,"""é\'\\"\nef,gh,"""é\'\\"\n', "utf-8")
    for number, model in enumerate(("fables-mini", write_chat_model(tmp_path, "gguf"))):
        options = {"where": Where(reference=True), "tokens": 2, "trust_tokenizer": True}
        run = api.train(model, tmp_path / "a.csv", runs=tmp_path, **options)["run"]
        api.export(run, folder := tmp_path / f"tuned{number}", format="peft")
        theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            chat("user", " fan on")
        )
        assert theirs["input_ids"] == api.generate(run, "fan on", **options)["prompt_tokens"]
