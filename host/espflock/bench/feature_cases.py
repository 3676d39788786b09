"""What `bench features` times on the PC, and the inputs that it makes for that."""

import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from espflock import api, demo
from espflock.bench.workloads import PROMPTS
from espflock.models.tokenizer import STORY

Result = dict[str, Any]

BOARD = "esp32-s3-psram"
_MIXED = "4xesp32,4xesp32-c3,4xesp32-s3,4xesp32-s3-psram"
_COLUMNS: dict[str, Any] = {"group": "subject", "ignore": "side,window"}
_REFERENCE: dict[str, Any] = {"reference": True}
_WORDS_A_LINE = 40


class Case(NamedTuple):
    """One command, which is run from the command line and from Python."""

    command: str
    size: str  # of the input, in words
    arguments: Callable[[], tuple[object, ...]]  # late, so that only the inputs in use are made
    options: dict[str, Any]
    unit: str = ""  # of the rate
    count: Callable[[Result], int] = lambda _: 0

    @property
    def feature(self) -> str:
        return (
            self.command
            + " in rounds" * ("rounds" in self.options)
            + ", reference" * ("reference" in self.options)
        )


class Inputs:
    """Made from a seed in `folder`, each at its first use."""

    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.folder = model, folder

    def text(self, words: int) -> Path:
        """The words of the shipped texts, in a random order."""
        known = f"{STORY} {demo.SHIP_LOG.read_text('utf-8')}".split()
        draw = functools.partial(random.Random(0).choices, known, k=_WORDS_A_LINE)
        path = self.folder / f"{words}.txt"
        path.write_text("".join(" ".join(draw()) + "\n\n" for _ in range(words // _WORDS_A_LINE)), "utf-8")
        return path

    def table(self, rows: int) -> Path:
        """Rows of the watch exercises, with noise."""
        import pandas as pd  # slow to import

        table = pd.read_csv(demo.WATCH_EXERCISES).sample(rows, replace=True, random_state=0)
        features = table.select_dtypes(float).columns
        table[features] *= np.random.default_rng(0).normal(1, 0.05, (rows, len(features)))
        table.round(4).to_csv(path := self.folder / f"{rows}.csv", index=False)
        return path

    @functools.cached_property
    def classifier(self) -> Path:
        api.pretrain(self.table(1000), path := self.folder / "classifier.safetensors", folds=0, **_COLUMNS)
        return path

    def run(self, tokens: int) -> str:
        options: dict[str, Any] = {"tokens": tokens, "batch": 1, "context": 8, "patience": 0}
        where = api.Where(reference=True)
        return str(api.train("fables-mini", demo.SHIP_LOG, where=where, **options)["run"])


def cases(inputs: Inputs) -> list[Case]:
    """Each command has a small input and a large one."""
    model, text, table = inputs.model, inputs.text, inputs.table
    one, two = {"sim": BOARD}, {"sim": f"2x{BOARD}"}
    pretraining = _COLUMNS | {"output": inputs.folder / "pretrained.safetensors", "force": True}
    rounds = {"mode": "federated", "group": "subject", "rounds": 20}

    def written(result: Result) -> int:
        return sum(len(stream["tokens"]) for stream in result["streams"])

    def generate(size: str, prompts: int, options: dict[str, Any]) -> Case:
        options = options | {"temperature": 0, "mode": "pipeline"}
        return Case("generate", size, lambda: (model, PROMPTS[-prompts:]), options, "tokens", written)

    def on_text(command: str, words: int, options: dict[str, Any], more: str = "") -> Case:
        size = f"{words:,} words{more}"
        return Case(
            command,
            size,
            lambda: (model, text(words)),
            options,
            "tokens",
            lambda result: options.get("tokens") or result["tokens"],
        )

    def pretrain(rows: int) -> Case:
        return Case("pretrain", f"{rows:,} rows", lambda: (table(rows),), pretraining, "rows", lambda _: rows)

    def on_table(command: str, rows: int, options: dict[str, Any], unit: str, count: int) -> Case:
        size = f"{rows:,} rows" + ", on 2 boards" * ("sim" in options)
        return Case(command, size, lambda: (inputs.classifier, table(rows)), options, unit, lambda _: count)

    return [
        Case("plan", "6 equal boards", lambda: (model,), {"boards": f"6x{BOARD}"}),
        Case("plan", "16 mixed boards", lambda: (model,), {"boards": _MIXED}),
        Case("discover", "1 board", tuple, one),
        Case("discover", "16 mixed boards", tuple, {"sim": _MIXED}),
        generate("8 tokens", 1, _REFERENCE | {"tokens": 8}),
        generate("20 prompts", 20, _REFERENCE),
        generate("8 tokens, on 1 board", 1, one | {"tokens": 8}),
        generate("20 prompts, on 2 boards", 20, two),
        on_text("eval", 200, _REFERENCE),
        on_text("eval", 20_000, _REFERENCE),
        on_text("eval", 2000, two, ", on 2 boards"),
        on_text("train", 2000, _REFERENCE | {"tokens": 4096}),
        on_text("train", 1_000_000, _REFERENCE | {"tokens": 4096}),
        on_text("train", 2000, two | {"tokens": 4096}, ", on 2 boards"),
        pretrain(500),
        pretrain(20_000),
        on_table("eval", 500, _REFERENCE, "rows", 500),
        on_table("eval", 100_000, _REFERENCE, "rows", 100_000),
        on_table("train", 500, _REFERENCE | rounds, "rounds", 20),
        on_table("train", 20_000, _REFERENCE | rounds, "rounds", 20),
        on_table("train", 500, rounds | two, "rounds", 20),
        Case("report", "8 steps", lambda: (inputs.run(64),), {}),
        Case("report", "1,000 steps", lambda: (inputs.run(8000),), {}),
    ]
