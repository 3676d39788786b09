"""Finding a model's tokenizer, and reading each kind of file."""

import json
import math
import struct
from collections.abc import Collection
from pathlib import Path

import tokenizers

from espflock.errors import UserError
from espflock.models.formats import files
from espflock.models.formats.files import Kind
from espflock.models.tokenizer import ORDINARY_TEXT, Marks, Tokenizer
from espflock.models.tokenizer.libraries import JsonTokenizer, SentencePieceTokenizer
from espflock.models.tokenizer.scored import LLAMA2C_MARKS, ScoredTokenizer

_LONGEST_PIECE = struct.Struct("<I")
_PIECE = struct.Struct("<fI")  # score, bytes of text
_COMPANION = "-tokenizer.bin"
_MOST_PADDING = 0.1  # of a vocabulary that was rounded up
_THE_RIGHT_ONE = "Give --tokenizer the one that the model was trained with."


def find_tokenizer(
    given: Path | None, model: Path, vocabulary: int, marks: Marks, padded: bool = False
) -> Tokenizer:
    """`given`, or else the one beside `model`. A `padded` vocabulary may have rows that no token uses."""

    def read(path: Path) -> Tokenizer:
        tokenizer = read_tokenizer(path, marks)
        spare = range(vocabulary, tokenizer.size)
        unused = all(token in tokenizer.special - tokenizer.end_tokens for token in spare)
        if tokenizer.size != vocabulary and not (
            padded and unused and tokenizer.size >= (1 - _MOST_PADDING) * vocabulary
        ):
            raise UserError(
                f"The tokenizer {path} has {tokenizer.size:,} tokens, but {model.name} has {vocabulary:,}.\n"
                f"{_THE_RIGHT_ONE}"
            )
        if marks.ends[:1] == (marks.start,):
            tokenizer.end = tokenizer.start
        return tokenizer

    if given and not given.is_dir():
        return read(given)
    if not given and model.is_file() and companion_of(model).is_file():
        return read(companion_of(model))
    folder = given or (model if model.is_dir() else model.parent)
    if padded and (folder / "tokenizer.json").is_file():  # as in `transformers`, it comes before any other
        return read(folder / "tokenizer.json")
    fitting: dict[Path, Tokenizer] = {}
    rejections = []
    for path in tokenizers_in(folder):
        try:
            fitting[path] = read(path)
        except UserError as error:
            rejections.append(str(error).replace("\n", " "))
    if not fitting:
        cause = f"Found no tokenizer of {vocabulary:,} tokens in {folder.absolute()}."
        cure = "Put the model's own tokenizer (.json, .model or .bin) there, or give --tokenizer FILE."
        raise UserError("\n".join([cause, *rejections, cure]))
    fitting = {path: fitting[path] for path in preferred(fitting)}
    if len({_behaviour(tokenizer) for tokenizer in fitting.values()} if len(fitting) > 1 else ()) > 1:
        raise UserError(
            f"Several tokenizers in {folder.absolute()} have {vocabulary:,} tokens: "
            f"{', '.join(path.name for path in fitting)}.\n{_THE_RIGHT_ONE}"
        )
    return next(iter(fitting.values()))


def companion_of(model: Path) -> Path:
    """Where `export` puts a model's tokenizer. One that is there comes before any other."""
    return model.with_name(model.stem + _COMPANION)


def tokenizers_in(folder: Path) -> list[Path]:
    return list(filter(seems_tokenizer, files.files_in(folder, ".json", ".model", ".bin")))


def preferred(tokenizers: Collection[Path]) -> list[Path]:
    """Those that `export` left count only where there is no other, so they make no model's own doubtful."""
    return [path for path in tokenizers if not path.name.endswith(_COMPANION)] or list(tokenizers)


def seems_tokenizer(path: Path) -> bool:
    """The name counts too, so that a tokenizer that cannot be read is reported as such."""
    if path.suffix.lower() == ".json":
        return path.name.lower() == "tokenizer.json"
    return files.kind_of(path) in (Kind.LLAMA2C_TOKENIZER, Kind.SENTENCEPIECE) or path.name.startswith("tok")


