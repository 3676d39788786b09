"""Learning from sensors in one go: pretrain on two people, then tune on eight others, alone and together."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.connection import demo_boards
from espflock.cluster.where import Where
from espflock.demo import WATCH_EXERCISES
from espflock.files import FilePath
from espflock.progress import Observer
from espflock.runs.record import RUNS, new_folder
from espflock.runs.results import report
from espflock.tasks.pretraining import pretrain
from espflock.training.run import train

GROUP = "subject"
_KNOWN = ("1", "2")
# Windows of a recording. Those in between overlap both.
_TUNING = range(5)
_FIRST_HELD_OUT = 7
_SHARED_OPTIONS = ("seed", "rank", "boards")


def prepare_watch_exercises(folder: Path, known: Collection[str], seed: int) -> dict[str, Any]:
    """Pretrains on the `known` subjects. Each other has 70 early rows, and late ones that are held out."""
    import pandas as pd

    rows = pd.read_csv(WATCH_EXERCISES, dtype=str)  # as text, so that each value is written as it was
    is_known, window = rows[GROUP].isin(known), rows["window"].astype(int)
    parts = {
        "pretraining": is_known,
        "tuning": ~is_known & window.isin(_TUNING),
        "held-out": ~is_known & (window >= _FIRST_HELD_OUT),
    }
    tables = {name: folder / f"{name}.csv" for name in parts}
    for name, chosen in parts.items():
        rows[chosen].drop(columns=["side", "window"]).to_csv(tables[name], index=False)
    model = folder / "watch.safetensors"
    pretrained = pretrain(tables["pretraining"], model, group=GROUP, seed=seed)
    return {"model": model, "data": tables["tuning"], "val": tables["held-out"], "pretrain": pretrained}


def demo_sensors(
    *, where: Where | None = None, runs: FilePath = RUNS, observer: Observer | None = None, **options: Any
) -> dict[str, Any]:
    """The federated run's result, with `pretrain`, `local` and `report`. The `options` are for that run."""
    observer, where = observer or Observer(), where or demo_boards(defaults.SENSOR_BOARDS, observer)
    observer.phase("Pretraining on two people's smartwatch exercises")
    files = prepare_watch_exercises(
        new_folder(Path(runs), "watch-exercises"), _KNOWN, options.get("seed") or 0
    )
    pretrained = files.pop("pretrain")
    observer.note("Eight other people have 70 rows each. First their boards learn together.")
    common: dict[str, Any] = {**files, "group": GROUP, "where": where, "runs": runs, "observer": observer}
    together = train(**common, mode="federated", **options)
    observer.note("Now each learns alone.")
    common |= {name: options.get(name) for name in _SHARED_OPTIONS}
    alone = train(**common, mode="local")
    return together | {"pretrain": pretrained, "local": alone, "report": report(together["run"])["report"]}
