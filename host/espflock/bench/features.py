"""The time of every feature, from the command line, from Python and on a board."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from espflock import api, defaults
from espflock.bench import paced_features
from espflock.bench.feature_cases import BOARD, Case, Inputs, Result, cases
from espflock.bench.paced_features import Timing
from espflock.errors import RunError, UserError
from espflock.files import FilePath
from espflock.models.language import open_language_model
from espflock.progress import Observer
from espflock.sim.interpreter import NoInterpreterError, find_interpreter

_COMMAND_LINE, _PYTHON, _ON_BOARD = "command line", "Python", "on board"
_PLACES = {field.name for field in dataclasses.fields(api.Where)}


def measure_features(
    model: FilePath = defaults.DEMO_MODEL, *, only: Sequence[str] = (), observer: Observer | None = None
) -> dict[str, Any]:
    """`only` names the features to time. Meanwhile, the current folder is a temporary one."""
    observer, name = observer or Observer(), open_language_model(model).name
    try:
        find_interpreter()
    except NoInterpreterError as error:
        raise UserError(f"{error.reason} This benchmark needs virtual boards.") from None
    model = os.path.abspath(model) if os.path.exists(model) else str(model)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # runs go to the current folder
        measures = _measures(Inputs(model, Path(folder)))
        if unknown := [each for each in only if each not in measures]:
            raise UserError(f"There is no feature '{unknown[0]}'. Choose from: {', '.join(measures)}.")
        rows = []
        for feature in dict.fromkeys(only or measures):
            observer.phase(f"Timing {feature}")
            rows += [row for measure in measures[feature] for row in measure()]
    return {"model": name, "profile": BOARD, "rows": rows}


def _measures(inputs: Inputs) -> dict[str, list[Callable[[], Iterator[Result]]]]:
    """By the name that `only` takes."""
    found: dict[str, list[Callable[[], Iterator[Result]]]] = {"start-up": [_start_up]}
    for case in cases(inputs):
        found.setdefault(case.command, []).append(functools.partial(_both_ways, case))
    return found | {
        "console": [lambda: _paced(_PYTHON, paced_features.console(inputs))],
        "flock.writer": [lambda: _paced(_ON_BOARD, paced_features.writer(inputs))],
        "flock.sensor": [lambda: _paced(_ON_BOARD, paced_features.sensor(inputs))],
    }


def _row(timing: Timing, interface: str, source: str) -> Result:
    feature, size, seconds, count, unit = timing
    rate = {"rate": count / seconds, "unit": f"{unit}/s"} if unit else {"rate": None, "unit": None}
    row = {"feature": feature, "interface": interface, "input": size, "seconds": seconds}
    return row | rate | {"source": source}


def _paced(interface: str, timings: Iterator[Timing]) -> Iterator[Result]:
    return (_row(timing, interface, "virtual-paced") for timing in timings)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """In processor time, with that of the processes which it starts. A busy PC changes that little."""

    def spent() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    before, result = spent(), work()
    return spent() - before, result


def _python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise RunError(f"`python {' '.join(arguments)}` failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout.decode()


def _start_up() -> Iterator[Result]:
    for interface, size, arguments in (
        (_COMMAND_LINE, "espflock --help", ("-m", "espflock", "--help")),
        (_PYTHON, "import espflock.api", ("-c", "import espflock.api")),
    ):
        seconds, _ = _timed(functools.partial(_python, *arguments))
        yield _row(Timing("start-up", size, seconds), interface, "pc")


def command_line(case: Case, arguments: Sequence[object]) -> list[str]:
    words = [case.command, "--json"]
    for each in arguments:
        words += each if isinstance(each, tuple) else [str(each)]
    for name, value in case.options.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def _both_ways(case: Case) -> Iterator[Result]:
    arguments = case.arguments()
    options = {name: value for name, value in case.options.items() if name not in _PLACES}
    if place := {name: value for name, value in case.options.items() if name in _PLACES}:
        options["where"] = api.Where(**place)
    function = getattr(api, {"eval": "evaluate"}.get(case.command, case.command))
    for interface, work in (
        (_COMMAND_LINE, lambda: json.loads(_python("-m", "espflock", *command_line(case, arguments)))),
        (_PYTHON, lambda: function(*arguments, **options)),
    ):
        seconds, result = _timed(work)
        timing = Timing(case.feature, case.size, seconds, case.count(result), case.unit)
        yield _row(timing, interface, "virtual" if "sim" in place else "pc")
