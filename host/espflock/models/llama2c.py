"""llama2.c's legacy checkpoint and its tokenizer file. Neither has a magic number, so sizes must add up."""

import math
import re
import struct
from dataclasses import fields
from pathlib import Path

import numpy as np

from espflock.errors import UserError
from espflock.models.llama import Block, Floats, Llama, Shape
from espflock.models.tokenizer import RESERVED_PIECES, Tokenizer

# dim, hidden, layers, heads, KV heads, vocabulary (negative when untied), context
_HEADER = struct.Struct("<7i")
_LONGEST_PIECE = struct.Struct("<I")
_PIECE = struct.Struct("<fI")  # score, bytes of text
_OPENING_BYTES = 64
# Far past any published Llama. Four printable characters, read as a number, are larger still.
_MAX_DIMENSION = 1 << 24
_MAX_LAYERS = 1 << 10
# Llama 2's 32,000 pieces take 0.4 MB.
_MAX_TOKENIZER_BYTES = 16_000_000

_TOKENIZER_OPENING = re.compile(rb"..\0\0....\x05\0\0\0<unk>", re.DOTALL)
_CONVERT = "Use the model's legacy .bin, which llama2.c's `export.py --version 0` writes from its checkpoint."
_DOWNLOAD = "Download the file itself; on Hugging Face its address has /resolve/ in place of /blob/."

# How a file begins, what it then is, and the cure.
_FOREIGN = (
    (rb"\Z", "empty", "Download or copy it again."),
    (rb"GGUF", "a GGUF model", _CONVERT),
    (rb"24ka\x01\0\0\0", "a llama2.c version 1 model", _CONVERT),
    (rb"24ka\x02\0\0\0", "a llama2.c version 2 (int8) model", _CONVERT),
    (rb'....\0\0\0\0\{\s*"', "a safetensors file", _CONVERT),
    (
        rb"PK\x03\x04",
        "a zip archive or a PyTorch checkpoint",
        f"Unpack an archive. {_CONVERT}",
    ),
    (rb"\x80[\x02-\x05][^\0]", "a Python pickle, which could run code", _CONVERT),
    (rb"\x1f\x8b\x08", "a gzip archive", "Unpack it first."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to get the file itself."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", "a web page", _DOWNLOAD),
    (
        rb"\n.\n\x05<unk>",
        "a SentencePiece tokenizer",
        "Convert it with llama2.c's `tokenizer.py --tokenizer-model FILE`, and put that beside the model.",
    ),
)


def is_model(path: Path) -> bool:
    """Judges by the header alone, so a truncated model counts."""
    try:
        _parse_header(path, _read(path, _OPENING_BYTES))
    except UserError:
        return False
    return True


def is_tokenizer(path: Path) -> bool:
    return bool(_TOKENIZER_OPENING.match(_read(path, _OPENING_BYTES)))


def read_shape(path: Path) -> Shape:
    """Checks the header against the file's length, and reads no weights."""
    opening = _read(path, _OPENING_BYTES)
    _refuse_foreign(path, opening, "a llama2.c legacy model")
    if _TOKENIZER_OPENING.match(opening):
        raise UserError(f"{path} is a tokenizer, not a model.\nGive the model's .bin file, or its folder.")
    shape = _parse_header(path, opening)
    expected = _HEADER.size + 4 * sum(math.prod(size) for size in _layout(shape).values())
    actual = path.stat().st_size
    if actual < expected:
        raise UserError(
            f"{path} is truncated: it has {actual:,} bytes, and its header calls for {expected:,}.\n"
            "Download or copy it again."
        )
    if actual > expected:
        raise UserError(
            f"{path} is too long: it has {actual:,} bytes, and its header calls for {expected:,}.\n"
            "It is damaged, or comes from a fork of llama2.c with another layout. "
            "Download or export it again."
        )
    return shape


def read_model(path: Path) -> Llama:
    shape = read_shape(path)
    values = np.frombuffer(_read(path), "<f4", offset=_HEADER.size)
    tensors: dict[str, Floats] = {}
    for name, size in _layout(shape).items():
        tensor, values = np.split(values, [math.prod(size)])
        if name != "rope" and not np.isfinite(tensor).all():
            raise UserError(
                f"{path} has NaN or infinite values in its `{name}` weights.\n"
                "The file is damaged, or its training diverged. "
                "Download it again, or export an earlier checkpoint."
            )
        tensors[name] = tensor.reshape(size)
    blocks = tuple(
        Block(**{field.name: tensors[field.name][layer] for field in fields(Block)})
        for layer in range(shape.layers)
    )
    classifier = tensors["embedding" if shape.tied else "classifier"]
    return Llama(shape, tensors["embedding"], blocks, tensors["final_gain"], classifier)


