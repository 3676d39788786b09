"""Models from Hugging Face: whole repositories by name, and single files by hash."""

import contextlib
import difflib
import functools
import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from espflock import locations
from espflock.errors import UserError
from espflock.models.formats import files
from espflock.models.formats.checkpoint import Checkpoint, Settings
from espflock.models.formats.hugging_face import CONFIG, INDEX, WEIGHTS, indexed_files, open_config

PREFIX = "hf:"  # makes a name a hub name, whatever folders there are

_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".bin", ".gguf", ".safetensors", ".json", ".model", ".pt", ".pth", ".txt")
_WANTED = [
    *(CONFIG, "generation_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"),
    *(WEIGHTS, INDEX),
]
_TIMEOUT_S = 20


def repository_of(name: str | Path) -> str | None:
    """None for what is more likely a mistyped path: a file's name, or one in or very like a folder here."""
    if isinstance(name, Path) or os.path.exists(name):
        return None
    if name.startswith(PREFIX):
        return name.removeprefix(PREFIX) if _NAME.fullmatch(name, len(PREFIX)) else None
    if not _NAME.fullmatch(name) or name.lower().endswith(_FILE_SUFFIXES):
        return None
    owner, model = name.split("/")
    alike = difflib.get_close_matches(owner, glob.glob("*"), cutoff=0.8)
    return None if os.path.exists(owner) or any(os.path.exists(Path(each, model)) for each in alike) else name


def open_checkpoint(repository: str) -> Checkpoint:
    """Fetches only config.json until the weights or the tokenizer are asked for."""
    from huggingface_hub import snapshot_download

    @functools.cache
    def folder() -> Path:
        with _explained(repository):
            snapshot = Path(snapshot_download(repository, allow_patterns=_WANTED, endpoint=_endpoint()))
        # Each file by name, because in an outage `snapshot_download` gives whatever the cache holds.
        for name in _weights_to_fetch(snapshot):
            with _explained(repository):
                try:  # a snapshot is named by its commit, so a cached file costs no request
                    _download(repository, name, snapshot.name)
                except Exception as error:
                    if not _is_absent(error):  # the reader says what a model lacks
                        raise
        return snapshot

    with _explained(repository):
        path = _download(repository, CONFIG)
    config = Settings(repository, files.read_json(path))
    return open_config(repository.partition("/")[2], config, folder, repository)


def _download(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name, revision=revision, endpoint=_endpoint()))


def _weights_to_fetch(snapshot: Path) -> list[str]:
    if not (snapshot / INDEX).exists():
        return [WEIGHTS]
    parts = [] if (snapshot / WEIGHTS).exists() else indexed_files(snapshot)
    return [name for name in parts if name.endswith(".safetensors") and name == Path(name).name]


def _is_absent(error: Exception) -> bool:
    """Whether the hub said so. When it cannot be asked, the error is also a FileNotFoundError."""
    from huggingface_hub import errors

    return isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError)


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    check, log_in = "Check the path or the name.", "set HF_TOKEN to an access token of your account."
    try:
        yield
    except Exception as error:  # which HTTP library raises it depends on the client's version
        if isinstance(error, errors.GatedRepoError):
            cause, cure = "gives it only to those who accept its licence", f"Accept it, and {log_in}"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause, cure = "has no public model of that name", f"{check} For a private model, {log_in}"
        elif _is_absent(error):
            cause, cure = "has no config.json for it", f"{check} Download a GGUF or llama2.c file yourself."
        else:
            first = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            reason = str(first).strip().partition("\n")[0].rstrip(".")
            if isinstance(first, errors.HfHubHTTPError):
                reason = f"the server answered {first.response.status_code}"
            raise UserError(
                f"Hugging Face did not deliver {repository} ({reason}).\n"
                "Try again later, check the network, or set HF_ENDPOINT to a mirror. "
                "If you meant a folder, there is none of that name here."
            ) from error
        raise UserError(
            f"There is no file or folder '{repository}' here, and Hugging Face {cause}.\n{cure}"
        ) from error


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@dataclass(frozen=True)
class HubFile:
    """A file on Hugging Face, kept in the cache after its first use."""

    repository: str
    path: str
    sha256: str

    def fetch(self) -> Path:
        import pooch

        url = f"{_endpoint()}/{self.repository}/resolve/main/{self.path}"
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
