"""Taking an adapter elsewhere."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from espflock import files
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.catalog import LoadedModel, load_model
from espflock.models.sources import source_files
from espflock.modes.opened import Model, base_of
from espflock.runs.record import ADAPTER_FILE

# Writes into a scratch folder what belongs in the real one, and returns the rest of the result.
_Writer = Callable[[Path], dict[str, Any]]


def export(
    model: FilePath,
    output: FilePath,
    *,
    format: str,
    adapter: FilePath | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """`peft` makes a folder, and `llama2c` a merged model and a tokenizer. `force` replaces files."""
    if format not in _FORMATS:
        raise UserError(f"There is no export format {format!r}. Choose from: {', '.join(_FORMATS)}.")
    if not str(output):
        raise UserError("The output's name is empty. Give -o a path.")
    if adapter is None:  # a conversion in float, which the integers' quality does not concern
        loaded, tuned = load_model(model, tokenizer, trust_tokenizer), None
    else:
        opened = Model.open(model, tokenizer, trust_tokenizer, base_of(adapter))
        loaded, tuned = opened.loaded, opened.read_adapter(adapter)
    folder, write = _FORMATS[format](loaded, tuned, output)
    inputs = source_files(model, tokenizer)
    if adapter is not None:
        inputs.append(Path(adapter, ADAPTER_FILE) if os.path.isdir(adapter) else Path(adapter))
    with files.explained(output):
        # Beside the target, so that a refusal or a full disk leaves nothing, and each file moves in whole.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as scratch:
            result = write(Path(scratch))
            written = _move(Path(scratch), folder, force, inputs)
    return {"format": format, "files": [str(path) for path in written], **result}


def _peft(model: LoadedModel, adapter: Adapter | None, output: FilePath) -> tuple[Path, _Writer]:
    from espflock.models.formats import peft

    if adapter is None:
        raise UserError(
            "--format peft exports an adapter. Give --adapter one from `train`, or the folder of its run."
        )
    folder = Path(os.path.abspath(output))
    base = model.hugging_face or str(folder / peft.BASE_FOLDER)

    def write(scratch: Path) -> dict[str, Any]:
        return {"path": str(folder), "base": base, "notes": peft.write(scratch, model, adapter, base)}

    return folder, write


def _llama2c(model: LoadedModel, adapter: Adapter | None, output: FilePath) -> tuple[Path, _Writer]:
    from espflock.models.formats import llama2c_export
    from espflock.models.formats.tokenizer_files import companion_of

    path = Path(os.path.abspath(output))
    if path.is_dir() or str(output).endswith(("/", os.sep)):
        path /= "model.bin"
    tokenizer = companion_of(path)

    def write(scratch: Path) -> dict[str, Any]:
        merged = adapter.merged(model.llama) if adapter else model.llama
        paths = scratch / path.name, scratch / tokenizer.name
        notes = llama2c_export.write(*paths, model.name, merged, model.tokenizer)
        return {"path": str(path), "tokenizer": str(tokenizer), "notes": notes}

    return path.parent, write


_FORMATS = {"peft": _peft, "llama2c": _llama2c}


def _move(scratch: Path, folder: Path, force: bool, inputs: list[Path]) -> list[Path]:
    """Checks every target before it touches any."""
    moves = {
        path: folder / path.relative_to(scratch) for path in sorted(scratch.rglob("*")) if path.is_file()
    }
    for target in moves.values():
        files.refuse_inputs(target, inputs)
    for path, target in moves.items():
        if target.exists() and not target.is_file():
            raise UserError(f"{target} is a folder or a device. Give -o another path.")
        if os.path.lexists(target) and not force:
            raise UserError(f"{target} exists already. Give -o another path, or add --force to replace it.")
        files.flush(path)
    for target in moves.values():
        target.parent.mkdir(parents=True, exist_ok=True)
    return [path.replace(target) for path, target in moves.items()]
