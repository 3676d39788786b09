"""Writing a model or its adapter for other programs, without harm to the files that it came from."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from espflock import files
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.catalog import KNOWN_MODELS, LoadedModel
from espflock.models.formats import llama2c_export, peft
from espflock.models.formats.files import files_in
from espflock.models.formats.tokenizer_files import companion_of, preferred, tokenizers_in

_OF_HUGGING_FACE = (".json", ".safetensors")
_FORMATS = {"peft": peft, "llama2c": llama2c_export}


def check(format: str, output: FilePath) -> None:
    if format not in _FORMATS:
        raise UserError(f"There is no export format {format!r}. Choose from: {', '.join(_FORMATS)}.")
    if not str(output):
        raise UserError("The output's name is empty. Give -o a path.")


def write(
    format: str,
    model: LoadedModel,
    adapter: Adapter | None,
    output: FilePath,
    force: bool,
    inputs: list[Path],
) -> dict[str, Any]:
    """Not even `force` replaces one of the `inputs`."""
    folder = path = Path(os.path.abspath(output))
    if format == "llama2c":
        if path.is_dir() or str(output).endswith(("/", os.sep)):
            path /= "model.bin"
        folder = path.parent
    elif adapter is None:
        raise UserError(
            "--format peft exports an adapter. Give --adapter one from `train`, or the folder of its run."
        )
    with files.explained(output):
        # Beside the target, so that a refusal or a full disk leaves nothing, and each file moves in whole.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as scratch:
            result = _FORMATS[format].write(Path(scratch), path, model, adapter)
            written = _move(Path(scratch), folder, force, inputs)
    result["template"] = adapter.template.summary() if adapter and adapter.template else None
    if adapter and (template := adapter.template) and not template.is_empty:
        prompt = json.dumps(f"{template.opening}QUESTION{template.after.rstrip(' ')}", ensure_ascii=False)
        how = ", as the tokenizer's `apply_chat_template` does" * (format == "peft")
        result["notes"] = [*result["notes"], f"The model answers prompts that are worded {prompt}{how}."]
    return {"format": format, "files": list(map(str, written)), "path": str(path), **result}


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


def source_files(model: str | Path, tokenizer: str | Path | None) -> list[Path]:
    """With the place of the tokenizer that would come before the model's own, if there were one."""
    path = Path(model)
    found = [] if tokenizer is None else [Path(tokenizer)]
    if found and found[0].is_dir():
        found = preferred(tokenizers_in(found[0]))
    if path.is_dir():
        return found + [file for file in path.iterdir() if file.is_file()]
    if not path.is_file():
        known = KNOWN_MODELS.get(str(model))
        return found + ([known.weights(), known.tokenizer()] if known else [])
    if path.suffix.lower() in _OF_HUGGING_FACE:
        found += files_in(path.parent, *_OF_HUGGING_FACE)
    if tokenizer is None and not companion_of(path).is_file():
        found += preferred(tokenizers_in(path.parent))
    return [*found, path, companion_of(path)]
