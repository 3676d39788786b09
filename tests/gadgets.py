"""Deployed boards as their owner meets them, and the mishaps that can end an update."""

import contextlib
import signal
import threading
from unittest import mock

import numpy as np

from espflock import api
from espflock.api import Where
from espflock.devices.flashing.repl import Repl
from espflock.models.adapter import Adapter

LOAD = "from flock.sensor import Model\nmodel = Model()\n"
WRITE = "from flock.writer import Model\ntext = ''.join(Model(30).generate('The', 8, 0))"


class PcDied(BaseException):
    """Nothing that the PC would have done afterwards happens."""


@contextlib.contextmanager
def ending(how, when):
    """At the first command to a board for which `when(number, code)` holds: "ctrl-c", or "death"."""
    run, sent, ended = Repl.run, [], []

    def counted(self, code):
        sent.append(code)
        if not ended and when(len(sent), code):
            ended.append(how)
            if how == "ctrl-c":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if ended == ["death"]:
            raise PcDied
        return run(self, code)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(Repl, "run", counted), contextlib.suppress(KeyboardInterrupt, PcDied):
            yield ended
    finally:
        signal.signal(signal.SIGINT, usual)


def lesson(values, labels):
    return "".join(
        f"model.learn({list(map(float, row))}, 'class {label}')\n"
        for row, label in zip(values, labels, strict=True)
    )


def deploy(model, ports, **options):
    """Each board's summary."""
    return api.deploy(model, where=Where(ports=ports), **options)["boards"]


def random_adapter(model, rank, seed, **options):
    fresh, rng = Adapter.fresh(model, rank, seed, **options), np.random.default_rng(seed)
    masters = {name: rng.integers(-3000, 3000, each.shape) for name, each in fresh.masters.items()}
    return Adapter(model, rank, masters)


def stored_rows(board, classifier):
    """By label, in the inputs' units."""
    folder, rows = f"/espflock/learned/{classifier.sha256[:16]}/rows", {}
    for path in board.listing().files:
        if path.startswith(folder):
            values = np.frombuffer(board.read(path)[8:], "<i2").reshape(-1, len(classifier.features))
            label = classifier.labels[int(path.removeprefix(folder))]
            rows[label] = values / 256 * classifier.deviation + classifier.mean
    return rows


def written(adapter, model="fables-mini"):
    """What `WRITE` must give."""
    options = {"tokens": 8, "temperature": 0, "adapter": adapter}
    return api.generate(model, "The", where=Where(reference=True), **options)["text"].removeprefix("The")
