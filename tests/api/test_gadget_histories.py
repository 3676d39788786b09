"""Random histories of deployed boards, with interruptions and power cuts.

After every step the gadget works, no row is lost, and no adapter has left a board without a copy on the PC.
ESPFLOCK_TEST_SEED=0-19 runs more of them.
"""

import contextlib
import dataclasses
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.devices.flashing import repl
from espflock.devices.flashing.ownership import DEPLOYED
from espflock.errors import RunError, UserError
from espflock.models.classifier import deployed
from espflock.models.classifier.model import quantise_classifier
from espflock.models.language import open_language_model
from tests.gadgets import LOAD, WRITE, deploy, ending, lesson, random_adapter, stored_rows, written
from tests.rig import boards_with
from tests.sensors import at_the_prompt, predictions, random_classifier, random_rows
from tests.simulation.trial import SEED_VARIABLE

FIRST, _, LAST = os.environ.get(SEED_VARIABLE, "0").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
MISHAPS = ("ctrl-c", "death", "power")

_FIRST_MODEL = random_classifier((3, 4, 2))
MODELS = {
    "first": _FIRST_MODEL,
    "retrained": dataclasses.replace(
        random_classifier((3, 5, 2), 1),
        mean=_FIRST_MODEL.mean + _FIRST_MODEL.deviation / 3,
        deviation=_FIRST_MODEL.deviation * 1.2,
    ),
}


@pytest.fixture(autouse=True)
def _quick_to_notice_a_restart(tmp_path, monkeypatch):
    from mpremote.transport_serial import SerialTransport

    monkeypatch.chdir(tmp_path)
    read_until = SerialTransport.read_until

    def until_a_boot(self, count, ending, *rest, **options):
        def consume(data):
            heard.extend(data)
            if b"rst:0x" in heard:
                raise OSError("the board has restarted")

        heard = bytearray()
        if len(ending) > 1:
            return read_until(self, count, ending, *rest, **options)
        read_until(self, count, ending, *rest, **options | {"data_consumer": consume})
        return bytes(heard)

    monkeypatch.setattr(SerialTransport, "read_until", until_a_boot)


@contextlib.contextmanager
def mishap(kind, rng, boards, commands):
    """Strikes somewhere within about so many commands, or as many writes to flash."""
    index, at = rng.randrange(len(boards.ports)), rng.randrange(1, commands)
    boards.cut_power(index, at * (kind == "power"))
    with ending(kind, lambda number, _: kind in ("ctrl-c", "death") and number == at):
        yield
    boards.cut_power(index, 0)


def copies_on_the_pc():
    return {
        json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["sha256"]: path
        for path in Path().rglob("*.safetensors")
        if (data := path.read_bytes())
    }


@dataclasses.dataclass
class Seen:
    """Of a classifier's board, once it has finished tuning."""

    model: str
    rows: dict
    adapter: str | None

    def has(self, rows):
        tolerance = _FIRST_MODEL.deviation / 16
        return self.rows.keys() == rows.keys() and all(
            own.shape == np.shape(rows[label]) and np.allclose(own, rows[label], 0, tolerance)
            for label, own in self.rows.items()
        )


def observe(port):
    """Also checks that it predicts with the adapter that it has stored."""
    probe = _FIRST_MODEL.mean.tolist()
    with at_the_prompt(port) as board:
        sha256, answer = board.evaluate(LOAD + "model.save()", f"(model.sha256, model.predict({probe}))")
        name, source = next(each for each in MODELS.items() if each[1].sha256 == sha256)
        about = json.loads(board.read(DEPLOYED))
        state = deployed.State.read(about, board.read(about["learned"] + "/adapter"))
        rows = stored_rows(board, source)
    live = dataclasses.replace(state.live, model=quantise_classifier(source))
    assert [(answer[0], pytest.approx(answer[1], 1e-9))] == predictions(source, live, [probe])
    return Seen(name, rows, live.sha256 if state.changes_the_model else None)


def on_the_board(boards, index, code, cut):
    """Once, whatever becomes of it."""
    with at_the_prompt(boards.ports[index]) as board:
        board.evaluate(LOAD, "None")
        boards.cut_power(index, cut)
        try:
            board._repl.run(code)
        except repl.ReplError:
            assert cut
            board._reconnect()  # or the restart would wait for a prompt
        boards.cut_power(index, 0)


