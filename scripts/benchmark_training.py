"""Measures training for docs/reference/performance.md. Comparing needs torch, transformers and peft."""

import argparse
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from espflock import api
from espflock.data.corpus import Corpus, CorpusReader, Window
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.tasks.task import ALL
from espflock.tasks.text import TextTask
from espflock.training import schedule

ON_THE_PC = api.Where(reference=True)
SEEDS = range(3)
TEXT_SEEDS = range(10)  # since one seed's gap to PEFT varies by about 0.015
# Adam's rates and its first beta. Over the few updates of a text, 0.5 beats the usual 0.9.
ADAM_FOR_TEXT = (0.014, 0.02, 0.028, 0.04), 0.5
ADAM_FOR_PAIRS = (0.0025, 0.005, 0.01), 0.9


class Peft:
    """Adam in float on all seven projections, with the rank, batches and schedule that espflock chooses."""

    def __init__(self, run: dict[str, Any], folder: Path) -> None:
        given = {name: run["settings"][name] for name in ("model", "data", "val", "seed")}
        task = open_task(given, Observer())
        assert isinstance(task, TextTask)
        self.task, self.dataset = task, task.read()
        self._base = api.export(None, folder / "peft", format="peft", adapter=run["run"], force=True)["base"]

    def train(self, rate: float, beta: float) -> None:
        import peft
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.task.change(rate=rate)
        settings, windows = self.task.settings, self.dataset.groups[ALL]
        torch.manual_seed(settings.seed)
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules="all-linear")
        self._model = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(self._base), config
        )
        adam = torch.optim.Adam([p for p in self._model.parameters() if p.requires_grad], betas=(beta, 0.99))
        for planned in schedule.Course(windows, settings.budget(windows.targets), settings).ahead:
            adam.param_groups[0]["lr"] = planned.rate
            adam.zero_grad()
            (self._judge(planned.step.windows)[0] / planned.targets).backward()
            adam.step()

    def _judge(self, windows: Sequence[Window]) -> tuple[Any, int]:
        """The summed loss, and the number of windows whose every target ranks first."""
        import torch

        def padded(rows: Iterable[Sequence[int]], value: int) -> Any:
            return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, value)

        logits = self._model(padded((each.tokens[:-1] for each in windows), 0), use_cache=False).logits
        targets = padded(
            ([-100] * each.unscored + [*each.tokens[each.unscored + 1 :]] for each in windows), -100
        )
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return loss, int(((logits.argmax(-1) == targets) | (targets < 0)).all(1).sum())

    def score(self, windows: Corpus) -> tuple[float, float]:
        """The mean loss, and the exact match."""
        import torch

        with torch.no_grad():
            parts = [self._judge(windows[first : first + 16]) for first in range(0, len(windows), 16)]
        losses, right = zip(*parts, strict=True)
        return float(sum(losses)) / windows.targets, sum(right) / len(windows)


def against_peft(model: str, texts: list[Path], folder: Path) -> None:
    rates, beta = ADAM_FOR_TEXT
    for text, val in [(SHIP_LOG, SHIP_LOG_HELD_OUT), *((text, None) for text in texts)]:
        losses = []
        for seed in TEXT_SEEDS:
            ours = api.train(model, text, val=val, seed=seed, where=ON_THE_PC, runs=folder)
            theirs, own = Peft(ours, folder), [ours["loss_before"], ours["loss_after"]]
            for rate in rates:
                theirs.train(rate, beta)
                own.append(theirs.score(theirs.dataset.held_out[ALL])[0])
            losses.append(own)
        before, after, *by_rate = map(statistics.fmean, zip(*losses, strict=True))
        print(
            f"{text.name}: {before:.3f} before, {after:.3f} by espflock, "
            f"{after - min(by_rate):+.3f} from the best of PEFT's",
            ", ".join(f"{loss:.3f} at {rate}" for rate, loss in zip(rates, by_rate, strict=True)),
            flush=True,
        )


def pairs(model: str, tasks: list[Path], folder: Path) -> None:
    rates, beta = ADAM_FOR_PAIRS
    for task in tasks:
        ours = api.train(model, task / "train.jsonl", where=ON_THE_PC, runs=folder)
        share = api.evaluate(model, task / "test.jsonl", where=ON_THE_PC, adapter=ours["run"])["exact_match"]
        print(
            f"{task.name}: {share:.1%} by espflock, after {ours['tokens_trained']:,} scored tokens",
            flush=True,
        )
        theirs = Peft(ours, folder)
        source = theirs.task.model.source
        reader = CorpusReader(source.tokenizer, source.shape.max_context, template=theirs.task.template)
        for rate in rates:
            theirs.train(rate, beta)
            print(f"  {theirs.score(reader.read(task / 'test.jsonl'))[1]:.1%} by PEFT at {rate}", flush=True)


def continual(model: str, texts: list[Path], folder: Path) -> None:
    for text in texts:
        for seed in SEEDS:
            common: dict[str, Any] = {"where": ON_THE_PC, "seed": seed, "runs": folder}
            first = api.train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, **common)
            rises, gains = [], []
            for preset in (None, "continual"):
                second = api.train(model, text, adapter=first["run"], preset=preset, **common)
                old = api.evaluate(model, SHIP_LOG_HELD_OUT, where=ON_THE_PC, adapter=second["run"])
                rises.append(old["loss"] - first["loss_after"])
                gains.append(second["loss_before"] - second["loss_after"])
            print(
                f"{text.name}, seed {seed}: {rises[1] / rises[0]:.0%} of the plain rise of {rises[0]:.2f} on "
                f"the ship log, and {gains[1] / gains[0]:.0%} of the plain gain of {gains[0]:.2f}",
                flush=True,
            )


def main() -> None:
    benchmarks = {"peft": against_peft, "pairs": pairs, "continual": continual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model")
    data = "texts to use beside the ship log; for `pairs`, folders with train.jsonl and test.jsonl"
    parser.add_argument("data", nargs="+", type=Path, help=data)
    arguments = parser.parse_args()
    print("espflock's figures come from the integer reference on this PC, which gives the boards' bits.")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.benchmark](arguments.model, arguments.data, Path(folder))


if __name__ == "__main__":
    main()
