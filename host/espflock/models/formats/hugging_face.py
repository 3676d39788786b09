"""Hugging Face folders of Llama, Qwen2 and Qwen3: config.json and safetensors."""

import functools
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from espflock.errors import UserError
from espflock.models.formats import files, rope
from espflock.models.formats.checkpoint import (
    MAX_LAYERS,
    Checkpoint,
    Settings,
    assemble,
    check_tensors,
    halves_to_pairs,
    named_tensors,
    pairs_to_halves,
    reordered,
    unsupported,
    zero_biases,
)
from espflock.models.formats.tokenizer_files import find_tokenizer
from espflock.models.llama import BIASED, NORMED, Floats, Llama, Shape, with_scores_times
from espflock.models.tokenizer import Marks, Tokenizer

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NAMING = {
    "embedding": "model.embed_tokens.weight",
    "attention_gain": "model.layers.{}.input_layernorm.weight",
    **{name: f"model.layers.{{}}.self_attn.{name}_proj.weight" for name in "qkvo"},
    **{f"{name}_bias": f"model.layers.{{}}.self_attn.{name}_proj.bias" for name in "qkvo"},
    **{f"{name}_gain": f"model.layers.{{}}.self_attn.{name}_norm.weight" for name in "qk"},
    "feedforward_gain": "model.layers.{}.post_attention_layernorm.weight",
    **{name: f"model.layers.{{}}.mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    "final_gain": "model.norm.weight",
    "classifier": "lm_head.weight",
}

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# A key, the feature that it turns on, and the values that leave it off.
_FEATURES: tuple[tuple[Any, ...], ...] = (
    ("model_type", "another architecture", *_CLASSES),
    ("auto_map", "code of its own", {}),
    ("quantization_config", "weights packed by a quantising library", {}),
    ("hidden_act", "another activation", "silu", "swish"),
    ("mlp_bias", "biases in its feed-forward layers", False),
    ("use_mrope", "RoPE for images", False),
    ("num_local_experts", "a mixture of experts", 0),
    ("num_experts", "a mixture of experts", 0),
    ("partial_rotary_factor", "RoPE on part of each head", 1),
    ("rope_interleaved", "a RoPE layout on which libraries disagree", False),
)


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is the folder, its config.json or one of its safetensors files."""
    folder = path if path.is_dir() else path.parent
    config = path if path.suffix.lower() == ".json" and path.name != INDEX else folder / CONFIG
    if not config.is_file():
        raise UserError(
            f"{path} is a safetensors file with no {CONFIG} beside it.\n"
            f"Put the model's {CONFIG} and tokenizer in its folder. An adapter goes after --adapter."
        )
    chosen = path if path.suffix.lower() == ".safetensors" else None
    name = Path(os.path.abspath(folder)).name
    standard = config.name == CONFIG and (folder / INDEX).exists() != (folder / WEIGHTS).exists()
    standard &= chosen is None or chosen.name == WEIGHTS
    original = os.path.abspath(folder) if standard else None
    return open_config(name, Settings(config, files.read_json(config)), lambda: folder, original, chosen)


def open_config(
    name: str, config: Settings, folder: Callable[[], Path], original: str | None, chosen: Path | None = None
) -> Checkpoint:
    """`folder` is called only when more than the shape is needed, so it may download."""
    shape, factor = _scaled(_shape(config), config)

    def tokenizer(given: Path | None) -> Tokenizer:
        path = folder() / "generation_config.json"
        own, generating = (
            settings.marks("bos_token_id", "eos_token_id")
            for settings in (config, Settings(path, files.read_optional_json(path)))
        )
        # A lone id may be left from the template that config.json was made from. Others were chosen.
        stops = [*own.ends * (len(own.ends) > 1), *generating.ends * (generating.ends != own.ends)]
        start = generating.start if own.start is None else own.start
        marks = Marks(start, own.ends + generating.ends, tuple(stops))
        return find_tokenizer(given, folder(), shape.vocabulary, marks, padded=True)

    def weights() -> list[Path]:
        return _weight_files(folder(), chosen)

    def read() -> Llama:
        return with_scores_times(_read_model(folder(), shape, weights(), config.values["model_type"]), factor)

    # With a factor in its queries, an adapter no longer fits the original.
    return Checkpoint(name, shape, read, weights, tokenizer, original if factor == 1 else None, factor)


def write_model(folder: Path, llama: Llama, tokenizer: Tokenizer) -> None:
    shape = llama.shape
    ends = [tokenizer.end, *sorted(tokenizer.end_tokens - {tokenizer.end})]
    kind = "qwen3" if shape.attention == NORMED else "llama"
    config = {
        "architectures": [_CLASSES[kind]],
        "model_type": kind,
        "hidden_size": shape.dim,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.max_context,
        "tie_word_embeddings": shape.tied,
        "rope_theta": shape.rope_base,
        "rope_scaling": rope.as_config(shape),
        "attention_bias": shape.attention == BIASED,
        "rms_norm_eps": shape.norm_epsilon,
        "hidden_act": "silu",
        "torch_dtype": "float32",
        "bos_token_id": tokenizer.start,
        "eos_token_id": ends,
    }
    files.write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, named_tensors(reordered(llama, pairs_to_halves), NAMING))


def write_tensors(path: Path, tensors: dict[str, Floats]) -> None:
    dense = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(dense, {"format": "pt"}))


def _shape(config: Settings) -> Shape:
    """The defaults are those of `transformers`."""
    if "peft_type" in config.values:
        raise UserError(
            f"{config.path} describes an adapter, not a model.\nGive the model that it was made for."
        )
    if "model_type" not in config.values:
        raise UserError(
            f"{config.path} is not a model's {CONFIG}: it has no `model_type`.\nGive the model's folder."
        )
    for key, feature, *plain in _FEATURES:
        config.require(key, feature, *plain)
    kind = config.values["model_type"]
    config.require("architectures", "another architecture", [], [_CLASSES.get(kind)], ["LLaMAForCausalLM"])
    dim, heads = config.count("hidden_size"), config.count("num_attention_heads")
    context = config.count("max_position_embeddings", 2048 if kind == "llama" else 32768)
    if kind == "llama":
        config.require_full_attention("sliding_window", context)
    else:  # whose `sliding_window` counts only with this
        config.require("use_sliding_window", "sliding-window attention", False)
    types = config.values.get("layer_types")
    config.require(
        "layer_types",
        "layers without full attention",
        ["full_attention"] * len(types if isinstance(types, list) else ()),
    )
    if kind == "qwen3":
        config.require("attention_bias", "both biases and norms on its queries and keys", False)
    of_llama = BIASED if config.flag("attention_bias", False) else Shape.attention
    return Shape(
        dim=dim,
        hidden=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers", most=MAX_LAYERS),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", 128 if kind == "qwen3" else dim // heads),
        vocabulary=config.count("vocab_size"),
        max_context=context,
        tied=config.flag("tie_word_embeddings", False),
        rope_base=_rope(config).number("rope_theta", config.number("rope_theta", 10000)),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        attention={"qwen2": BIASED, "qwen3": NORMED}.get(kind, of_llama),
    )


def _rope(config: Settings) -> Settings:
    """Version 5 of `transformers` gathers `rope_theta` and `rope_scaling` in `rope_parameters`."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    if not isinstance(values := config.values.get(key) or {}, dict):
        config.require(key, "a kind of RoPE scaling")
    own = {
        name: config.values[name] for name in ["original_max_position_embeddings"] if name in config.values
    }
    return Settings(config.path, values | own)


def _scaled(shape: Shape, config: Settings) -> tuple[Shape, float]:
    scaling = rope.scaling(_rope(config), shape)
    return replace(shape, rope_divisors=scaling.divisors, max_context=scaling.context), scaling.factor


def _read_model(folder: Path, shape: Shape, paths: list[Path], kind: str) -> Llama:
    stored: dict[str, tuple[files.ArrayFile, dict[str, Any], int]] = {}
    last: list[str] = []
    for path in paths:
        file = files.ArrayFile(path)
        entries, start = _entries(path)
        stored |= {name: (file, entry, start) for name, entry in sorted(entries.items())}
        last += sorted(entries, key=lambda name: entries[name]["data_offsets"])[-1:]
    if shape.tied and NAMING["classifier"] in stored:  # either name may be the one that was kept
        stored.setdefault(NAMING["embedding"], stored[NAMING["classifier"]])
    zeros = zero_biases(shape, NAMING) if kind == "qwen2" else {}
    if unused := sorted(zeros.keys() & stored.keys()):
        raise unsupported(folder, f"a bias that Qwen2 lacks (`{unused[0]}`)")
    sizes = {name: tuple(entry["shape"]) for name, (_, entry, _) in stored.items()}
    check_tensors(folder, shape, NAMING, sizes | {name: each.shape for name, each in zeros.items()})
    tensors: dict[str, Callable[[], Floats]] = {name: each.copy for name, each in zeros.items()}
    tensors |= {name: functools.partial(_floats, *each) for name, each in stored.items()}
    return reordered(assemble(folder, shape, NAMING, tensors, last), halves_to_pairs)


def _entries(path: Path) -> tuple[dict[str, Any], int]:
    """A file's tensors, and where their data starts. The library checks them, but cannot read bfloat16."""
    files.refuse_unusable(path)
    try:
        with safetensors.safe_open(path, "numpy") as checked, files.opened(path) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, start = checked.keys(), file.tell()
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}).\n{files.AGAIN}") from error
    # Older versions saved the frequencies, and none reads them.
    entries = {name: header[name] for name in names if not name.endswith("rotary_emb.inv_freq")}
    for name, entry in entries.items():
        if entry["dtype"] not in _FLOATS:
            raise UserError(
                f"{path} stores `{name}` as {entry['dtype']}.\n"
                "Use the model's float32, float16 or bfloat16 weights."
            )
    return entries, start


