"""A tokenizer as `flock.vocabulary` reads it. docs/reference/formats.md gives the file."""

import struct
import zlib

from espflock.errors import UserError
from espflock.models.tokenizer.conversion import as_llama2c
from espflock.models.tokenizer.interface import Tokenizer, byte_of

_HEADER = struct.Struct("<5sBHI256H")
_ENTRY = struct.Struct("<IHH")


def board_file(tokenizer: Tokenizer, size: int) -> bytes:
    """`size` is the model's vocabulary, which may be padded."""
    if not (conversion := as_llama2c(tokenizer)):
        raise UserError(
            "A board cannot run this model's tokenizer: it has only merges in the manner of llama2.c.\n"
            "Use `espflock generate`, which tokenizes on the PC."
        )
    scored, order = conversion
    by_byte, merged = [order[0]] * 256, {}
    for new, (piece, token) in enumerate(zip(scored.pieces, order, strict=True)):
        if byte := byte_of(piece):
            by_byte[byte[0]] = token
        elif new not in scored.special:
            merged[piece.encode()] = token, scored.scores[new]
    by_score = {score: rank for rank, score in enumerate(sorted(set(scored.scores), reverse=True))}
    ranks = {token: by_score[score] for token, score in merged.values()}
    slots = [0] * (2 * len(merged) + 1)
    for piece_bytes, (token, _) in merged.items():
        slot = zlib.crc32(piece_bytes) % len(slots)
        while slots[slot]:
            slot = (slot + 1) % len(slots)
        slots[slot] = token + 1
    spellings = [tokenizer.spelling(token) for token in range(size)]
    place, entries = _HEADER.size + _ENTRY.size * size + 2 * len(slots), []
    for token, spelling in enumerate(spellings):
        entries.append(_ENTRY.pack(place, len(spelling), ranks.get(token, 0)))
        place += len(spelling)
    header = _HEADER.pack(b"FLKT\x01", tokenizer.adds_space, size, len(slots), *by_byte)
    return b"".join([header, *entries, struct.pack(f"<{len(slots)}H", *slots), *spellings])
