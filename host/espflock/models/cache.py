"""Large models as integer stages, kept on the PC so that each is imported once.

An entry is named by all that it was made from, so it is never out of date. A damaged one counts as absent.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from espflock import locations
from espflock.files import replacing
from espflock.models import stages
from espflock.models.formats import files
from espflock.models.model import stages_of
from espflock.models.stages.matrix import Layout
from espflock.models.stages.spec import StageSpec
from flockcore.formats import Header

_VERSION = 1  # Raise it when a file would be imported or rounded in another way.
_MOST_BYTES = 2_000_000_000
_ABANDONED_S = 3600  # after which a part is that of a process that was killed

Arrays = dict[str, NDArray[Any]]


class Imported(NamedTuple):
    """All that takes a model's float weights to find out."""

    sha256: str
    stages: tuple[StageSpec, ...]
    ratio: float  # of the perplexity in integers to that in float
    end: int  # the token that ends its texts


def key_of(weights: Iterable[Path], *settings: object) -> str:
    """`settings` are all else that the result depends on. Each must have a `repr` that shows its value."""
    digest = hashlib.sha256(repr((_VERSION, settings)).encode())
    for path in weights:
        with files.opened(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def find(key: str, layout: type[Layout]) -> Imported | None:
    try:
        with safetensors.safe_open(path := _path(key), "numpy") as file:
            metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["crc32"] != _checksum(key, metadata["contents"], arrays):
            return None
    except (OSError, KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    contents = json.loads(metadata["contents"])
    outlines = stages_of((Header(**stage["header"]) for stage in contents["stages"]), layout)
    filled = (
        dataclasses.replace(outline, sections={n: _decoded(s, arrays) for n, s in stage["sections"].items()})
        for outline, stage in zip(outlines, contents["stages"], strict=True)
    )
    return Imported(**contents | {"stages": tuple(filled)})


def keep(key: str, imported: Imported) -> None:
    """Does nothing where the cache cannot be written. Processes that race write the same bytes."""
    arrays: Arrays = {}
    described = [
        {
            "header": vars(stage.header),
            "sections": {n: _encoded(s, arrays) for n, s in stage.sections.items()},
        }
        for stage in imported.stages
    ]
    contents, path = json.dumps(imported._asdict() | {"stages": described}), _path(key)
    metadata = {"contents": contents, "crc32": _checksum(key, contents, arrays)}
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, sum(array.nbytes for array in arrays.values()))
        with replacing(path) as partial:
            dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
            safetensors.numpy.save_file(dense, partial, metadata)


def _path(key: str) -> Path:
    return locations.cache_dir() / "quantised" / f"{key}.safetensors"


def _make_room(folder: Path, size: int) -> None:
    """Those that were used last stay."""
    found = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process has just removed it
            found[path] = path.stat()
    for path, status in sorted(found.items(), key=lambda each: -each[1].st_mtime):
        is_entry = path.suffix == ".safetensors"
        size += status.st_size * is_entry
        if size > _MOST_BYTES if is_entry else time.time() - status.st_mtime > _ABANDONED_S:
            with contextlib.suppress(OSError):
                path.unlink()


def _checksum(key: str, contents: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    crc = zlib.crc32(f"{key} {contents}".encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"


def _encoded(section: Any, arrays: Arrays) -> Any:
    """A section is an array, a number, or a dataclass of `stages` whose fields are sections."""
    if isinstance(section, np.ndarray):
        name = next((name for name, known in arrays.items() if known is section), str(len(arrays)))
        arrays[name] = section  # once, if a head is tied
        return {"array": name}
    if not dataclasses.is_dataclass(section):
        return section
    kind = type(section)
    fields = {
        each.name: _encoded(getattr(section, each.name), arrays) for each in dataclasses.fields(section)
    }
    return {"module": kind.__module__.rpartition(".")[2], "class": kind.__name__, "fields": fields}


def _decoded(section: Any, arrays: Arrays) -> Any:
    if not isinstance(section, dict):
        return section
    if "array" in section:
        return arrays[section["array"]]
    kind = getattr(importlib.import_module(f"{stages.__name__}.{section['module']}"), section["class"])
    assert dataclasses.is_dataclass(kind) and isinstance(kind, type)
    return kind(**{name: _decoded(value, arrays) for name, value in section["fields"].items()})
