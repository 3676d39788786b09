"""llama2.c's checkpoints: legacy, and versions 1 and 2. Legacy has no magic number, so sizes must add up."""

import functools
import math
import re
import struct
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from espflock.errors import UserError
from espflock.models.formats import files
from espflock.models.formats.checkpoint import (
    MAX_DIMENSION,
    MAX_LAYERS,
    Checkpoint,
    assemble,
    named_tensors,
    tensor_sizes,
)
from espflock.models.formats.tokenizer_files import find_tokenizer
from espflock.models.llama import Block, Floats, Llama, Shape
from espflock.models.tokenizer.scored import LLAMA2C_MARKS

# dim, hidden, layers, heads, KV heads, vocabulary (negative when untied), context
_LEGACY = struct.Struct("<7i")
# magic, version, those seven, whether tied, values to a scale; then padding
_VERSIONED = struct.Struct("<4si7iBi215x")
_MAGIC = b"24ka"

_NAMING = {field.name: f"layers.{{}}.{field.name}" for field in fields(Block)} | {
    name: name for name in ("embedding", "final_gain", "classifier", "rope")
}
# Each field is stored for all layers before the next.
_LEGACY_ORDER = "embedding attention_gain q k v o feedforward_gain gate down up final_gain rope classifier"
_VERSIONED_ORDER = "attention_gain feedforward_gain final_gain embedding q k v o gate down up classifier"


@dataclass(frozen=True)
class _Header:
    shape: Shape
    version: int = 0
    group: int = 0  # int8 values that share a float32 scale, in version 2

    @property
    def size(self) -> int:
        return _VERSIONED.size if self.version else _LEGACY.size

    def layout(self) -> dict[str, tuple[int, ...]]:
        """The tensors that follow, in order. `rope` holds cosines and sines, which readers skip."""
        shape = self.shape
        sizes = tensor_sizes(shape, _NAMING) | {"rope": (2, shape.max_context, shape.head_size // 2)}
        order = (_VERSIONED_ORDER if self.version else _LEGACY_ORDER).split()
        names = (_NAMING[field].format(layer) for field in order for layer in range(shape.layers))
        return {name: sizes[name] for name in names if name in sizes}

    def is_int8(self, size: tuple[int, ...]) -> bool:
        return self.version == 2 and len(size) == 2

    def bytes_of(self, size: tuple[int, ...]) -> int:
        count = math.prod(size)
        return count + 4 * (count // self.group) if self.is_int8(size) else 4 * count


def open_checkpoint(path: Path) -> Checkpoint:
    shape = _read_header(path).shape
    return Checkpoint(
        path.stem,
        shape,
        lambda: read_model(path),
        lambda: [path],
        lambda given: find_tokenizer(given, path, shape.vocabulary, LLAMA2C_MARKS),
    )


def is_model(path: Path) -> bool:
    """Judges by the header alone, so a truncated model counts."""
    try:
        _parse_header(path, files.read_bytes(path, _VERSIONED.size))
    except UserError:
        return False
    return True


def read_model(path: Path) -> Llama:
    header = _read_header(path)
    file, offset = files.ArrayFile(path), header.size

    def read(size: tuple[int, ...], offset: int) -> Floats:
        count = math.prod(size)
        if not header.is_int8(size):
            return file.read("<f4", count, offset).reshape(size)
        groups = file.read(np.int8, count, offset).reshape(-1, header.group)
        with np.errstate(all="ignore"):  # `assemble` reports what is not finite
            values: Floats = groups * file.read("<f4", len(groups), offset + count)[:, None]
        return values.reshape(size)

    tensors = {}
    for name, size in header.layout().items():
        if name != "rope":
            tensors[name] = functools.partial(read, size, offset)
        offset += header.bytes_of(size)
    return assemble(path, header.shape, _NAMING, tensors, last=[*tensors][-1:])


def write_model(path: Path, llama: Llama) -> None:
    """In the legacy format, the one that run.c reads."""
    shape = llama.shape
    vocabulary = shape.vocabulary if shape.tied else -shape.vocabulary
    sizes = (shape.dim, shape.hidden, shape.layers, shape.heads, shape.kv_heads, vocabulary)
    opening = _LEGACY.pack(*sizes, shape.max_context)
    header = _parse_header(path, opening)
    if shape != header.shape:
        raise ValueError(f"llama2.c's header cannot describe {shape}")
    speeds = shape.rope_base ** (-np.arange(0, shape.head_size, 2) / shape.head_size)
    angles = np.outer(np.arange(shape.max_context), speeds)
    tensors = named_tensors(llama, _NAMING) | {"rope": np.stack([np.cos(angles), np.sin(angles)])}
    with path.open("wb") as file:
        file.write(opening)
        file.writelines(tensors[name].astype("<f4").tobytes() for name in header.layout())


def _read_header(path: Path) -> _Header:
    """Checks it against the file's length, and reads no weights."""
    files.refuse_unusable(path)
    header = _parse_header(path, files.read_bytes(path, _VERSIONED.size))
    expected = header.size + sum(map(header.bytes_of, header.layout().values()))
    actual = path.stat().st_size
    lengths = f"it has {actual:,} bytes, and its header calls for {expected:,}"
    if actual < expected:
        raise UserError(f"{path} is truncated: {lengths}.\n{files.AGAIN}")
    if actual > expected:
        raise UserError(
            f"{path} is too long: {lengths}.\n"
            "It is damaged, or comes from a fork of llama2.c with another layout. "
            "Download or export it again."
        )
    return header


def _parse_header(path: Path, opening: bytes) -> _Header:
    def refusal(cause: str) -> UserError:
        return UserError(
            f"{path} is not a model that espflock can read: {cause}.\n"
            "Give a llama2.c .bin file, a GGUF file or a Hugging Face folder, or download this one again."
        )

    versioned = opening.startswith(_MAGIC)
    if len(opening) < (_VERSIONED if versioned else _LEGACY).size:
        raise refusal(f"it ends after {len(opening)} bytes, inside the header")
    if versioned:
        _, version, *sizes, tied, group = _VERSIONED.unpack_from(opening)
        if version not in (1, 2):
            raise refusal(f"it is in version {version} of llama2.c's format, and only 0 to 2 are known")
    else:
        version, group, sizes = 0, 0, list(_LEGACY.unpack_from(opening))
        tied, sizes[5] = sizes[5] > 0, abs(sizes[5])
    dim, hidden, layers, heads, kv_heads, vocabulary, context = sizes
    if min(sizes) < 1 or max(sizes) > MAX_DIMENSION or layers > MAX_LAYERS:
        if not re.search(rb"[\0-\x08]", opening):
            raise refusal("it holds text")
        raise refusal(
            f"its header gives width {dim}, hidden width {hidden}, {layers} layers, {heads} heads, "
            f"{kv_heads} KV heads, vocabulary {vocabulary} and context {context}"
        )
    if dim % (2 * heads):
        raise refusal(f"its width of {dim} does not divide into {heads} heads of even size")
    if heads % kv_heads:
        raise refusal(f"its {heads} heads cannot share {kv_heads} KV heads equally")
    shape = Shape(dim, hidden, layers, heads, kv_heads, dim // heads, vocabulary, context, bool(tied))
    header = _Header(shape, version, group)
    matrices = filter(header.is_int8, header.layout().values())
    if any(group < 1 or math.prod(size) % group for size in matrices):
        raise refusal(f"its matrices do not divide into groups of {group}")
    return header
