"""Planning for a model, fine-tuning it, measuring it and taking its adapter elsewhere."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.connection import demo_boards
from espflock.cluster.where import Where
from espflock.demo import COMMANDS, COMMANDS_HELD_OUT, SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import check_targets
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.cost import Workload
from espflock.models.formats import export as exporter
from espflock.models.language import check_bits, open_language_model
from espflock.models.quantise import with_rounded_weights
from espflock.modes.choice import AUTO, check_mode
from espflock.modes.planning import plan_or_offer
from espflock.modes.session import choose_context
from espflock.progress import Observer
from espflock.runs.record import ADAPTER_FILE
from espflock.tasks import open_task
from espflock.tasks.bases import base_of, files_with_base, with_base
from espflock.tasks.task import read_adapter
from espflock.training.run import train


def plan(
    model: FilePath,
    boards: str | None = None,
    *,
    training: bool = True,
    context: int | None = None,
    bits: int | None = None,
    rank: int | None = None,
    targets: str | Sequence[str] = defaults.TARGETS,
    batch: int = defaults.TEXT_IN_BATCHES["batch"],
    streams: int = 1,
    split: str | None = None,
    mode: str | None = None,
    temperature: float = defaults.TEMPERATURE,
    link: str | None = None,
    baud: int | None = None,
    topology: str | None = None,
    radio_rate: str | None = None,
) -> dict[str, Any]:
    """Without `boards`: what it takes of each kind under `options`, and the plan for the fewest boards.

    A `mode` other than the pipeline implies generating; `modes` then has the plan of each, or its refusal.
    If no cluster can run the model, `fits` is then false and there are no shards.
    Where it would fit with fewer `bits`, the refusal or the `verdict` says so.
    """
    check_mode(mode or AUTO)
    check_range("--batch", batch, 1, defaults.MAX_BATCH)
    check_bits(bits)
    base = with_base({"model": model, "bits": bits})
    checkpoint, bits = open_checkpoint(base["model"]), base["bits"] or defaults.INT8
    context = choose_context(checkpoint.name, checkpoint.shape, context)
    if training and streams == 1 and (mode is None or defaults.mode_named(mode).splits):
        workload = Workload.for_training(context, defaults.RANK if rank is None else rank)
    else:
        workload = Workload.for_generating(context, rank or 0, streams)
    workload = dataclasses.replace(workload, targets=check_targets(targets))
    where = Where(boards, link=link, baud=baud, topology=topology, radio_rate=radio_rate, split=split)
    return plan_or_offer(checkpoint, bits, workload, where, mode, batch=batch, temperature=temperature)


def federate(model: FilePath, *data: FilePath, mode: str = "federated", **options: Any) -> dict[str, Any]:
    """`train` with one group of the data to a board."""
    if not defaults.mode_named(mode).in_rounds:
        raise UserError(f"The mode is '{mode}'. Choose federated, local or experts.")
    return train(model, *data, mode=mode, **options)


def evaluate(
    model: FilePath | None,
    data: FilePath,
    *,
    where: Where,
    adapter: FilePath | None = None,
    context: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The integer model's loss on a text or a table, beside the float model's with the same adapter."""
    files = {"model": model, "data": data, "adapter": adapter, "tokenizer": tokenizer}
    columns = {"prompt_column": prompt_column, "answer_column": answer_column}
    others = {"context": context, "bits": bits, "trust_tokenizer": trust_tokenizer}
    task = open_task(files | columns | others, observer or Observer())
    return task.evaluate(where)


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to turn requests into commands. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, COMMANDS, val=COMMANDS_HELD_OUT, where=where, **options)


def demo_text(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where, **options)


def export(
    model: FilePath | None,
    output: FilePath,
    *,
    format: str,
    adapter: FilePath | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    force: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """`peft` makes a folder, and `llama2c` a merged model and a tokenizer. `force` replaces files.

    A base of 4 or 5 bits is written in float, with the values that boards hold.
    """
    exporter.check(format, output)
    base, adapter, tokenizer, trust_tokenizer = files_with_base(model, adapter, tokenizer, trust_tokenizer)
    check_bits(bits)
    if adapter is None and bits in (None, defaults.INT8):  # a conversion in float, whatever integers lose
        loaded, tuned = load_model(base, tokenizer, trust_tokenizer), None
    else:
        opened = open_language_model(base, tokenizer, trust_tokenizer, base_of(adapter), observer, bits)
        loaded, tuned = opened.source, read_adapter(adapter, opened)
        if opened.bits < defaults.INT8:
            rounded = functools.partial(with_rounded_weights, loaded.llama, opened)
            loaded = dataclasses.replace(loaded, read=rounded, hugging_face=None)
    inputs = [Path(adapter, ADAPTER_FILE) if Path(adapter).is_dir() else Path(adapter)] if adapter else []
    inputs = exporter.source_files(base, tokenizer) + inputs
    return exporter.write(format, loaded, tuned, output, force, inputs)
