"""Taking an adapter elsewhere."""

from pathlib import Path
from typing import Any

from espflock.files import FilePath
from espflock.models.catalog import load_model
from espflock.models.formats import export as exporter
from espflock.models.language import open_language_model
from espflock.runs.record import ADAPTER_FILE
from espflock.tasks.bases import base_of, with_base
from espflock.tasks.task import read_adapter


def export(
    model: FilePath | None,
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
    given = {"model": model, "adapter": adapter, "tokenizer": tokenizer, "trust_tokenizer": trust_tokenizer}
    base, adapter, tokenizer, trust_tokenizer = (with_base(given)[name] for name in given)
    if adapter is None:  # a conversion in float, which the integers' quality does not concern
        loaded, tuned, inputs = load_model(base, tokenizer, trust_tokenizer), None, []
    else:
        opened = open_language_model(base, tokenizer, trust_tokenizer, base_of(adapter))
        loaded, tuned = opened.source, read_adapter(adapter, opened)
        inputs = [Path(adapter, ADAPTER_FILE) if Path(adapter).is_dir() else Path(adapter)]
    inputs = exporter.source_files(base, tokenizer) + inputs
    return exporter.write(format, loaded, tuned, output, force, inputs)
