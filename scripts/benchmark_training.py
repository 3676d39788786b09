"""Measures training for docs/reference/performance.md. `peft` needs torch, transformers and peft."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from espflock import api, defaults
from espflock.data.corpus import Corpus, Window, read_corpus
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.models.catalog import load_model
from espflock.settings import Settings
from espflock.training import schedule
from espflock.training.schedule import Rates

ON_THE_PC = api.Where(reference=True)
ADAM_RATES = (0.005, 0.01, 0.02, 0.04)
ADAM_BETAS = (0.5, 0.99)  # over so few updates, these beat the usual 0.9


def loss_with_adam(base: str, training: Corpus, held_out: Corpus, rate: float) -> float:
    """Exact gradients and all seven projections, on the windows and the schedule that espflock uses."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(r=defaults.RANK, lora_alpha=defaults.RANK, target_modules="all-linear")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    adam = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], betas=ADAM_BETAS)

    def summed_loss(window: Window) -> Any:
        ids = torch.tensor(window.tokens)
        logits = model(ids[None, :-1]).logits[0, window.unscored :]
        return torch.nn.functional.cross_entropy(logits, ids[window.unscored + 1 :], reduction="sum")

    settings = Settings(rate=rate)
    for planned in schedule.steps(training, defaults.TRAINING_TOKENS, settings, Rates(settings.schedule)):
        adam.param_groups[0]["lr"] = planned.rate
        adam.zero_grad()
        (summed_loss(*planned.step.windows) / planned.targets).backward()
        adam.step()
    with torch.no_grad():
        return sum(float(summed_loss(window)) for window in held_out) / held_out.targets


def against_peft(model: str, texts: list[Path], folder: Path) -> None:
    tokenizer = load_model(model).tokenizer
    for text, val in [(SHIP_LOG, SHIP_LOG_HELD_OUT), *((text, None) for text in texts)]:
        ours = api.train(model, text, val=val, where=ON_THE_PC, runs=folder)
        base = api.export(model, folder / "peft", format="peft", adapter=ours["run"], force=True)["base"]
        whole = read_corpus(text, tokenizer, defaults.CONTEXT)
        parts = (whole, read_corpus(val, tokenizer, defaults.CONTEXT)) if val else whole.hold_out(0)
        theirs = {rate: loss_with_adam(base, *parts, rate) for rate in ADAM_RATES}
        print(
            f"{text.name}: {ours['loss_before']:.3f} before, {ours['loss_after']:.3f} by espflock, "
            f"{ours['loss_after'] - min(theirs.values()):+.3f} from the best of PEFT's",
            ", ".join(f"{loss:.3f} at {rate}" for rate, loss in theirs.items()),
            flush=True,
        )


def continual(model: str, texts: list[Path], folder: Path) -> None:
    for text in texts:
        for seed in range(3):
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
    benchmarks = {"peft": against_peft, "continual": continual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path, help="to use beside the ship log")
    arguments = parser.parse_args()
    print("espflock's figures come from the integer reference on this PC, which gives the boards' bits.")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.benchmark](arguments.model, arguments.texts, Path(folder))


if __name__ == "__main__":
    main()
