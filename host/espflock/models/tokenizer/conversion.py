"""One kind of tokenizer as another, for export or a board. Only one that gives the same ids counts."""

import struct
import zlib
from collections.abc import Iterator, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers

from espflock.models.tokenizer import ORDINARY_TEXT, SPACE_MARK, Marks, Tokenizer, byte_of, byte_pairs
from espflock.models.tokenizer.libraries import JsonTokenizer, SentencePieceTokenizer
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer

_WORDS_A_TEXT = 64
_MOST_TOKENS = 0xFFFD  # in a file of scored merges, which has two ranks of its own
_NEVER = -1e9  # the score of a piece that no merge makes
_HEADER = struct.Struct("<5sBHI256H")  # of a board's file
_ENTRY = struct.Struct("<IHH")


def as_json(tokenizer: Tokenizer) -> JsonTokenizer | None:
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer
    assert isinstance(tokenizer, ScoredTokenizer | SentencePieceTokenizer)
    same = range(tokenizer.size)
    return next((each for each in _json_forms(tokenizer) if _agree(tokenizer, each, same)), None)


def as_llama2c(tokenizer: Tokenizer) -> tuple[ScoredTokenizer, list[int]] | None:
    """With the old id of each new one, since run.c fixes those of the marks and the bytes."""
    end = tokenizer.end
    if end == tokenizer.start:
        end = min(tokenizer.special - {tokenizer.start, tokenizer.unknown}, default=end)
    if tokenizer.unknown is None or len({tokenizer.unknown, tokenizer.start, end}) < 3:
        return None
    pieces, scores = _pieces_and_scores(tokenizer)
    by_byte = {byte: token for token, piece in enumerate(pieces) if (byte := byte_of(piece))}
    first = [tokenizer.unknown, tokenizer.start, end, *(by_byte[byte] for byte in sorted(by_byte))]
    order = list(dict.fromkeys([*first, *range(tokenizer.size)]))
    new_pieces = [*RESERVED_PIECES[:3], *(pieces[token] for token in order[3:])]
    converted = ScoredTokenizer(new_pieces, [scores[token] for token in order])
    return (converted, order) if all(new_pieces) and _agree(tokenizer, converted, order) else None


def board_file(tokenizer: Tokenizer, size: int) -> bytes:
    """As `flock.vocabulary` or `flock.byte_pairs` reads it; docs/reference/formats.md gives the file.

    `size` is the model's vocabulary, which may be padded.
    """
    if isinstance(tokenizer, JsonTokenizer) and tokenizer.is_byte_level:
        return byte_pairs.board_file(tokenizer, size)
    if size > _MOST_TOKENS:
        raise byte_pairs.refusal(f"it has over {_MOST_TOKENS:,} tokens, and is not byte-level")
    if not (conversion := as_llama2c(tokenizer)):
        raise byte_pairs.refusal("it is not byte-level, and does not merge in the manner of llama2.c")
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


def _agree(original: Tokenizer, converted: Tokenizer, order: Sequence[int]) -> bool:
    """On prose, and on words made of the whole vocabulary."""
    spellings = (original.spelling(token) for token in range(original.size) if token not in original.special)
    words = [text for spelling in spellings if (text := spelling.decode(errors="ignore").strip()).isalnum()]
    plain = [word for word in words if word.isascii()]
    texts = [" ".join(plain[at : at + _WORDS_A_TEXT]) for at in range(0, len(plain), _WORDS_A_TEXT)]
    return all(same_ids(original, converted, order, text) for text in (ORDINARY_TEXT, *texts))


def same_ids(original: Tokenizer, converted: Tokenizer, order: Sequence[int], text: str) -> bool:
    return original.encode(text) == [order[token] for token in converted.encode(text)]


def _pieces_and_scores(tokenizer: Tokenizer) -> tuple[Sequence[str], Sequence[float]]:
    if isinstance(tokenizer, ScoredTokenizer | SentencePieceTokenizer):
        return tokenizer.pieces, tokenizer.scores
    assert isinstance(tokenizer, JsonTokenizer)
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
    merges = list(enumerate(tokenizer.settings["model"].get("merges", ())))
    ranks = {"".join(pair): -float(rank) for rank, pair in reversed(merges)}
    return [piece.replace(SPACE_MARK, " ") for piece in pieces], [ranks.get(p, _NEVER) for p in pieces]


def _json_forms(tokenizer: ScoredTokenizer | SentencePieceTokenizer) -> Iterator[JsonTokenizer]:
    """SentencePiece's library does not say which of its two methods a file uses."""
    pieces = [
        piece.strip() if token in tokenizer.special else piece.replace(" ", SPACE_MARK)
        for token, piece in enumerate(tokenizer.pieces)
    ]
    ids = {piece: token for token, piece in enumerate(pieces)}
    ordinary = {
        piece for piece, token in ids.items() if token not in tokenizer.special and not byte_of(piece)
    }
    merges = [
        (piece[:at], piece[at:])
        for piece in sorted(ordinary, key=lambda piece: (-tokenizer.scores[ids[piece]], ids[piece]))
        for at in range(len(piece) - 1, 0, -1)
        if piece[:at] in ordinary and piece[at:] in ordinary
    ]
    unknown, has_bytes = tokenizer.unknown or 0, any(map(byte_of, pieces))
    for model in (
        models.BPE(ids, merges, unk_token=pieces[unknown], fuse_unk=True, byte_fallback=has_bytes),
        models.Unigram(list(zip(pieces, tokenizer.scores, strict=True)), unknown, has_bytes),
    ):
        library = tokenizers.Tokenizer(model)
        prefix = [normalizers.Prepend(SPACE_MARK)] * tokenizer.adds_space
        library.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
        spelling = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        library.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", int(tokenizer.adds_space), 0)])
        library.add_special_tokens([pieces[token] for token in sorted(tokenizer.special)])
        yield JsonTokenizer(library, Marks(tokenizer.start, (tokenizer.end,), tuple(tokenizer.end_tokens)))
