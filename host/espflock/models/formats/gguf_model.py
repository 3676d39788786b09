"""GGUF models of Llama, Qwen2 and Qwen3, and the tokenizers in them, through the `gguf` package.

llama.cpp's converter puts the rows of a Llama's q and k in our order, and leaves Qwen's as they were.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from gguf import TokenType
from numpy.typing import DTypeLike, NDArray
from tokenizers import AddedToken, Regex, pre_tokenizers

from espflock.errors import UserError
from espflock.models.formats import rope
from espflock.models.formats.checkpoint import (
    MAX_LAYERS,
    Checkpoint,
    Settings,
    assemble,
    check_tensors,
    halves_to_pairs,
    reordered,
    zero_biases,
)
from espflock.models.formats.files import AGAIN, ArrayFile
from espflock.models.formats.tokenizer_files import find_tokenizer
from espflock.models.llama import BIASED, NORMED, Floats, Llama, Shape, with_scores_times
from espflock.models.tokenizer import SPACE_MARK, Marks, Tokenizer
from espflock.models.tokenizer.libraries import JsonTokenizer
from espflock.models.tokenizer.scored import ScoredTokenizer
from espflock.models.tokenizer.words import DIGIT, GPT2_WORDS, LLAMA3_WORDS, QWEN2_WORDS

NAMING = {
    "embedding": "token_embd.weight",
    "attention_gain": "blk.{}.attn_norm.weight",
    **{name: f"blk.{{}}.attn_{name}.weight" for name in "qkv"},
    "o": "blk.{}.attn_output.weight",
    **{f"{name}_bias": f"blk.{{}}.attn_{name}.bias" for name in "qkv"},
    "o_bias": "blk.{}.attn_output.bias",
    **{f"{name}_gain": f"blk.{{}}.attn_{name}_norm.weight" for name in "qk"},
    "feedforward_gain": "blk.{}.ffn_norm.weight",
    **{name: f"blk.{{}}.ffn_{name}.weight" for name in ("gate", "up", "down")},
    "final_gain": "output_norm.weight",
    "classifier": "output.weight",
}

_DIVISORS = "rope_freqs.weight"

# A key after the architecture's name, the feature that it turns on, and the values that leave it off.
_FEATURES = (
    ("expert_count", "a mixture of experts", 0),
    ("expert_used_count", "a mixture of experts", 0),
    ("rope.scaling.type", "a kind of RoPE scaling", "none", "linear", "yarn"),
    ("attention.causal", "attention to later tokens", True),
)
# Those that are read below, or change nothing.
_PLAIN_KEYS = {
    key
    for keys in (
        "context_length embedding_length feed_forward_length block_count vocab_size tensor_data_layout",
        "attention.head_count attention.head_count_kv attention.key_length attention.value_length",
        "attention.layer_norm_rms_epsilon attention.sliding_window rope.freq_base rope.dimension_count",
        "rope.scaling.original_context_length rope.scaling.finetuned rope.scaling.factor rope.scale_linear",
        "rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow",
    )
    for key in keys.split()
}

# The file holds only the name of the patterns that cut text into words before any merge.
_WORD_PATTERNS = {
    "gpt-2": (GPT2_WORDS,),
    "qwen2": (QWEN2_WORDS,),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (DIGIT, GPT2_WORDS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (LLAMA3_WORDS,)),
}
_SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)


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
    divisors = tensors.pop(_DIVISORS, None)
    shape, factor = _scaled(_shape(settings, tensors), settings, divisors)

    def read() -> Llama:
        file = ArrayFile(path)
        floats: dict[str, Callable[[], Floats]] = {name: each.copy for name, each in _zeros(shape).items()}
        floats |= {name: functools.partial(_floats, file, tensor) for name, tensor in tensors.items()}
        last = max(reader.tensors, key=lambda tensor: tensor.data_offset)
        llama = with_scores_times(assemble(path, shape, NAMING, floats, [last.name]), factor)
        return llama if _architecture(settings) == "llama" else reordered(llama, halves_to_pairs)

    def tokenizer(given: Path | None) -> Tokenizer:
        if given or "tokenizer.ggml.tokens" not in settings.values:
            return find_tokenizer(given, path, shape.vocabulary, _marks(settings), padded=True)
        own = _own_tokenizer(settings, shape.vocabulary)
        own.take_chat(settings.values.get("tokenizer.chat_template"))
        return own

    return Checkpoint(path.stem, shape, read, lambda: [path], tokenizer, factor=factor)


def _architecture(settings: Settings) -> str:
    settings.require("general.architecture", "another architecture", "llama", "qwen2", "qwen3")
    return str(settings.values.get("general.architecture") or "llama")


def _shape(settings: Settings, tensors: dict[str, gguf.ReaderTensor]) -> Shape:
    path, own = Path(settings.path), _architecture(settings)
    if settings.values.get("general.type") == "adapter":
        raise UserError(f"{path} is a LoRA adapter, not a model.\nGive the model that it was made for.")
    for key, feature, *plain in _FEATURES:
        settings.require(f"{own}.{key}", feature, *plain)
    known = {f"{own}.{key}" for key in (*_PLAIN_KEYS, *(key for key, *_ in _FEATURES))}
    for key in sorted(settings.values.keys() - known):
        if key.startswith(f"{own}."):
            settings.require(key, "an unknown setting")
    if (embedding := tensors.get(NAMING["embedding"])) is None:
        raise UserError(f"{path} lacks the tensor `{NAMING['embedding']}`.\nGive a file with the weights.")

    dim, heads = settings.count(f"{own}.embedding_length"), settings.count(f"{own}.attention.head_count")
    plain_kind = BIASED if NAMING["q_bias"].format(0) in tensors else Shape.attention
    shape = Shape(
        dim=dim,
        hidden=settings.count(f"{own}.feed_forward_length"),
        layers=settings.count(f"{own}.block_count", most=MAX_LAYERS),
        heads=heads,
        kv_heads=settings.count(f"{own}.attention.head_count_kv", heads),
        head_size=settings.count(f"{own}.attention.key_length", dim // heads),
        vocabulary=int(embedding.shape[-1]),
        max_context=settings.count(f"{own}.context_length"),
        tied=True,
        rope_base=settings.number(f"{own}.rope.freq_base", 10000),
        norm_epsilon=settings.number(f"{own}.attention.layer_norm_rms_epsilon"),
        attention=NORMED if own == "qwen3" else plain_kind,
    )
    settings.require(f"{own}.rope.dimension_count", "RoPE on part of each head", shape.head_size)
    settings.require(f"{own}.attention.value_length", "values of another size than its keys", shape.head_size)
    settings.require_full_attention(f"{own}.attention.sliding_window", shape.max_context)
    sizes = {name: each.shape for name, each in _zeros(shape).items()}
    check_tensors(path, shape, NAMING, sizes | {n: tuple(t.shape.tolist()[::-1]) for n, t in tensors.items()})
    # Some converters store a tied head twice. An untied one differs in its first row, so little is read.
    head = tensors.get(NAMING["classifier"], embedding)
    return replace(shape, tied=head is embedding or all(map(np.array_equal, head.data, embedding.data)))


def _zeros(shape: Shape) -> dict[str, Floats]:
    """Those that a file may leave out."""
    return zero_biases(shape, NAMING) if shape.attention == BIASED else {}


def _scaled(shape: Shape, settings: Settings, stored: gguf.ReaderTensor | None) -> tuple[Shape, float]:
    """With the factor of its scores. As in llama.cpp, a factor with no kind is linear, and 0 is none."""
    own, path = f"{_architecture(settings)}.rope", Path(settings.path)
    factor = settings.number(f"{own}.scaling.factor", settings.number(f"{own}.scale_linear", 0)) or 1
    kind = settings.values.get(f"{own}.scaling.type", "linear")
    config = {"rope_type": kind, "factor": factor} if kind != "none" and factor != 1 else {}
    if config and kind == "yarn":
        config |= {
            name: settings.values.get(f"{own}.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")
        }
        config["original_max_position_embeddings"] = settings.values.get(
            f"{own}.scaling.original_context_length"
        )
    scaling = rope.scaling(Settings(path, config), shape)
    if stored is None:
        return replace(shape, rope_divisors=scaling.divisors), scaling.factor
    if stored.shape.tolist() != [shape.head_size // 2]:
        raise UserError(f"{path} has a `{_DIVISORS}` that is not one number for each pair of RoPE.\n{AGAIN}")
    divisors = _floats(ArrayFile(path), stored) * (scaling.divisors or 1)
    return replace(shape, rope_divisors=rope.divisors_of(divisors.tolist())), scaling.factor


def _floats(file: ArrayFile, tensor: gguf.ReaderTensor) -> Floats:
    data = file.read(tensor.data.dtype, tensor.data.size, tensor.data_offset).reshape(tensor.data.shape)
    try:
        with np.errstate(all="ignore"):  # `assemble` reports what is not finite
            return np.asarray(gguf.dequantize(data, tensor.tensor_type), np.float32)
    except NotImplementedError:
        raise UserError(
            f"{file.path} stores `{tensor.name}` as {tensor.tensor_type.name}, which `gguf` cannot read."
            "\nUse the model's F16 or Q8_0 file."
        ) from None


def _marks(settings: Settings) -> Marks:
    marks = settings.marks(*(f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom")))
    if settings.values.get("tokenizer.ggml.model") == "llama":  # llama.cpp's defaults
        return Marks(1 if marks.start is None else marks.start, marks.ends or (2,))
    return marks


def _own_tokenizer(settings: Settings, vocabulary: int) -> Tokenizer:
    """Of llama.cpp's kinds, `llama` is SentencePiece's and `gpt2` is byte-level."""
    kind = settings.values.get("tokenizer.ggml.model")
    if kind not in ("llama", "gpt2"):
        raise _unknown(settings, "tokenizer.ggml.model")
    pieces = _column(settings, "tokens", vocabulary, str)
    types = _column(settings, "token_type", vocabulary, int, TokenType.NORMAL)
    special = [token for token in range(vocabulary) if types[token] in _SPECIAL_TYPES]
    whole = [token for token in range(vocabulary) if types[token] == TokenType.USER_DEFINED]
    if kind == "gpt2":
        return _byte_level(settings, pieces, special, whole)
    scores = _column(settings, "scores", vocabulary, float, 0.0)
    if len({scores[token] for token in range(vocabulary) if types[token] == TokenType.NORMAL}) == 1:
        # Converted from a tokenizer.json, which has no scores, but numbers its pieces in order of merging.
        scores = [-float(token) for token in range(vocabulary)]
    return ScoredTokenizer(
        [piece.replace(SPACE_MARK, " ") for piece in pieces],
        scores,
        _marks(settings),
        special,
        types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else 0,
        whole,
        " " if settings.flag("tokenizer.ggml.add_space_prefix", True) else "",
    )


def _byte_level(settings: Settings, pieces: list[str], special: list[int], whole: list[int]) -> Tokenizer:
    patterns = _WORD_PATTERNS.get(str(settings.values.get("tokenizer.ggml.pre")))
    if not patterns:
        raise _unknown(settings, "tokenizer.ggml.pre")
    try:
        model = tokenizers.models.BPE(
            {piece: token for token, piece in enumerate(pieces)},
            [merge.partition(" ")[::2] for merge in settings.values["tokenizer.ggml.merges"]],
            ignore_merges=LLAMA3_WORDS in patterns,
        )
    except Exception as error:  # the library raises nothing narrower
        raise _damaged(settings, "merges") from error
    library = tokenizers.Tokenizer(model)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    library.decoder = tokenizers.decoders.ByteLevel()
    library.add_special_tokens([pieces[token] for token in special])
    library.add_tokens([AddedToken(pieces[token], normalized=False) for token in whole])
    return JsonTokenizer(library, _marks(settings))


def _column(settings: Settings, name: str, size: int, kind: type, default: Any = None) -> list[Any]:
    values = settings.values.get(f"tokenizer.ggml.{name}", [default] * size)
    if not (isinstance(values, list) and len(values) == size and isinstance(values[0], kind)):
        raise _damaged(settings, name)
    return values


def _damaged(settings: Settings, name: str) -> UserError:
    return UserError(
        f"{settings.path} has a `tokenizer.ggml.{name}` that does not fit its vocabulary.\n"
        f"{AGAIN} Or give --tokenizer the original model's."
    )


def _unknown(settings: Settings, key: str) -> UserError:
    return UserError(
        f"{settings.path} has a kind of tokenizer that espflock does not know: "
        f"`{key}` is {settings.values.get(key, 'missing')}.\n"
        "Give --tokenizer the original model's tokenizer.json."
    )
