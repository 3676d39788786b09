"""The tokenizer inside a GGUF file: llama.cpp's `llama` (SentencePiece) and `gpt2` (byte-level) kinds."""

from typing import Any

from gguf import TokenType

from espflock.errors import UserError
from espflock.models.formats.checkpoint import Settings
from espflock.models.formats.files import AGAIN
from espflock.models.tokenizer import SPACE_MARK, Marks, Tokenizer
from espflock.models.tokenizer.scored import ScoredTokenizer

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The file holds only the name of the patterns that cut text into words before any merge.
_WORD_PATTERNS = {
    "gpt-2": (_GPT2_WORDS,),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2_WORDS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3_WORDS,)),
}
_SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)


def marks_of(settings: Settings) -> Marks:
    marks = settings.marks(*(f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom")))
    if settings.values.get("tokenizer.ggml.model") == "llama":  # llama.cpp's defaults
        return Marks(1 if marks.start is None else marks.start, marks.ends or (2,))
    return marks


def own_tokenizer(settings: Settings, vocabulary: int) -> Tokenizer:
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
        marks_of(settings),
        special,
        types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else 0,
        whole,
        " " if settings.flag("tokenizer.ggml.add_space_prefix", True) else "",
    )


def _byte_level(settings: Settings, pieces: list[str], special: list[int], whole: list[int]) -> Tokenizer:
    import tokenizers
    from tokenizers import AddedToken, Regex, pre_tokenizers

    from espflock.models.tokenizer.libraries import JsonTokenizer

    patterns = _WORD_PATTERNS.get(str(settings.values.get("tokenizer.ggml.pre")))
    if not patterns:
        raise _unknown(settings, "tokenizer.ggml.pre")
    try:
        model = tokenizers.models.BPE(
            {piece: token for token, piece in enumerate(pieces)},
            [merge.partition(" ")[::2] for merge in settings.values["tokenizer.ggml.merges"]],
            ignore_merges=_LLAMA3_WORDS in patterns,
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
    return JsonTokenizer(library, marks_of(settings))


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
