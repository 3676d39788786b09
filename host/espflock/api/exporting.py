"""Taking an adapter elsewhere."""

from pathlib import Path
from typing import Any

from espflock.files import FilePath
from espflock.models.catalog import load_model
from espflock.models.formats import export as exporter
from espflock.models.language import open_language_model
from espflock.runs.record import ADAPTER_FILE
from espflock.tasks.task import base_of, read_adapter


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
    exporter.check(format, output)
    if adapter is None:  # a conversion in float, which the integers' quality does not concern
        loaded, tuned, inputs = load_model(model, tokenizer, trust_tokenizer), None, []
    else:
        opened = open_language_model(model, tokenizer, trust_tokenizer, base_of(adapter))
        loaded, tuned = opened.source, read_adapter(adapter, opened)
        inputs = [Path(adapter, ADAPTER_FILE) if Path(adapter).is_dir() else Path(adapter)]
    inputs = exporter.source_files(model, tokenizer) + inputs
    return exporter.write(format, loaded, tuned, output, force, inputs)
