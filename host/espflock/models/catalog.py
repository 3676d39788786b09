"""From what a user calls MODEL (a file, a folder, a known or a hub name) to its weights and tokenizer."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from espflock import demo
from espflock.errors import UserError
from espflock.models import hub, pairing
from espflock.models.formats import files, hugging_face, llama2c
from espflock.models.formats.checkpoint import Checkpoint, check_padding
from espflock.models.formats.files import Kind
from espflock.models.formats.tokenizer_files import seems_tokenizer
from espflock.models.hub import HubFile
from espflock.models.llama import Llama, Shape, parameter_count
from espflock.models.quantise import check_shape
from espflock.models.tokenizer import Tokenizer
from espflock.units import command_text

# With room for Qwen3-0.6B. The PC keeps a byte for each.
MAX_PARAMETERS = 800_000_000

# With other formats in this list, a folder that holds one is refused by that format's name.
_MODEL_SUFFIXES = (".bin", ".gguf", ".safetensors", ".pt", ".pth")


@dataclass(frozen=True)
class LoadedModel:
    name: str
    shape: Shape
    read: Callable[[], Llama]
    tokenizer: Tokenizer
    hugging_face: str | None = None  # the hub name or folder, if `transformers` can load it as it is

    @functools.cached_property
    def llama(self) -> Llama:
        """Work in integers needs none, once the model is in the cache."""
        return self.read()


@dataclass(frozen=True)
class KnownModel:
    shape: Shape
    weights: Callable[[], Path]
    tokenizer: Callable[[], Path]


KNOWN_MODELS = {
    "fables": KnownModel(
        Shape(64, 172, 5, 8, 4, 8, 512, 256, tied=True), lambda: demo.FABLES, lambda: demo.FABLES_TOKENIZER
    ),
    "fables-mini": KnownModel(
        Shape(32, 96, 1, 4, 2, 8, 512, 256, tied=True),
        lambda: demo.FABLES_MINI,
        lambda: demo.FABLES_TOKENIZER,
    ),
    "stories260K": KnownModel(
        Shape(64, 172, 5, 8, 4, 8, 512, 512, tied=True),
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


def load_model(
    name_or_path: str | Path, tokenizer: str | Path | None = None, trust_tokenizer: bool = False
) -> LoadedModel:
    """`trust_tokenizer` accepts a tokenizer that seems to belong to another model."""
    checkpoint = open_loadable(name_or_path)
    llama = checkpoint.read()
    matching = checkpoint.tokenizer(None if tokenizer is None else Path(tokenizer))
    matching.end = check_pair(
        name_or_path, checkpoint.name, llama, matching, trusts(name_or_path, tokenizer, trust_tokenizer)
    )
    return LoadedModel(checkpoint.name, llama.shape, lambda: llama, matching, checkpoint.hugging_face)


def open_loadable(name_or_path: str | Path) -> Checkpoint:
    """Refuses a model whose shape is enough to rule it out."""
    checkpoint = open_checkpoint(name_or_path)
    check_shape(checkpoint.shape)
    if (count := parameter_count(checkpoint.shape)) > MAX_PARAMETERS:
        raise UserError(
            f"{checkpoint.name} has {count:,} parameters, and espflock loads at most {MAX_PARAMETERS:,}.\n"
            f"Choose a smaller model. What this one would take: {command_text('plan', str(name_or_path))}"
        )
    return checkpoint


def trusts(name_or_path: str | Path, tokenizer: str | Path | None, trust_tokenizer: bool) -> bool:
    return trust_tokenizer or (tokenizer is None and _known_model(name_or_path) is not None)


def check_pair(given: str | Path, name: str, llama: Llama, tokenizer: Tokenizer, is_trusted: bool) -> int:
    """Refuses weights and a tokenizer that do not belong together. Returns the token that ends a text."""
    check_padding(given, llama, tokenizer)
    if not is_trusted:
        pairing.check(name, llama, tokenizer)
    return pairing.closing_token(llama, tokenizer)


def open_checkpoint(name_or_path: str | Path) -> Checkpoint:
    """Neither reads nor downloads the weights, and needs no tokenizer."""
    if known := _known_model(name_or_path):
        return Checkpoint(
            str(name_or_path),
            known.shape,
            lambda: llama2c.read_model(known.weights()),
            lambda: [known.weights()],
            lambda given: llama2c.open_checkpoint(known.weights()).tokenizer(given or known.tokenizer()),
        )
    if repository := hub.repository_of(name_or_path):
        return hub.open_checkpoint(repository)
    path = _model_path(name_or_path)
    kind = None if path.is_dir() else files.kind_of(path)
    if kind in (Kind.LLAMA2C_TOKENIZER, Kind.SENTENCEPIECE) or path.name == "tokenizer.json":
        raise UserError(f"{path} is a tokenizer, not a model.\nGive the model's file, or its folder.")
    if path.is_dir() or kind in (Kind.SAFETENSORS, Kind.JSON):
        return hugging_face.open_checkpoint(path)
    if kind is Kind.GGUF:
        from espflock.models.formats import gguf_model

        return gguf_model.open_checkpoint(path)
    return llama2c.open_checkpoint(path)


def holds_model(path: Path) -> bool:
    """By a quick look at a file or a folder that exists."""
    if path.is_dir():
        return (path / hugging_face.CONFIG).is_file() or bool(_models_in(path))
    return (
        path.suffix.lower() in _MODEL_SUFFIXES
        or path.name in (hugging_face.CONFIG, hugging_face.INDEX)
        or (path.is_file() and (files.kind_of(path) is Kind.GGUF or llama2c.is_model(path)))
    )


def _known_model(name_or_path: str | Path) -> KnownModel | None:
    """The user's own file, or folder with a model, comes before a known model of the same name."""
    known, path = KNOWN_MODELS.get(str(name_or_path)), Path(name_or_path)
    if known and (os.path.isfile(path) or _models_in(path)):
        return None
    return known


def _model_path(name_or_path: str | Path) -> Path:
    """A file, or a Hugging Face folder."""
    path = Path(name_or_path)
    if os.path.isfile(path):
        return path
    if not os.path.isdir(name_or_path):
        raise UserError(
            f"There is no model file or folder named '{name_or_path}'.\n"
            f"Give the path of a model, a Hugging Face name as {hub.PREFIX}OWNER/NAME, "
            f"or one of: {', '.join(KNOWN_MODELS)}."
        )
    models = _models_in(path)
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise UserError(f"The folder {path} holds several models: {names}.\nGive the path of one.")
    if models:
        return models[0]
    if (path / hugging_face.CONFIG).is_file():  # enough for a plan
        return path
    if others := [file for file in files.files_in(path, *_MODEL_SUFFIXES) if not seems_tokenizer(file)]:
        return max(others, key=os.path.getsize)
    raise UserError(
        f"The folder {path} holds no model.\nGive a llama2.c .bin file, a GGUF file or a Hugging Face folder."
    )


def _models_in(folder: Path) -> list[Path]:
    if os.path.isfile(folder / hugging_face.CONFIG) and files.files_in(folder, ".safetensors"):
        return [folder]
    candidates = files.files_in(folder, ".bin", ".gguf")
    return [path for path in candidates if files.kind_of(path) is Kind.GGUF or llama2c.is_model(path)]
