"""Measures what a deployed board gains by learning its wearer, on the watch exercises.

For each subject and seed, a model is pretrained on the other nine and deployed to a virtual ESP32-C3. The
board learns windows 0 to 4 through `learn`, and predicts windows 7 and up.
docs/reference/performance.md gives the results.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from espflock import api, demo
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named
from espflock.models.classifier.model import Classifier

# The seven lines of the Fano plane: each class is in three choices, and each pair in one.
CHOICES = [[(first + step) % 7 for step in (0, 1, 3)] for first in range(7)]

ON_THE_BOARD = """
from array import array
from flock.sensor import Model
model = Model()
file = open('/rows', 'rb')
sample = array('f', range(len(model.inputs())))
def row(index):
    print(end=' ' * (index % 32 == 0))
    file.seek(4 * len(sample) * index)
    file.readinto(sample)
    return sample
def trial(lesson, tests):
    model.reset()
    for index, label in lesson:
        model.learn(row(index), model.labels[label])
        model.poll()
    while model.poll():
        print(end=' ')
    return bytes(model.labels.index(model.predict(row(index))[0]) for index in tests)
"""


def measure(port: str, path: Path, rows: pd.DataFrame, seed: int, three: bool) -> dict[str, float]:
    """Accuracies on one subject."""
    model = Classifier.load(path)
    taught = int((rows.window < 5).sum())
    rows = pd.concat([rows[rows.window < 5], rows[rows.window >= 7]])
    values, labels = rows[list(model.features)].to_numpy(), rows.label.map(model.labels.index).to_numpy()
    lesson = sorted(enumerate(labels[:taught].tolist()), key=lambda each: each[1])
    tested = labels[taught:]
    [board] = api.deploy(path, where=api.Where(ports=[port]), output=path.parent / "learned")["boards"]
    assert board["status"] == "deployed", board["error"]
    target = Target(port_named(port), "mpremote", lambda *_: None)
    target.greet()
    files = target.filesystem()
    files.write("/rows", values.astype("<f4").tobytes())
    files.evaluate(ON_THE_BOARD, "None")

    def right(lesson: list[tuple[int, int]]) -> "np.typing.NDArray[np.bool_]":
        answers = files.evaluate("", f"trial({lesson}, range({taught}, {len(rows)}))")
        return np.asarray(np.frombuffer(answers, np.uint8) == tested)

    base = right([])
    shares = {
        "float": np.mean(model.logits(values[taught:]).argmax(axis=1) == tested),
        "integers": base.mean(),
        "tuned, rows mixed": right(random.Random(seed).sample(lesson, len(lesson))).mean(),
        "tuned, one class at a time": right(lesson).mean(),
    }
    parts = defaultdict(list)
    for choice in CHOICES if three else ():
        after, chosen = right([each for each in lesson if each[1] in choice]), np.isin(tested, choice)
        for name, part in (("three classes", chosen), ("other four", ~chosen)):
            parts[f"{name}, before"].append(base[part].mean())
            parts[f"{name}, after"].append(after[part].mean())
    files.evaluate("model.reset()", "None")
    target.release()
    return {name: 100 * float(np.mean(each)) for name, each in (shares | parts).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--seeds-for-three", type=int, default=5, help="of those, for tuning on three classes"
    )
    parser.add_argument("--models", type=Path, help="keep the pretrained models here, and use those it has")
    options = parser.parse_args()
    table = pd.read_csv(demo.WATCH_EXERCISES)
    results = []
    with tempfile.TemporaryDirectory() as scratch, api.virtual_boards("esp32-c3") as boards:
        folder = options.models or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(options.seeds):
            for subject, rows in table.groupby("subject"):
                if not (path := folder / f"without-{subject}-{seed}.safetensors").exists():
                    table[table.subject != subject].to_csv(others := Path(scratch, "others.csv"), index=False)
                    api.pretrain(others, path, group="subject", ignore="side,window", folds=0, seed=seed)
                results.append(measure(boards.ports[0], path, rows, seed, seed < options.seeds_for_three))
            print(f"Mean accuracy in percent over {len(results)} runs (source: virtual):")
            print(pd.DataFrame(results).mean().round(2).to_string(), flush=True)


if __name__ == "__main__":
    main()
