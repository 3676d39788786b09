"""Measures rounds for docs/reference/performance.md, and prints each figure with its source.

python scripts/federated_figures.py accuracy --sim 8xesp32-c3
python scripts/federated_figures.py cadence
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import click

from espflock import api
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.training.sensors_demo import GROUP, prepare_watch_exercises

SPLITS = (("1", "2"), ("3", "4"), ("5", "6"), ("7", "8"), ("9", "10"))
POOLED_BATCHES = 800
# Four boards of one kind, slowed so that their speeds are as 1, 1, 2 and 3.
UNEQUAL = api.Where("4xesp32-s3", paced=True, faults="slow=0+1x6,slow=2x3,slow=3x2")


@click.group()
def main() -> None:
    pass


def watch(folder: Path, known: tuple[str, str], seed: int) -> dict[str, Any]:
    files = prepare_watch_exercises(folder, known, seed)
    return {name: files[name] for name in ("model", "data", "val")} | {"runs": folder, "seed": seed}


@main.command()
@click.option("--sim", help="Virtual boards, in place of the reference. The bits are the same.")
def accuracy(sim: str | None) -> None:
    """Eight clients against their pooled rows. Each figure is the last round's, not the best's."""
    rows = []
    for seed, known in enumerate(SPLITS):
        with tempfile.TemporaryDirectory() as folder:
            common = watch(Path(folder), known, seed)
            together = api.federate(**common, where=api.Where(sim, reference=not sim), group=GROUP)
            length: dict[str, Any] = {
                "rounds": POOLED_BATCHES // 10,
                "anchor": 10,
                "meta_controller": False,
            }
            pooled = api.federate(**common, where=api.Where(reference=True), clients=1, **length)
        last = (run["validations"][-1]["accuracy"] for run in (together, pooled))
        rows.append((together["accuracy_before"], *last))
        print(
            "Base of {}: {:.1%} before, {:.1%} federated, {:.1%} pooled".format(
                " and ".join(known), *rows[-1]
            )
        )
    before, federated, together_on_one = (
        100 * statistics.fmean(column) for column in zip(*rows, strict=True)
    )
    print(f"Mean: {before:.1f} before, {federated:.1f} federated ({together['source']}), ", end="")
    print(f"{together_on_one:.1f} pooled (reference)")
    print(f"Gain {federated - before:+.1f} points; {federated - together_on_one:+.1f} from pooled")


def seconds_to(loss: float, before: float, lines: list[dict[str, Any]]) -> float:
    """Between two rounds, the loss is taken to fall evenly."""
    elapsed = 0.0
    for line in lines:
        if line["held_out_loss"] <= loss:
            return float(elapsed + line["seconds"] * (before - loss) / (before - line["held_out_loss"]))
        elapsed, before = elapsed + line["seconds"], line["held_out_loss"]
    return float("inf")


@main.command()
@click.option("--model", type=click.Choice(["watch", "fables-mini"]), default="watch")
@click.option("--seeds", default=3)
@click.option("--rounds", default=8)
def cadence(model: str, seeds: int, rounds: int) -> None:
    """Each cadence's time to nine tenths of the fall in loss that equal rounds reach."""
    ratios = []
    common: dict[str, Any]
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            if model == "watch":
                common = watch(Path(folder), SPLITS[seed % len(SPLITS)], seed) | {"clients": 4, "rate": 0.005}
                held_out = common["val"].read_text().splitlines()
                common["val"].write_text("\n".join(held_out[::8]))  # paced boards are slow to simulate
            else:
                common = {"model": model, "data": SHIP_LOG, "val": SHIP_LOG_HELD_OUT, "runs": folder}
                common |= {"seed": seed, "anchor": 2, "max_anchor": 2, "rate": 0.003}
            common.setdefault("anchor", 10)
            common |= {"rounds": rounds, "schedule": "constant", "val_every": 1}
            lines: dict[str, list[dict[str, Any]]] = {"equal": [], "measured": []}
            for name, own in lines.items():
                run = api.federate(**common, where=UNEQUAL, cadence=name, on_round=own.append, patience=0)
        best = min(line["held_out_loss"] for line in lines["equal"])
        goal = best + (run["loss_before"] - best) / 10  # at the very best, noise would decide
        equal, measured = (seconds_to(goal, run["loss_before"], own) for own in lines.values())
        ratios.append(measured / equal)
        print(
            f"Seed {seed}: from {run['loss_before']:.2f} to {goal:.2f} in {equal:.1f} s with equal rounds, ",
            end="",
        )
        print(f"and {measured:.1f} s with batches of {list(lines['measured'][-1]['batches'].values())}")
    print(f"Time by cadence: {statistics.fmean(ratios):.2f} of that of equal rounds ({run['source']})")


if __name__ == "__main__":
    main()