def read_tokenizer(path: Path, marks: Marks = LLAMA2C_MARKS) -> Tokenizer:
    """`marks` are the model's. They serve where the tokenizer names none of its own."""
    files.refuse_unusable(path)
    readers = {
        Kind.LLAMA2C_TOKENIZER: _read_llama2c,
        Kind.SENTENCEPIECE: _read_sentencepiece,
        Kind.JSON: _read_json,
    }
    if (kind := files.kind_of(path)) is None or kind not in readers:
        raise UserError(
            f"{path} is not a tokenizer.\n"
            "Give the model's own: tokenizer.json, tokenizer.model, or a file like tok512.bin."
        )
    tokenizer = readers[kind](path, marks)
    if kind is not Kind.LLAMA2C_TOKENIZER:
        tokenizer.take_chat(_chat_beside(path))
    return tokenizer


def _chat_beside(path: Path) -> object:
    if (own := path.with_name("chat_template.jinja")).is_file():
        return files.read_bytes(own).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    return files.read_optional_json(path.with_name("tokenizer_config.json")).get("chat_template")


def write_llama2c_tokenizer(path: Path, tokenizer: ScoredTokenizer) -> None:
    pieces = [piece.encode() for piece in tokenizer.pieces]
    entries = (
        _PIECE.pack(score, len(piece)) + piece for score, piece in zip(tokenizer.scores, pieces, strict=True)
    )
    path.write_bytes(_LONGEST_PIECE.pack(max(map(len, pieces))) + b"".join(entries))


def _behaviour(tokenizer: Tokenizer) -> tuple[object, ...]:
    """Equal for one tokenizer in two formats."""
    ordinary = (token for token in range(tokenizer.size) if token not in tokenizer.special)
    return (*tokenizer.encode(ORDINARY_TEXT), *map(tokenizer.spelling, ordinary))


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is a truncated or damaged tokenizer.\n{files.AGAIN}")


def _read_llama2c(path: Path, marks: Marks) -> Tokenizer:
    data, offset = files.read_small(path), _LONGEST_PIECE.size
    pieces: list[str] = []
    scores: list[float] = []
    try:
        while offset < len(data):
            score, length = _PIECE.unpack_from(data, offset)
            offset += _PIECE.size + length
            if length == 0 or offset > len(data) or math.isnan(score):
                raise _damaged(path)
            pieces.append(data[offset - length : offset].decode())
            scores.append(score)
    except (struct.error, ValueError) as error:
        raise _damaged(path) from error
    if len(pieces) < 3 or pieces[-1].endswith("\0"):
        raise _damaged(path)
    ends = (2, 1) if marks.ends[:1] == (2,) else (1, 2)
    return ScoredTokenizer(pieces, scores, Marks(1, ends, marks.stops))


def _read_sentencepiece(path: Path, marks: Marks) -> Tokenizer:
    try:
        return SentencePieceTokenizer(files.read_small(path), marks)
    except (RuntimeError, ValueError) as error:
        raise _damaged(path) from error


def _read_json(path: Path, marks: Marks) -> Tokenizer:
    document = json.dumps(files.read_json(path))
    try:
        library = tokenizers.Tokenizer.from_str(document)
    except Exception as error:  # the library raises nothing narrower
        cause = str(error).partition(" at line ")[0]
        raise UserError(
            f"{path} is not a tokenizer that `tokenizers` can read: {cause}.\n"
            "Give the model's tokenizer.json, or download it again."
        ) from error
    # config.json often keeps the ids of the template that it was made from, so names come first.
    named = files.read_optional_json(path.with_name("special_tokens_map.json"))
    named |= {k: v for k, v in files.read_optional_json(path.with_name("tokenizer_config.json")).items() if v}

    def id_of(key: str) -> int | None:
        name = named[key].get("content") if isinstance(named.get(key), dict) else named.get(key)
        return library.token_to_id(name) if isinstance(name, str) else None

    special = [token for token, added in library.get_added_tokens_decoder().items() if added.special]
    starts = (id_of("bos_token"), marks.start if marks.start in special or not special else None)
    ends = (id_of("eos_token"), *(token for token in marks.ends if token in special or not special))
    start = next((token for token in starts if token is not None), None)
    known = tuple(token for token in ends if token is not None)
    return JsonTokenizer(library, Marks(start, known, marks.stops))
