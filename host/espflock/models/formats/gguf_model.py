"""GGUF models of the `llama` architecture, through the `gguf` package.

llama.cpp's converter has already put the rows of q and k in our order, with RoPE turning adjacent pairs.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from espflock.errors import UserError
from espflock.models.formats.checkpoint import (
    MAX_LAYERS,
    Checkpoint,
    Settings,
    assemble,
    check_tensors,
    unsupported,
)
from espflock.models.formats.files import AGAIN
from espflock.models.formats.gguf_tokenizer import marks_of, own_tokenizer
from espflock.models.formats.tokenizer_files import find_tokenizer
from espflock.models.llama import Floats, Llama, Shape
from espflock.models.tokenizer import Tokenizer

NAMING = {
    "embedding": "token_embd.weight",
    "attention_gain": "blk.{}.attn_norm.weight",
    "q": "blk.{}.attn_q.weight",
    "k": "blk.{}.attn_k.weight",
    "v": "blk.{}.attn_v.weight",
    "o": "blk.{}.attn_output.weight",
    "feedforward_gain": "blk.{}.ffn_norm.weight",
    "gate": "blk.{}.ffn_gate.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
    "final_gain": "output_norm.weight",
    "classifier": "output.weight",
}

# A key, the feature that it turns on, and the values that leave it off.
_FEATURES = (
    ("llama.expert_count", "a mixture of experts", 0),
    ("llama.expert_used_count", "a mixture of experts", 0),
    ("llama.rope.scaling.type", "RoPE scaling", "none"),
    ("llama.rope.scaling.factor", "RoPE scaling", 0, 1),
    ("llama.rope.scale_linear", "RoPE scaling", 0, 1),
    ("llama.attention.causal", "attention to later tokens", True),
)
# Those that are read below, or change nothing.
_PLAIN_KEYS = {
    f"llama.{key}"
    for keys in (
        "context_length embedding_length feed_forward_length block_count vocab_size tensor_data_layout",
        "attention.head_count attention.head_count_kv attention.key_length attention.value_length",
        "attention.layer_norm_rms_epsilon attention.sliding_window rope.freq_base rope.dimension_count",
        "rope.scaling.original_context_length rope.scaling.finetuned",
    )
    for key in keys.split()
}


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        """The package's own reads on past the end of a damaged file, and is slow over a large vocabulary."""
        order = override_order or self.byte_order
        return np.frombuffer(self.data, np.dtype(dtype).newbyteorder(order), int(count), offset)


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        with np.errstate(over="ignore"):
            reader = _Reader(path)
        settings = Settings(path, {key: field.contents() for key, field in reader.fields.items()})
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{path} is truncated or damaged, or is a kind of GGUF that the `gguf` package cannot read "
            f"({error}).\n{AGAIN}"
        ) from error
    if reader.byte_order == "S":
        raise UserError(f"{path} is a big-endian GGUF file.\nUse the model's little-endian file.")
    if settings.values.get("split.count", 0) not in (0, 1):
        raise UserError(
            f"{path} is one part of a split model.\nJoin the parts with `llama-gguf-split --merge`."
        )
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    shape = _shape(settings, tensors)

    def read() -> Llama:
        floats = {name: _floats(path, tensor) for name, tensor in tensors.items()}
        last = max(reader.tensors, key=lambda tensor: tensor.data_offset)
        return assemble(path, shape, NAMING, floats, [last.name])

    def tokenizer(given: Path | None) -> Tokenizer:
        if given or "tokenizer.ggml.tokens" not in settings.values:
            return find_tokenizer(given, path, shape.vocabulary, marks_of(settings), padded=True)
        return own_tokenizer(settings, shape.vocabulary)

    return Checkpoint(path.stem, shape, read, tokenizer)


def _shape(settings: Settings, tensors: dict[str, gguf.ReaderTensor]) -> Shape:
    path = Path(settings.path)
    settings.require("general.architecture", "another architecture", "llama")
    if settings.values.get("general.type") == "adapter":
        raise UserError(f"{path} is a LoRA adapter, not a model.\nGive the model that it was made for.")
    for key, feature, *plain in _FEATURES:
        settings.require(key, feature, *plain)
    for key in sorted(settings.values.keys() - _PLAIN_KEYS - {key for key, *_ in _FEATURES}):
        if key.startswith("llama."):
            settings.require(key, "an unknown setting")
    if "rope_freqs.weight" in tensors:
        raise unsupported(path, "RoPE scaling (`rope_freqs.weight`)")
    if (embedding := tensors.get(NAMING["embedding"])) is None:
        raise UserError(f"{path} lacks the tensor `{NAMING['embedding']}`.\nGive a file with the weights.")

    dim, heads = settings.count("llama.embedding_length"), settings.count("llama.attention.head_count")
    shape = Shape(
        dim=dim,
        hidden=settings.count("llama.feed_forward_length"),
        layers=settings.count("llama.block_count", most=MAX_LAYERS),
        heads=heads,
        kv_heads=settings.count("llama.attention.head_count_kv", heads),
        head_size=settings.count("llama.attention.key_length", dim // heads),
        vocabulary=int(embedding.shape[-1]),
        max_context=settings.count("llama.context_length"),
        tied=True,
        rope_base=settings.number("llama.rope.freq_base", 10000),
        norm_epsilon=settings.number("llama.attention.layer_norm_rms_epsilon"),
    )
    settings.require("llama.rope.dimension_count", "RoPE on part of each head", shape.head_size)
    settings.require("llama.attention.value_length", "values of another size than its keys", shape.head_size)
    settings.require_full_attention("llama.attention.sliding_window", shape.max_context)
    check_tensors(path, shape, NAMING, {name: tuple(t.shape.tolist()[::-1]) for name, t in tensors.items()})
    # Some converters store a tied head twice. An untied one differs in its first row, so little is read.
    head = tensors.get(NAMING["classifier"], embedding)
    return replace(shape, tied=head is embedding or all(map(np.array_equal, head.data, embedding.data)))


def _floats(path: Path, tensor: gguf.ReaderTensor) -> Floats:
    try:
        with np.errstate(all="ignore"):  # `assemble` reports what is not finite
            return np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
    except NotImplementedError:
        raise UserError(
            f"{path} stores `{tensor.name}` as {tensor.tensor_type.name}, which `gguf` cannot read.\n"
            "Use the model's F16 or Q8_0 file."
        ) from None