class Classifiers:
    """Each step gives, for each board, the rows that it may have afterwards."""

    def __init__(self, boards, rng):
        self.boards, self.rng = boards, rng
        for name, source in MODELS.items():
            source.save(name)
        deploy("first", boards.ports)
        self.history = [[observe(port) for port in boards.ports]]
        self.undoable = None  # the board whose latest change was a whole lesson

    @property
    def now(self):
        return self.history[-1]

    def unchanged(self):
        return [[seen.rows] for seen in self.now]

    def learn(self, kind, index=None, labels=None):
        index = self.rng.randrange(2) if index is None else index
        labels = labels or self.rng.choices((0, 1), k=self.rng.randint(1, 4))
        values = random_rows(_FIRST_MODEL, labels, self.rng.randrange(999))
        cut = self.rng.randrange(1, 40) if kind else 0
        on_the_board(self.boards, index, lesson(values, labels), cut)
        allowed = self.unchanged()
        for row, label in zip(values, labels, strict=True):
            rows = allowed[index][-1]
            name = f"class {label}"
            allowed[index].append(rows | {name: np.array([*rows.get(name, ()), row])})
        self.undoable = None if cut else index
        allowed[index] = allowed[index] if cut else allowed[index][-1:]
        return allowed

    def undo(self, kind):
        index, is_exact = self.undoable or 0, self.undoable is not None
        on_the_board(self.boards, index, "model.undo()", self.rng.randrange(1, 12) if kind else 0)
        allowed, self.undoable = self.unchanged(), None
        earlier = self.history[-2:-1] if is_exact else self.history
        allowed[index] = [each[index].rows for each in earlier] + allowed[index] * bool(kind)
        return allowed

    def update(self, kind):
        with mishap(kind, self.rng, self.boards, 90):
            deploy(self.now[0].model, self.boards.ports)
        return self.unchanged()

    def retrain(self, kind):
        with mishap(kind, self.rng, self.boards, 150):
            deploy("first" if self.now[0].model == "retrained" else "retrained", self.boards.ports)
        return self.unchanged()

    def give(self, kind):
        model = quantise_classifier(MODELS[self.now[0].model])
        random_adapter(model, self.rng.choice((2, 4)), self.rng.randrange(9999)).save("given")
        with mishap(kind, self.rng, self.boards, 110):
            deploy(self.now[0].model, self.boards.ports, adapter="given")
        return self.unchanged()

    def go_back(self, kind):
        copies, allowed = copies_on_the_pc(), self.unchanged()
        earlier = [each[0] for each in self.history if each[0].adapter in copies]
        if earlier:
            then = self.rng.choice(earlier)
            with mishap(kind, self.rng, self.boards, 60):
                deploy(then.model, self.boards.ports[:1], adapter=copies[then.adapter])
            same = [seen.rows for seen in earlier if seen.adapter == then.adapter]
            allowed[0] = same + allowed[0] * bool(kind)
        return allowed

    def pull(self, kind):
        with mishap(kind, self.rng, self.boards, 30):
            api.pull(where=Where(ports=self.boards.ports))
        return self.unchanged()

    def rounds(self, kind):
        def after_a_round(line):
            if kind in ("ctrl-c", "death"):
                raise KeyboardInterrupt

        index = self.rng.randrange(2)
        self.boards.cut_power(index, self.rng.randrange(1, 12) * (kind == "power"))
        where = Where(ports=self.boards.ports)
        # Going back may have left too few rows, or the boards with different ranks.
        with contextlib.suppress(KeyboardInterrupt, UserError, *[RunError] * bool(kind)):
            api.federate(self.now[0].model, where=where, rounds=2, anchor=4, on_round=after_a_round)
        self.boards.cut_power(index, 0)
        return self.unchanged()

    def take(self, step, kind, *arguments):
        print(step, kind)
        before, allowed = self.now, getattr(self, step)(kind, *arguments)
        self.history.append([observe(port) for port in self.boards.ports])
        for earlier, seen, possible in zip(before, self.now, allowed, strict=True):
            assert any(map(seen.has, possible))
            if step not in ("learn", "undo") and earlier.adapter not in (None, seen.adapter):
                assert earlier.adapter in copies_on_the_pc()
        if step not in ("learn", "undo"):
            self.undoable = None
        if kind != "death" and step != "go_back" and before[0].model == before[1].model:
            assert self.now[0].model == self.now[1].model


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_classifiers(seed):
    rng = random.Random(seed)
    steps = ["learn", "learn", "undo", "update", "retrain", "give", "go_back", "pull", "rounds"]
    rng.shuffle(steps)
    with boards_with("2xesp32-s3") as boards:
        gadgets = Classifiers(boards, rng)
        for index in range(2):
            gadgets.take("learn", None, index, [0, 1] * 8)
        for step in steps:
            gadgets.take(step, rng.choice((None, None, *MISHAPS)))


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_writers(seed):
    rng, model = random.Random(seed), open_language_model("fables-mini")
    _FIRST_MODEL.save("classifier")
    steps = ["give", "give", "update", "bare", "pull", "classifier"]
    rng.shuffle(steps)
    adapters = [random_adapter(model, rank, seed + rank) for rank in (1, 2, 3)]
    texts = {None: written(None)}
    for adapter in adapters:
        adapter.save(adapter.sha256)
        texts[adapter.sha256] = written(adapter.sha256)
    with boards_with("2xesp32") as boards:
        ports, runs = boards.ports, adapters.pop().sha256
        deploy("fables-mini", ports, adapter=runs)
        for step in steps:
            kind, coming = rng.choice((None, *MISHAPS)), runs
            print(step, kind)
            with mishap(kind, rng, boards, 40 if step == "pull" else 130):
                if step == "pull":
                    api.pull(where=Where(ports=ports))
                elif step == "classifier":
                    deploy("classifier", [rng.choice(ports)])
                else:
                    coming = adapters.pop().sha256 if step == "give" else None if step == "bare" else runs
                    deploy(
                        "fables-mini", ports, adapter=coming if step == "give" else None, bare=step == "bare"
                    )
            with at_the_prompt(ports[0]) as board:
                text = board.evaluate(WRITE, "text")
                now = json.loads(board.read(DEPLOYED))["deployed"]["adapter"]
            assert now in ((coming, runs) if kind in ("ctrl-c", "death") else (coming,))
            assert text == texts[now]
            assert runs in (None, now) or runs in copies_on_the_pc()
            runs = now
