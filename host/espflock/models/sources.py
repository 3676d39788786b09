"""The files from which a model is loaded, which no output may replace."""

from pathlib import Path

from espflock.models.catalog import KNOWN_MODELS
from espflock.models.formats.files import files_in
from espflock.models.formats.tokenizer_files import companion_of, seems_tokenizer

_OF_HUGGING_FACE = (".json", ".safetensors")


def source_files(model: str | Path, tokenizer: str | Path | None) -> list[Path]:
    """With the place of the tokenizer that would come before the model's own, if there were one."""
    path = Path(model)
    found = [] if tokenizer is None else _tokenizers_in(Path(tokenizer))
    if path.is_dir():
        return found + [file for file in path.iterdir() if file.is_file()]
    if not path.is_file():
        known = KNOWN_MODELS.get(str(model))
        return found + ([known.weights(), known.tokenizer()] if known else [])
    if path.suffix.lower() in _OF_HUGGING_FACE:
        found += files_in(path.parent, *_OF_HUGGING_FACE)
    if tokenizer is None and not companion_of(path).is_file():
        found += _tokenizers_in(path.parent)
    return [*found, path, companion_of(path)]


def _tokenizers_in(place: Path) -> list[Path]:
    """As in the search for one, those that `export` left count only where there is no other."""
    if not place.is_dir():
        return [place]
    found = list(filter(seems_tokenizer, files_in(place, ".json", ".model", ".bin")))
    return [path for path in found if not path.name.endswith("-tokenizer.bin")] or found
