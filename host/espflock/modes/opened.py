"""A language model, opened with its tokenizer and its adapter."""

import contextlib
from pathlib import Path

from safetensors import SafetensorError, safe_open

from espflock.data import alphabet
from espflock.data.corpus import CorpusReader
from espflock.data.text import clean
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter, Staged
from espflock.models.language import LanguageModel, open_language_model
from espflock.modes.job import Weights
from espflock.progress import Observer
from espflock.runs.record import ADAPTER_FILE, ADAPTERS_FOLDER


def read_adapter(path: FilePath | None, model: Staged) -> Adapter | None:
    """`path` is an adapter file, or the folder of the run that made it."""
    if path is None:
        return None
    path = Path(path)
    if (path / ADAPTERS_FOLDER).is_dir() and not (path / ADAPTER_FILE).exists():
        raise UserError(
            f"{path} has an adapter for each client or expert. Give one of those in {path / ADAPTERS_FOLDER}."
        )
    return Adapter.load(path / ADAPTER_FILE if path.is_dir() else path, model)


def base_of(adapter: FilePath | None) -> str | None:
    """The hash of the model that an adapter or a run was trained on. `read_adapter` reports any fault."""
    if adapter is None:
        return None
    path = Path(adapter)
    folder = path if path.is_dir() else path.parent
    files = (path, folder / ADAPTER_FILE, *folder.glob(f"{ADAPTERS_FOLDER}/*.safetensors"))
    for file in filter(Path.is_file, files):
        with contextlib.suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            if base := (opened.metadata() or {}).get("base_sha256"):
                return str(base)
    return None


class Model(LanguageModel):
    @classmethod
    def open(
        cls,
        model: FilePath,
        tokenizer: FilePath | None,
        trust_tokenizer: bool = False,
        trained_on: str | None = None,
    ) -> "Model":
        """`trained_on` is the hash of the model that an adapter or a run was made with."""
        return cls(**vars(open_language_model(model, tokenizer, trust_tokenizer, trained_on)))

    def read_adapter(self, path: FilePath | None) -> Adapter | None:
        return read_adapter(path, self)

    def weights(self, adapter: Adapter | None, observer: Observer) -> Weights:
        return Weights(self, adapter, observer)

    def reader(self, context: int, observer: Observer, group: str | None = None) -> CorpusReader:
        longest = self.source.shape.max_context
        return CorpusReader(self.source.tokenizer, context, longest, group, observer.note)

    def encode_prompt(self, prompt: str, context: int) -> list[int]:
        try:  # bytes that the locale cannot decode reach Python as surrogates
            text = clean(prompt.encode(errors="surrogateescape").decode())
        except UnicodeError:
            raise UserError(
                "The prompt is not UTF-8.\nSet the terminal or the file to that encoding."
            ) from None
        tokens = self.source.tokenizer.encode(text)
        if lost := alphabet.Alphabet(self.source.tokenizer).lost(text, tokens):
            raise alphabet.refusal("The prompt", lost)
        if len(tokens) >= context:
            longest = self.source.shape.max_context
            cure = f", or raise --context, up to {longest}" if len(tokens) < longest else ""
            raise UserError(
                f"The prompt has {len(tokens)} tokens, and leaves no room in a context of {context}.\n"
                f"Shorten the prompt{cure}."
            )
        return tokens
