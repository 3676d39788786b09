"""A byte-level tokenizer as the file that `flock.byte_pairs` reads. docs/reference/formats.md gives it."""

import itertools
import json
import struct
import zlib
from collections.abc import Mapping

from espflock.errors import UserError
from espflock.models.tokenizer.libraries import JsonTokenizer
from espflock.models.tokenizer.words import Cutting, character_table, cutting_of

MAGIC = b"FLKB\x01"

_HEADER = struct.Struct("<5sBBIIII")
_NEVER = 0xFFFFFF
_TOKENS_A_BUCKET = 4
_PLAIN_MODEL = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")  # must all be off
_PLAIN_TOKEN = ("single_word", "lstrip", "rstrip")  # likewise


def board_file(tokenizer: JsonTokenizer, size: int) -> bytes:
    """`size` is the model's vocabulary, which may be padded."""
    cutting, composes = _supported(tokenizer)
    spellings = [tokenizer.spelling(token) for token in range(size)]
    ranks, buckets = _ranks(tokenizer), size // _TOKENS_A_BUCKET + 1
    homes = [zlib.crc32(each) % buckets if at in ranks else buckets for at, each in enumerate(spellings)]
    place = _HEADER.size + 4 * (buckets + 1 + size)
    sizes, places, records = [place] + [0] * (buckets + 1), [0] * size, []
    for token in sorted(range(size), key=homes.__getitem__):
        fields = (len(spellings[token]), 2), (ranks.get(token, _NEVER), 3), (token, 3)
        records.append(
            b"".join(value.to_bytes(width, "little") for value, width in fields) + spellings[token]
        )
        places[token], place = place, place + len(records[-1])
        sizes[homes[token] + 1] += len(records[-1])
    ordinary = (each["id"] for each in tokenizer.settings["added_tokens"] if not each["special"])
    added = sorted((token for token in ordinary if token < size), key=lambda token: -len(spellings[token]))
    about = (cutting.digits, composes, max(map(len, spellings)), buckets, place, place + 4 * len(added))
    return b"".join(
        [
            _HEADER.pack(MAGIC, *about),
            struct.pack(f"<{buckets + 1 + size}I", *itertools.accumulate(sizes[:-1]), *places),
            *records,
            struct.pack(f"<{len(added)}I", *added),
            character_table(cutting.alone, composes),
        ]
    )


def refusal(cause: str) -> UserError:
    return UserError(
        f"A board cannot run this model's tokenizer: {cause}.\n"
        "Use `espflock generate` or `espflock chat`, which tokenize on the PC."
    )


def _supported(tokenizer: JsonTokenizer) -> tuple[Cutting, bool]:
    """With whether it first composes a text's characters."""
    settings = tokenizer.settings
    model, normalizer = settings["model"], settings["normalizer"] or {}
    if model["type"] != "BPE":
        raise refusal(f"its byte-level model is {model['type']}, and not BPE")
    if used := [key for key in _PLAIN_MODEL if model.get(key)]:
        raise refusal(f"its byte-level model has `{used[0]}`")
    steps = [step["type"] for step in normalizer.get("normalizers", [normalizer] if normalizer else [])]
    if others := [step for step in steps if step != "NFC"]:
        raise refusal(f"it has the normalizer {others[0]}")
    if not (cutting := cutting_of(settings["pre_tokenizer"])):
        raise refusal(
            "it cuts words otherwise than GPT-2, SmolLM, Llama 3 and Qwen do. "
            f"Its `pre_tokenizer` is {json.dumps(settings['pre_tokenizer'])[:400]}"
        )
    added = [each for each in settings["added_tokens"] if not each["special"]]
    for each in added:
        if used := [key for key in _PLAIN_TOKEN if each[key]]:
            raise refusal(f"its added token {each['content']!r} has `{used[0]}`")
    if len({each["normalized"] for each in added}) > 1:
        raise refusal("only some of its added tokens are `normalized`")
    return cutting, bool(steps)


def _ranks(tokenizer: JsonTokenizer) -> dict[int, int]:
    """Of each token that a word can become. Only a whole word becomes one whose rank is `_NEVER`.

    Bytes that no merge joins to their neighbours are merged as they would be alone. So a token only ever
    comes from the pair that its own bytes end in, and its spelling is enough to find that pair's rank.
    """
    model = tokenizer.settings["model"]
    merges = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    ranks = {}
    for piece, token in model["vocab"].items():
        rank = _last_merge(piece, merges)
        if token in tokenizer.special:
            if rank != _NEVER:
                raise refusal(f"its merges make the special token {piece!r}")
        elif rank != _NEVER or model.get("ignore_merges"):
            ranks[token] = rank
    return ranks


def _last_merge(piece: str, merges: Mapping[tuple[str, str], int]) -> int:
    parts, rank = list(piece), 0
    while len(parts) > 1 and rank != _NEVER:
        ranks = [merges.get(pair, _NEVER) for pair in itertools.pairwise(parts)]
        at = ranks.index(rank := min(ranks))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return rank