def indexed_files(folder: Path) -> list[str]:
    """The parts of a model that is stored in several files, as its index gives them."""
    index = files.read_optional_json(folder / INDEX).get("weight_map")
    return sorted(set(map(str, index.values()))) if isinstance(index, dict) else []


def _weight_files(folder: Path, chosen: Path | None) -> list[Path]:
    # Only the name counts, so that an index cannot point outside its folder.
    names = {Path(name).name for name in indexed_files(folder)}
    if chosen and chosen.name not in names:
        return [chosen]
    if not chosen and (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if found := [folder / name for name in sorted(names)] or files.files_in(folder, ".safetensors"):
        if names or len(found) == 1:
            return found
        raise UserError(f"{folder} has several safetensors files and no {INDEX}.\nGive the path of one.")
    raise UserError(
        f"{folder} has no {WEIGHTS}, and espflock never opens a PyTorch file, which could run code.\n"
        "Download the safetensors weights, or write them with `save_pretrained` in `transformers`."
    )


def _floats(file: files.ArrayFile, entry: dict[str, Any], start: int) -> Floats:
    size, offset = entry["shape"], start + entry["data_offsets"][0]
    values = file.read(_FLOATS[entry["dtype"]], math.prod(size), offset).reshape(size)
    if entry["dtype"] == "BF16":  # the upper half of a float32
        floats: Floats = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return floats
    return values.astype(np.float32, copy=False)
