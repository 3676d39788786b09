"""Measures what teaching one class does to it and to the others. docs/lessons.md gives the results.

python scripts/lesson_figures.py
python scripts/lesson_figures.py --raw raw_25hz.csv
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from espflock import api, demo
from espflock.api.pretraining import rows_for
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import Classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.models.classifier.reference import RANK, Network, tune

TAUGHT = 5  # windows of each arm's recording
FIRST_TESTED = 7  # those between overlap both
ROOM = 90  # percent right, at most, for a class to have room


def lessons(source: Classifier, own: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """For each class that one wearer teaches and each class tested: the percentage right, and its change."""
    model, parts = quantise_classifier(source), []
    for _, arm in own.groupby("side"):
        arm.to_csv(folder / "arm.csv", index=False)
        rows = rows_for(source, folder / "arm.csv")
        parts.append((rows.values, rows.labels, pd.Series(rows.labels).groupby(rows.labels).cumcount()))
    values, labels, windows = map(np.concatenate, zip(*parts, strict=True))
    tested = windows >= FIRST_TESTED

    def right(adapter: Adapter | None) -> "np.typing.NDArray[np.float64]":
        answers = Network(model, adapter).predict(model.scaling.apply(values[tested]))[0]
        return 100 * np.bincount(labels[tested], answers == labels[tested]) / np.bincount(labels[tested])

    before, start, results = right(None), Adapter.fresh(model, RANK, deployed.SEED), []
    for index, label in enumerate(source.labels):
        lesson = (labels == index) & (windows < TAUGHT)
        after = right(tune(model, model.encode(values[lesson], labels[lesson]), start, deployed.SEED))
        results.append({"taught": label, "tested": source.labels, "before": before, "change": after - before})
    return pd.concat(map(pd.DataFrame, results))


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """By the class taught, in points."""
    own, others = results[results.taught == results.tested], results[results.taught != results.tested]
    with_room = own[own.before <= ROOM].groupby("taught").change
    pairs = others.groupby(["taught", "tested"]).change.mean().unstack()
    columns = {
        "lessons with room": with_room.size(),
        "their gain": with_room.mean(),
        "gain of all": own.groupby("taught").change.mean(),
        "class hurt most": pairs.idxmin(axis=1),
        "its change": pairs.min(axis=1),
        "worst wearer": others.groupby("taught").change.min(),
    }
    return pd.DataFrame(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw", type=Path, help="the recordings at 25 Hz, in place of the shipped features")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="of pretraining")
    parser.add_argument("--no-statistics", action="store_true", help="as if the model file had none")
    options = parser.parse_args()
    table = pd.read_csv(options.raw or demo.WATCH_EXERCISES)
    ignore, window = ("side,t_ms", 50) if options.raw else ("side,window", None)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        others, path = Path(scratch, "others.csv"), Path(scratch, "model.safetensors")
        for subject, own in table.groupby("subject"):
            table[table.subject != subject].to_csv(others, index=False)
            for seed in options.seeds:
                api.pretrain(
                    others,
                    path,
                    group="subject",
                    ignore=ignore,
                    window=window,
                    folds=0,
                    seed=seed,
                    force=True,
                )
                source = Classifier.load(path)
                if options.no_statistics:
                    source = replace(source, class_means=None, class_covariances=None)
                results.append(lessons(source, own, Path(scratch)))
    print(f"{len(results)} models, tuned as a deployed board does (source: reference)")
    print(summary(pd.concat(results, ignore_index=True)).round(1).to_string())


if __name__ == "__main__":
    main()
