"""Measures what teaching one class does to it and to the others, for docs/reference/performance.md.

python scripts/lesson_figures.py
python scripts/lesson_figures.py --raw raw_25hz.csv
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from espflock import api, demo
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import Classifier, quantise_classifier
from espflock.models.classifier.reference import RANK, tune
from espflock.tasks.rows import rows_for

TAUGHT = 5  # windows of each arm's recording
FIRST_TESTED = 7  # those between overlap both
ROOM = 90  # percent right, at most, for a class to have room
WAYS = {
    "learn": "on a deployed board",
    "local": "with `train --mode local`",
    "again": "on a board that was deployed with the wearer's own adapter, and has none of its rows",
}


def tuned_locally(path: Path, own: pd.DataFrame) -> dict[str, Path]:
    """The adapter that `train --mode local` makes of each class's lesson."""
    window = Classifier.load(path).window
    length = window.length + (TAUGHT - 1) * window.hop if window else TAUGHT
    table = own.groupby(["side", "label"]).head(length)
    table.assign(lesson=table.label).to_csv(data := path.with_name("lessons.csv"), index=False)
    where = api.Where(reference=True)
    run = api.federate(path, data, mode="local", group="lesson", where=where, runs=path.parent)
    return {client["name"]: Path(client["adapter"]) for client in run["clients"]}


def lessons(path: Path, own: pd.DataFrame, way: str = "learn", taught: Sequence[str] = ()) -> pd.DataFrame:
    """For each class that one wearer teaches and each class tested: the percentage right, and its change."""
    source = Classifier.load(path)
    model, parts = quantise_classifier(source), []
    for _, arm in own.groupby("side"):
        arm.to_csv(table := path.with_name("arm.csv"), index=False)
        rows = rows_for(source, table)
        parts.append((rows.values, rows.labels, pd.Series(rows.labels).groupby(rows.labels).cumcount()))
    values, labels, windows = map(np.concatenate, zip(*parts, strict=True))
    start = Adapter.fresh(model, RANK, deployed.SEED)
    if way == "again":
        early = windows < TAUGHT
        start = tune(model, source.encode(values[early], labels[early]), start, deployed.SEED)
        values, labels, windows = values[~early], labels[~early], windows[~early] - TAUGHT
    tested = windows >= FIRST_TESTED

    def right(adapter: Adapter) -> "np.typing.NDArray[np.float64]":
        answers = model.reference(adapter).predict(source.scaling.apply(values[tested]))[0]
        return 100 * np.bincount(labels[tested], answers == labels[tested]) / np.bincount(labels[tested])

    before, results = right(start), []
    files = tuned_locally(path, own) if way == "local" else {}
    for label in taught or source.labels:
        lesson = (labels == source.labels.index(label)) & (windows < TAUGHT)
        if files:
            after = right(Adapter.load(files[label], model))
        else:
            after = right(tune(model, source.encode(values[lesson], labels[lesson]), start, deployed.SEED))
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
    parser.add_argument("--way", choices=WAYS, default="learn", help="; ".join(map(": ".join, WAYS.items())))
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
                if options.no_statistics:
                    replace(Classifier.load(path), class_means=None, class_covariances=None).save(path)
                results.append(lessons(path, own, options.way))
    print(f"{len(results)} models (source: reference)")
    print(summary(pd.concat(results, ignore_index=True)).round(1).to_string())


if __name__ == "__main__":
    main()
