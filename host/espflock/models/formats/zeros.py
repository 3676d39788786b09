"""Zeros where weights should be. A download that sets its file's size first leaves them when it is cut off.

No model format has a checksum. Pruning, padding and new blocks leave zeros too, but in whole rows or columns.
"""

import re
from pathlib import Path

import numpy as np

from espflock.errors import UserError
from espflock.models.formats.files import AGAIN
from espflock.models.llama import Floats, Llama
from espflock.models.tokenizer import Tokenizer

_BEYOND_CHANCE = 64  # zeros in a row, even where most weights are pruned
_HOLE = 1024  # weights: a disk's block of float32
_PLACEHOLDER = re.compile(rb"<.+>|\[.+\]|")  # such as <pad>, which not every file marks as special


def has_tail(tensor: Floats, is_table: bool) -> bool:
    """Of the tensor that ends a file. A table's whole rows are left to `check_padding`."""
    if tensor.ndim == 1:
        return not tensor[-1]
    if is_table and tensor.any():
        tensor = tensor[: np.flatnonzero(tensor.any(axis=1))[-1] + 1]
    return not tensor.ravel()[-_BEYOND_CHANCE:].any()


def has_hole(tensor: Floats, is_table: bool) -> bool:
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
            raise refusal(model, f"the {name}")


def refusal(model: Path | str, tensor: str) -> UserError:
    return UserError(
        f"{model} has zeros in place of weights in {tensor}, as a download or a copy that was cut off leaves "
        f"them.\n{AGAIN}"
    )
