"""What a run's folder holds, read for showing. The run may have stopped anywhere, or still be going."""

import contextlib
import functools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espflock.defaults import Mode, mode_named
from espflock.errors import UserError
from espflock.runs.record import RECORD_FILE, Run, read_lines


@dataclass(frozen=True)
class History:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def find(cls, run: str | Path, runs: Path) -> "History":
        """`run` is a run's folder, a file in it, or its name under `runs`."""
        path = Path(run)
        places = (path.parent if path.is_file() else path, runs / path)
        folder = next((place for place in places if (place / RECORD_FILE).is_file()), None)
        if folder is None:
            raise UserError(f"{run} is not the folder of a run. `espflock runs` lists them.")
        return cls(folder, Run.open(folder).record)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def sittings(self) -> list[dict[str, Any]]:
        """A resume counts afresh, and files the earlier counts."""
        return [*(self.record.get("resumed") or ()), self.record]

    @functools.cached_property
    def board_names(self) -> dict[str, str]:
        """By MAC, those that boards had when they last took part."""
        rows = [row for sitting in self.sittings for row in sitting.get("links") or ()]
        return {row.get("at"): row["name"] for row in rows if row.get("name")}

    def shown(self, name: str) -> str:
        """A deployed board is a client, under its MAC."""
        return self.board_names.get(name, name)

    @property
    def settings(self) -> dict[str, Any]:
        """Groups such as `where` are opened up, as in `where.sim`."""
        flat: dict[str, Any] = {}
        for key, value in self.record.get("settings", {}).items():
            if isinstance(value, dict):
                flat |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                flat[key] = value
        return flat

    @property
    def mode(self) -> Mode:
        return mode_named(self.settings.get("mode"))

    @property
    def unit(self) -> str:
        """What `tokens_trained` and `tokens_per_s` count."""
        return "rows" if self.record.get("unit") == "rows" else "tokens"

    @functools.cached_property
    def rounds(self) -> list[dict[str, Any]]:
        return list(self.lines("rounds.jsonl"))

    def lines(self, name: str) -> Iterator[dict[str, Any]]:
        return read_lines(self.folder / name)

    def column(self, key: str) -> NDArray[np.float64]:
        """One value a step, and NaN where a step lacks it."""
        return np.array(self._steps.get(key, [np.nan] * len(self._steps["step"])))

    def last(self, key: str) -> float | None:
        known = self.column(key)[np.isfinite(self.column(key))]
        return float(known[-1]) if len(known) else None

    @functools.cached_property
    def _steps(self) -> "dict[str, array[float]]":
        """By column, since a long run has a million."""
        columns = {"step": array("d")}
        for count, step in enumerate(self.lines("steps.jsonl")):
            for key in step.keys() - columns.keys():
                columns[key] = array("d", [np.nan]) * count
            for key, column in columns.items():
                value = step.get(key)
                column.append(value if isinstance(value, int | float) else np.nan)
        return columns

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Any key may be missing, but one that holds the wrong kind of value is damage."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Run(self.folder, self.record).damage(f"({error})") from error


def setting_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(setting_text, value))
    return "" if value is None else str(value)


def last_part(path: str) -> str:
    """Of a path from any system."""
    return PureWindowsPath(path).name
