"""An adapter as a folder that PEFT loads, with the tokenizer and, if need be, the base model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.catalog import LoadedModel
from espflock.models.formats import files, hugging_face
from espflock.models.formats.checkpoint import pairs_to_halves
from espflock.models.tokenizer import UNTIDY_TEXT, conversion
from espflock.models.tokenizer.libraries import JsonTokenizer
from espflock.template import Template

_BASE_FOLDER = "base"


def write(folder: Path, target: Path, model: LoadedModel, adapter: Adapter) -> dict[str, Any]:
    """Fills `folder` with what belongs in `target`. Returns the `base` model's place, and `notes`."""
    base = model.hugging_face or str(target / _BASE_FOLDER)
    tokenizer = conversion.as_json(model.tokenizer)
    if tokenizer is None:
        raise UserError(
            f"The tokenizer of {model.name} cannot be written as a tokenizer.json that gives the same ids.\n"
            "Give --tokenizer the model's own tokenizer.json."
        )
    tensors, targets = {}, set()
    for stage in adapter.model.stages:
        for matrix in stage.targeted(adapter.targets):
            a, b = (each.astype(np.float32) for each in adapter.factors(stage, matrix))
            if matrix in ("q", "k"):
                b = pairs_to_halves(b, model.llama.shape.head_size)
            module = hugging_face.NAMING[matrix].format(stage.layer).removesuffix(".weight")
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
            targets.add(module.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.rank,  # PEFT scales by alpha / r, and we do not scale
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", config)
    hugging_face.write_tensors(folder / "adapter_model.safetensors", tensors)
    _write_tokenizer(folder, tokenizer, adapter.template)
    if model.hugging_face is None:
        (folder / _BASE_FOLDER).mkdir()
        hugging_face.write_model(folder / _BASE_FOLDER, model.llama, model.tokenizer)
        _write_tokenizer(folder / _BASE_FOLDER, tokenizer)
    note = "The exported tokenizer treats runs of spaces, tabs and unusual characters unlike the original."
    agrees = conversion.same_ids(model.tokenizer, tokenizer, range(tokenizer.size), UNTIDY_TEXT)
    return {"base": base, "notes": [] if agrees else [note]}


def _write_tokenizer(folder: Path, tokenizer: JsonTokenizer, template: Template | None = None) -> None:
    """It puts the start token first, as in training, whether or not the original does."""
    library = tokenizers.Tokenizer.from_str(tokenizer.library.to_str())
    start, end = tokenizer.piece(tokenizer.start), tokenizer.piece(tokenizer.end)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single=["start", "$A"],
        pair=["start", "$A", "start:1", "$B:1"],
        special_tokens=[{"id": "start", "ids": [tokenizer.start], "tokens": [start]}],
    )
    (folder / "tokenizer.json").write_text(library.to_str(), "utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the one that takes tokenizer.json as it stands
        "bos_token": start,
        "eos_token": end,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if template and not template.is_empty:
        config["chat_template"] = _as_jinja(template, start)
    files.write_json(folder / "tokenizer_config.json", config)


def _as_jinja(template: Template, start: str) -> str:
    """It asks the last message as the question."""
    before = start * template.adds_start + template.opening.removeprefix(start * template.is_chat)
    opening, closing = (json.dumps(text, ensure_ascii=False) for text in (before, template.after.rstrip(" ")))
    return f"{{{{ {opening} ~ messages[-1].content | trim ~ {closing} }}}}"
