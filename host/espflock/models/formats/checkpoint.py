"""What every importer delivers, and the checks that they share.

No model format has a checksum. A download that sets its file's size first leaves zeros when it is cut off.
Pruning, padding and new blocks leave zeros too, but in whole rows or columns.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from espflock.errors import UserError
from espflock.models.formats.files import AGAIN
from espflock.models.llama import BLOCKS, Block, Floats, Llama, Shape, block_sizes, blocks_of, peak, row_runs
from espflock.models.tokenizer import Marks, Tokenizer

# Far past any published Llama. Four printable characters, read as a number, are larger still.
MAX_DIMENSION = 1 << 24
MAX_LAYERS = 1 << 10

_BEYOND_CHANCE = 64  # zeros in a row, even where most weights are pruned
_HOLE = 1024  # weights: a disk's block of float32
_PLACEHOLDER = re.compile(rb"<.+>|\[.+\]|")  # such as <pad>, which not every file marks as special

# A format's name for each field of Llama and Block; the latter have {} for the layer.
Naming = Mapping[str, str]
Tensors = Mapping[str, Callable[[], Floats]]  # each is read when it is called


@dataclass(frozen=True)
class Checkpoint:
    """A model whose weights have not been read yet."""

    name: str
    shape: Shape
    read: Callable[[], Llama]
    weights: Callable[[], list[Path]]  # the files that `read` reads
    tokenizer: Callable[[Path | None], Tokenizer]  # from the file given, or else the model's own
    hugging_face: str | None = None  # the hub name or folder, if `transformers` can load it as it is
    factor: float = 1  # of attention's scores, which `read` puts into the queries


def unsupported(path: Path | str, what: str) -> UserError:
    return UserError(
        f"{path} has {what}, which espflock does not implement.\n"
        "Use a Llama, Qwen2 or Qwen3 model, with RMSNorm, SwiGLU, RoPE and full attention."
    )


@dataclass(frozen=True)
class Settings:
    """A file's keys and values. A value of None counts as absent."""

    path: Path | str
    values: Mapping[str, Any]

    def count(self, key: str, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise self._refusal(key, f"a whole number from 1 to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e30:
            raise self._refusal(key, "a number, and not negative")
        return float(str(np.float32(value)))  # so that 1e-5 is the same whether a file has 32 bits or 64

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._get(key, default), bool):
            raise self._refusal(key, "true or false")
        return value

    def marks(self, start: str, *ends: str) -> Marks:
        def ids(key: str) -> list[int]:
            value = self._get(key, [])
            tokens = value if isinstance(value, list) else [value]
            if any(type(token) not in (int, float) or token % 1 for token in tokens):
                raise self._refusal(key, "a token's id, or a list of them")
            return list(map(int, tokens))

        return Marks(next(iter(ids(start)), None), tuple(token for key in ends for token in ids(key)))

    def require(self, key: str, feature: str, *plain: Any) -> None:
        """Refuses `feature` by name unless the key is absent, or has one of the `plain` values."""
        if self.values.get(key) not in (None, *plain):
            raise unsupported(self.path, f"{feature} (`{key}` is {self._shown(key)})")

    def require_full_attention(self, key: str, context: int) -> None:
        if self.values.get(key) and self.count(key) < context:
            self.require(key, "sliding-window attention")

    def _get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def _shown(self, key: str) -> str:
        shown = json.dumps(self.values[key], default=str)
        return shown if len(shown) <= 120 else f"{shown[:120]}..."

    def _refusal(self, key: str, wanted: str) -> UserError:
        found = f"has {self._shown(key)} for" if key in self.values else "lacks"
        return UserError(f"{self.path} {found} `{key}`, which must be {wanted}.\n{AGAIN}")


def tensor_sizes(shape: Shape, naming: Naming) -> dict[str, tuple[int, ...]]:
    table = (shape.vocabulary, shape.dim)
    sizes = {naming["embedding"]: table, naming["final_gain"]: (shape.dim,)}
    for field, size in block_sizes(shape).items():
        sizes |= {naming[field].format(layer): size for layer in range(shape.layers)}
    return sizes if shape.tied else sizes | {naming["classifier"]: table}


def check_tensors(path: Path, shape: Shape, naming: Naming, found: Mapping[str, tuple[int, ...]]) -> None:
    """`found` has the size of each tensor in the file. One that would go unused is a feature that we lack."""
    known = tensor_sizes(replace(shape, tied=False), naming)
    for name, size in found.items():
        if name not in known:
            raise unsupported(
                path, f"{'a bias' if name.endswith('bias') else 'an unknown tensor'} (`{name}`)"
            )
        if size != known[name]:
            raise UserError(
                f"{path} has a tensor `{name}` of size {size}, where its settings call for {known[name]}.\n"
                "The settings and the weights do not belong together. Download the model again."
            )
    if missing := [name for name in tensor_sizes(shape, naming) if name not in found]:
        raise UserError(f"{path} lacks the tensor `{missing[0]}`.\n{AGAIN}")


def zero_biases(shape: Shape, naming: Naming) -> dict[str, Floats]:
    """For the output of attention, which has none in Qwen2."""
    return {naming["o_bias"].format(layer): np.zeros(shape.dim, np.float32) for layer in range(shape.layers)}


def pairs_to_halves(rows: Floats, head_size: int) -> Floats:
    """Our RoPE turns a head's rows 2i and 2i + 1 together; Hugging Face's turns rows i and i + size / 2."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def halves_to_pairs(rows: Floats, head_size: int) -> Floats:
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def reordered(llama: Llama, order: Callable[[Floats, int], Floats]) -> Llama:
    """With all that belongs to the queries and the keys in that order."""
    names = [name for name in block_sizes(llama.shape) if name[0] in "qk"]
    size = llama.shape.head_size
    return llama.with_blocks(
        lambda _, block: replace(block, **{n: order(getattr(block, n), size) for n in names})
    )


def assemble(path: Path, shape: Shape, naming: Naming, tensors: Tensors, last: Collection[str]) -> Llama:
    """`last` names the tensor that ends each file. A head that equals the embedding is tied."""
    tables = {}
    for name, read in tensors.items():
        if not math.isfinite(peak(tensor := read())):
            raise UserError(
                f"{path} has NaN or infinite values in its `{name}` weights.\n"
                "The file is damaged, or its training diverged. "
                "Download it again, or export an earlier checkpoint."
            )
        is_table = name in (naming["embedding"], naming["classifier"])
        if name.endswith("bias"):  # which may well be zeros
            continue
        if _has_hole(tensor, is_table) or (name in last and _has_tail(tensor, is_table)):
            raise _cut_off(path, f"`{name}`")
        if is_table:
            tables[name] = tensor

    def block(layer: int) -> Block:
        own = {field: tensors[naming[field].format(layer)]() for field in block_sizes(shape)}
        return BLOCKS[shape.attention](**own)

    embedding = tables[naming["embedding"]]
    classifier = tables.get(naming["classifier"], embedding)
    tied = all(np.array_equal(classifier[run], embedding[run]) for run in row_runs(embedding))
    blocks, final_gain = blocks_of(shape, block), tensors[naming["final_gain"]]()
    return Llama(replace(shape, tied=tied), embedding, blocks, final_gain, embedding if tied else classifier)


def _has_tail(tensor: Floats, is_table: bool) -> bool:
    """Of the tensor that ends a file. A table's whole rows are left to `check_padding`."""
    if tensor.ndim == 1:
        return not tensor[-1]
    if is_table and tensor.any():
        tensor = tensor[: np.flatnonzero(tensor.any(axis=1))[-1] + 1]
    return not tensor.ravel()[-_BEYOND_CHANCE:].any()


def _has_hole(tensor: Floats, is_table: bool) -> bool:
    """A long run of zeros that begins or ends inside a row, or one that leaves nothing of a gain or table."""
    if not tensor.any():
        return tensor.ndim == 1 or is_table
    if tensor.ndim == 1 or tensor.size - np.count_nonzero(tensor) < _HOLE:
        return False
    live = tensor[:, tensor.any(axis=0)] != 0
    width = live.shape[1]
    edges = np.flatnonzero(np.diff(live.ravel(), prepend=True, append=True))
    starts, ends = edges[::2], edges[1::2]
    inside_a_row = np.maximum(-starts % width, ends % width)
    # A row beside an empty one may end in zeros by chance, which is likelier the more of them there are.
    share = 1 - live[live.any(axis=1)].mean()
    return bool(((ends - starts >= _HOLE) & (share**inside_a_row < 1e-9)).any())


def check_padding(model: Path | str, llama: Llama, tokenizer: Tokenizer) -> None:
    """A vocabulary may be rounded up with rows of zeros, but only past the last token that spells text."""
    ordinary = (token for token in reversed(range(tokenizer.size)) if token not in tokenizer.special)
    last = next((token for token in ordinary if not _PLACEHOLDER.fullmatch(tokenizer.spelling(token))), 0)
    for name, table in (("embedding", llama.embedding), ("classifier", llama.classifier)):
        if not table[last:].any():
            raise _cut_off(model, f"the {name}")


def _cut_off(model: Path | str, tensor: str) -> UserError:
    return UserError(
        f"{model} has zeros in place of weights in {tensor}, as a download or a copy that was cut off leaves "
        f"them.\n{AGAIN}"
    )


def named_tensors(llama: Llama, naming: Naming) -> dict[str, Floats]:
    """The reverse of `assemble`."""
    tensors = {naming["embedding"]: llama.embedding, naming["final_gain"]: llama.final_gain}
    for layer, block in enumerate(llama.blocks):
        tensors |= {naming[field].format(layer): tensor for field, tensor in vars(block).items()}
    return tensors if llama.shape.tied else tensors | {naming["classifier"]: llama.classifier}
