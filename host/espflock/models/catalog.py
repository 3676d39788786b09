"""From what a user calls MODEL (a file, a folder or a known name) to its weights and tokenizer."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from espflock import demo, locations
from espflock.errors import UserError
from espflock.models import llama2c
from espflock.models.llama import Llama, Shape
from espflock.models.tokenizer import Tokenizer

# With other formats in this list, a folder that holds one is refused by that format's name.
_MODEL_SUFFIXES = (".bin", ".gguf", ".safetensors", ".pt", ".pth")
_TIMEOUT_S = 20


@dataclass(frozen=True)
class LoadedModel:
    name: str
    llama: Llama
    tokenizer: Tokenizer


@dataclass(frozen=True)
class HubFile:
    """A file on Hugging Face, kept in the cache after its first use."""

    repository: str
    path: str
    sha256: str

    def fetch(self) -> Path:
        import pooch

        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        url = f"{endpoint}/{self.repository}/resolve/main/{self.path}"
        target = locations.cache_dir() / "models" / self.path
        pooch.get_logger().setLevel("WARNING")
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_S)
        try:
            pooch.retrieve(url, f"sha256:{self.sha256}", target.name, target.parent, downloader=downloader)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not download {url}: {_download_failure(error)}.\n"
                f"Try again, set HF_ENDPOINT to a mirror, or save the file yourself as {target}. "
                "The model `fables` needs no download."
            ) from error
        return target


@dataclass(frozen=True)
class KnownModel:
    weights: Callable[[], Path]
    tokenizer: Callable[[], Path]


KNOWN_MODELS = {
    "fables": KnownModel(lambda: demo.FABLES, lambda: demo.FABLES_TOKENIZER),
    "fables-mini": KnownModel(lambda: demo.FABLES_MINI, lambda: demo.FABLES_TOKENIZER),
    "stories260K": KnownModel(
        HubFile(
            "karpathy/tinyllamas",
            "stories260K/stories260K.bin",
            "b0a507e7ad0f626624f17112325e66691f9076d622e1d3274d103d00299f2696",
        ).fetch,
        HubFile(
            "karpathy/tinyllamas",
            "stories260K/tok512.bin",
            "037cb335abb25d1fa9e8ecae30ed2a3a8ace9302862ebcdc05d51a6bbb10c312",
        ).fetch,
    ),
}


def load_model(name_or_path: str | Path, tokenizer: str | Path | None = None) -> LoadedModel:
    known = _known_model(name_or_path)
    path = known.weights() if known else _model_file(name_or_path)
    vocabulary = llama2c.read_shape(path).vocabulary
    if tokenizer is None and known:
        tokenizer = known.tokenizer()
    if tokenizer is None:
        matching = _tokenizer_beside(path, vocabulary)
    else:
        matching = _given_tokenizer(Path(tokenizer), path, vocabulary)
    return LoadedModel(path.stem, llama2c.read_model(path), matching)


def read_shape(name_or_path: str | Path) -> Shape:
    """Reads no weights and needs no tokenizer."""
    known = _known_model(name_or_path)
    return llama2c.read_shape(known.weights() if known else _model_file(name_or_path))


def _known_model(name_or_path: str | Path) -> KnownModel | None:
    """The user's own file, or folder with a model, comes before a known model of the same name."""
    known, path = KNOWN_MODELS.get(str(name_or_path)), Path(name_or_path)
    if known and (os.path.isfile(path) or _models_in(path)):
        return None
    return known


def _model_file(name_or_path: str | Path) -> Path:
    path = Path(name_or_path)
    if os.path.isfile(path):
        return path
    if not os.path.isdir(name_or_path):
        raise UserError(
            f"There is no model file or folder named '{name_or_path}'.\n"
            f"Give the path of a llama2.c .bin file, or one of: {', '.join(KNOWN_MODELS)}."
        )
    models = _models_in(path)
    if len(models) > 1:
        raise UserError(f"The folder {path} holds several models: {_names(models)}.\nGive the path of one.")
    candidates = models or [file for file in _files_in(path, *_MODEL_SUFFIXES) if not _seems_tokenizer(file)]
    if not candidates:
        raise UserError(f"The folder {path} holds no model.\nGive a llama2.c .bin file, or its folder.")
    return max(candidates, key=os.path.getsize)


def _models_in(folder: Path) -> list[Path]:
    return [path for path in _files_in(folder, ".bin") if llama2c.is_model(path)]


def _seems_tokenizer(path: Path) -> bool:
    """The name counts too, so that a tokenizer that cannot be read is reported as such."""
    return llama2c.is_tokenizer(path) or (path.name.startswith("tok") and not llama2c.is_model(path))


def _files_in(folder: Path, *suffixes: str) -> list[Path]:
    # Hidden files are left out: on a memory card, macOS puts ._NAME beside every file.
    return [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix.lower() in suffixes and os.path.isfile(path) and os.access(path, os.R_OK)
    ]


def _given_tokenizer(path: Path, model: Path, vocabulary: int) -> Tokenizer:
    tokenizer = llama2c.read_tokenizer(path)
    if tokenizer.size != vocabulary:
        raise UserError(
            f"The tokenizer {path} has {tokenizer.size:,} tokens, but {model.name} has {vocabulary:,}.\n"
            "Give --tokenizer the one that the model was trained with."
        )
    return tokenizer


def _tokenizer_beside(model: Path, vocabulary: int) -> Tokenizer:
    fitting: dict[Path, Tokenizer] = {}
    rejections = []
    for path in filter(_seems_tokenizer, _files_in(model.parent, ".bin", ".model")):
        try:
            fitting[path] = _given_tokenizer(path, model, vocabulary)
        except UserError as error:
            rejections.append(str(error).replace("\n", " "))
    if not fitting:
        cause = f"Found no llama2.c tokenizer of {vocabulary:,} tokens beside {model}."
        cure = "Put the model's own tokenizer .bin in that folder, or give --tokenizer FILE."
        raise UserError("\n".join([cause, *rejections, cure]))
    if len({(tokenizer.pieces, tokenizer.scores) for tokenizer in fitting.values()}) > 1:
        raise UserError(
            f"Several tokenizers beside {model} have {vocabulary:,} tokens: {_names(list(fitting))}.\n"
            "Give --tokenizer the one that the model was trained with."
        )
    return next(iter(fitting.values()))


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths)


def _download_failure(error: OSError | ValueError) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the download was cut off"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection could be made"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the server does not answer"
    if isinstance(error, OSError):  # a malformed address, or a cache that cannot be written
        return str(error).rstrip(".")
    return "the file that arrived has the wrong SHA-256 hash"