def write_model(path: Path, llama: Llama) -> None:
    shape = llama.shape
    vocabulary = shape.vocabulary if shape.tied else -shape.vocabulary
    header = (
        shape.dim,
        shape.hidden,
        shape.layers,
        shape.heads,
        shape.kv_heads,
        vocabulary,
        shape.max_context,
    )
    if shape != _parse_header(path, _HEADER.pack(*header)):
        raise ValueError(f"llama2.c's header cannot describe {shape}")
    speeds = shape.rope_base ** (-np.arange(0, shape.head_size, 2) / shape.head_size)
    angles = np.outer(np.arange(shape.max_context), speeds)
    tensors = {
        "embedding": llama.embedding,
        "final_gain": llama.final_gain,
        "rope": np.stack([np.cos(angles), np.sin(angles)]),
        "classifier": llama.classifier,
    }
    for field in fields(Block):
        tensors[field.name] = np.stack([getattr(block, field.name) for block in llama.blocks])
    weights = b"".join(tensors[name].astype("<f4").tobytes() for name in _layout(shape))
    path.write_bytes(_HEADER.pack(*header) + weights)


def read_tokenizer(path: Path) -> Tokenizer:
    data = _read(path, _MAX_TOKENIZER_BYTES + 1)
    _refuse_foreign(path, data[:_OPENING_BYTES], "a llama2.c tokenizer")
    if not _TOKENIZER_OPENING.match(data) or len(data) > _MAX_TOKENIZER_BYTES:
        raise UserError(
            f"{path} is not a llama2.c tokenizer.\n"
            "Give the one that came with the model, named like tokenizer.bin or tok512.bin."
        )
    try:
        pieces, scores = _parse_pieces(data)
    except (struct.error, ValueError) as error:
        raise UserError(f"{path} is a truncated or damaged tokenizer.\nDownload or copy it again.") from error
    if tuple(pieces[3 : len(RESERVED_PIECES)]) != RESERVED_PIECES[3:]:
        raise UserError(
            f"{path} lacks the byte pieces <0x00> to <0xFF> at ids 3 to 258.\n"
            "Train the tokenizer with byte fallback, and export it with a current llama2.c."
        )
    return Tokenizer(pieces, scores)


def write_tokenizer(path: Path, tokenizer: Tokenizer) -> None:
    pieces = [piece.encode() for piece in tokenizer.pieces]
    entries = (
        _PIECE.pack(score, len(piece)) + piece for score, piece in zip(tokenizer.scores, pieces, strict=True)
    )
    path.write_bytes(_LONGEST_PIECE.pack(max(map(len, pieces))) + b"".join(entries))


def _layout(shape: Shape) -> dict[str, tuple[int, ...]]:
    """The float32 tensors that follow the header, in order."""
    layers, dim, hidden = shape.layers, shape.dim, shape.hidden
    kv_dim = shape.kv_heads * shape.head_size
    layout = {
        "embedding": (shape.vocabulary, dim),
        "attention_gain": (layers, dim),
        "q": (layers, dim, dim),
        "k": (layers, kv_dim, dim),
        "v": (layers, kv_dim, dim),
        "o": (layers, dim, dim),
        "feedforward_gain": (layers, dim),
        "gate": (layers, hidden, dim),
        "down": (layers, dim, hidden),
        "up": (layers, hidden, dim),
        "final_gain": (dim,),
        "rope": (2, shape.max_context, shape.head_size // 2),  # cosines and sines, which readers skip
    }
    return layout if shape.tied else layout | {"classifier": (shape.vocabulary, dim)}


def _parse_header(path: Path, opening: bytes) -> Shape:
    def refusal(cause: str) -> UserError:
        return UserError(
            f"{path} is not a llama2.c legacy model: {cause}.\n"
            "Give a .bin file as llama2.c's train.py writes it, or download this one again."
        )

    if len(opening) < _HEADER.size:
        raise refusal(f"it ends after {len(opening)} bytes, inside the header")
    dim, hidden, layers, heads, kv_heads, vocabulary, context = _HEADER.unpack_from(opening)
    sizes = (dim, hidden, layers, heads, kv_heads, abs(vocabulary), context)
    if min(sizes) < 1 or max(sizes) > _MAX_DIMENSION or layers > _MAX_LAYERS:
        if not re.search(rb"[\0-\x08]", opening):
            raise refusal("it holds text")
        raise refusal(
            f"its header gives width {dim}, hidden width {hidden}, {layers} layers, {heads} heads, "
            f"{kv_heads} KV heads, vocabulary {abs(vocabulary)} and context {context}"
        )
    if dim % (2 * heads):
        raise refusal(f"its width of {dim} does not divide into {heads} heads of even size")
    if heads % kv_heads:
        raise refusal(f"its {heads} heads cannot share {kv_heads} KV heads equally")
    return Shape(dim, hidden, layers, heads, kv_heads, dim // heads, abs(vocabulary), context, vocabulary > 0)


def _parse_pieces(data: bytes) -> tuple[list[str], list[float]]:
    pieces: list[str] = []
    scores: list[float] = []
    offset = _LONGEST_PIECE.size
    while offset < len(data):
        score, length = _PIECE.unpack_from(data, offset)
        offset += _PIECE.size + length
        if length == 0 or offset > len(data) or math.isnan(score):
            raise ValueError(f"piece {len(pieces)}")
        pieces.append(data[offset - length : offset].decode())
        scores.append(score)
    return pieces, scores


def _refuse_foreign(path: Path, opening: bytes, wanted: str) -> None:
    for pattern, kind, cure in _FOREIGN:
        if re.match(pattern, opening, re.DOTALL):
            raise UserError(f"{path} is {kind}; espflock needs {wanted}.\n{cure}")


def _read(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}.\nCheck the path and its permissions."
        ) from error
