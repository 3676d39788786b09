"""Finding the model that an adapter or a run was trained on, so that the user need not name it again."""

import contextlib
import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from espflock.defaults import NARROW_RATIOS
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models import experts, hub
from espflock.models.adapter import is_adapter, metadata_of
from espflock.models.catalog import KNOWN_MODELS, holds_model
from espflock.models.classifier.model import is_classifier
from espflock.runs.history import last_part
from espflock.runs.record import ADAPTER_FILE, ADAPTERS_FOLDER, RECORD_FILE, Run

_LEVELS = 5  # of folders above an adapter: checkpoints, the run, runs, the project, and one more
_MODEL_LIKE = re.compile(r"\S*(/\S*|\.(bin|gguf|safetensors))")


def base_names(given: Mapping[str, Any]) -> dict[str, str]:
    """For an adapter's file. That may be passed on, so it gets only the last part of a path."""
    model, tokenizer = given["model"], given.get("tokenizer")
    repository = hub.repository_of(model)
    names = {"base_model": hub.PREFIX + repository if repository else Path(os.path.abspath(model)).name}
    names |= {"base_bits": str(given["bits"])} if given.get("bits") in NARROW_RATIOS else {}
    names |= {"base_tokenizer": Path(os.path.abspath(tokenizer)).name} if tokenizer else {}
    return names | ({"trust_tokenizer": "true"} if given.get("trust_tokenizer") else {})


def base_of(adapter: FilePath | None) -> str | None:
    """The hash of the model that an adapter or a run was trained on. `read_adapter` reports any fault."""
    return None if adapter is None else _metadata(Path(adapter)).get("base_sha256")


def names_model(word: str) -> bool:
    """Tells MODEL from the prompt or the data that stands in its place. A mistyped model is one too."""
    if os.path.exists(word):
        return _is_trained(word) or is_classifier(word) or holds_model(Path(word))
    return bool(_MODEL_LIKE.fullmatch(word) or difflib.get_close_matches(word, KNOWN_MODELS, cutoff=0.8))


def with_base(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the base as `model`, if that is missing. A run or an adapter in its place is the `adapter`."""
    model, adapter = options.get("model"), options.get("adapter")
    if model is not None and not _is_trained(model):
        return dict(options)
    if (trained := adapter if model is None else model) is None:
        raise UserError("Give MODEL, or the folder of a run, or --adapter.")
    if not _is_trained(trained):
        raise UserError(f"{trained} is no adapter, and no folder of a run. `espflock runs` lists the runs.")
    path = Path(trained)
    metadata, settings = _metadata(path), _settings(path)
    found: dict[str, Any] = {"adapter": adapter or trained, "model": _find(path, "model", settings, metadata)}
    if options.get("bits") is None:
        found["bits"] = _bits(settings, metadata)
    if not options.get("tokenizer"):
        found["tokenizer"] = _find(path, "tokenizer", settings, metadata)
        found["trust_tokenizer"] = any(each.get("trust_tokenizer") for each in (options, settings, metadata))
    if not found["model"]:
        raise UserError(f"{path} does not say which model it was trained on.\n{_cure(path, 'model')}")
    return {**options, **found}


def files_with_base(
    model: FilePath | None, adapter: FilePath | None, tokenizer: FilePath | None, trust_tokenizer: bool
) -> tuple[FilePath, FilePath | None, FilePath | None, bool]:
    """The same four, as `with_base` completes them."""
    given = {"model": model, "adapter": adapter, "tokenizer": tokenizer, "trust_tokenizer": trust_tokenizer}
    return tuple(map(with_base(given).__getitem__, given))


def _is_trained(path: FilePath) -> bool:
    is_folder = any(os.path.isfile(Path(path, name)) for name in (RECORD_FILE, ADAPTER_FILE, experts.FILE))
    is_file = is_adapter(path) or (Path(path).name == experts.FILE and os.path.isfile(path))
    return is_file or (is_folder and not holds_model(Path(path)))


def _metadata(path: Path) -> dict[str, str]:
    folder = path if path.is_dir() else path.parent
    files = (path, folder / ADAPTER_FILE, *folder.glob(f"{ADAPTERS_FOLDER}/*.safetensors"))
    found = (metadata_of(file) for file in files if file.is_file())
    return next((each for each in found if "base_sha256" in each), {})


def _settings(path: Path) -> dict[str, Any]:
    """Of the run that holds it, unless it was only put there."""
    path = Path(os.path.abspath(path))
    for folder in (path, *path.parents[:2]):
        with contextlib.suppress(UserError):
            settings: dict[str, Any] = Run.open(folder).record["settings"]
            return settings if base_of(path) in (None, settings.get("model_sha256")) else {}
    return {}


def _bits(settings: Mapping[str, Any], metadata: Mapping[str, str]) -> int | None:
    """Only for work that reads no weights or no adapter. Otherwise the model's hash tells them."""
    recorded = str(metadata.get("base_bits") or settings.get("bits"))
    return next((bits for bits in NARROW_RATIOS if str(bits) == recorded), None)


def _find(path: Path, kind: str, settings: Mapping[str, Any], metadata: Mapping[str, str]) -> str | None:
    """Where the run had it; or else under its name, in a folder above the adapter or in the current one."""
    recorded = each if isinstance(each := settings.get(kind), str) else None
    if not (name := recorded or metadata.get(f"base_{kind}")):
        return None
    if recorded and os.path.exists(recorded):
        return recorded
    if kind == "model" and (
        name in KNOWN_MODELS or name.startswith(hub.PREFIX) or (recorded and hub.repository_of(name))
    ):
        return name
    for folder in (*Path(os.path.abspath(path)).parents[:_LEVELS], Path.cwd()):
        if last_part(name) not in ("", "..") and os.path.exists(moved := folder / last_part(name)):
            return str(moved)
    where = "is no longer there" if recorded else "is neither beside it nor in this folder"
    raise UserError(f"{path} was trained with the {kind} {name}, which {where}.\n{_cure(path, kind)}")


def _cure(path: Path, kind: str) -> str:
    return (
        f"Name the model first, and give --adapter {path}."
        if kind == "model"
        else "Give --tokenizer its new place."
    )
