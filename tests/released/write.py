"""Has a checkout of the release 0.1.0, commit ddb730c, write the fixtures in `0.1.0/`.

    git worktree add $OLD ddb730c
    PYTHONPATH=$OLD/host:$OLD/shared python tests/released/write.py

So every name that this imports is the release's. The files are kept as it wrote them, except that `/PROJECT`
stands for the folder that it worked in and `/PORT` for each port, and that compiled firmware is left out.
"""

import contextlib
import io
import json
import math
import os
import random
import re
import runpy
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from serial.tools.list_ports_common import ListPortInfo

import espflock
from espflock import api
from espflock.demo import SHIP_LOG
from espflock.devices import firmware
from espflock.devices.flashing.target import Target
from espflock.devices.ports import port_named
from espflock.devices.profiles import parse_boards
from espflock.progress import Observer
from espflock.sim.cluster import VirtualCluster

CHECKOUT = Path(espflock.__file__).parents[2]
FIXTURES = Path(__file__).absolute().with_name("0.1.0")
REFERENCE = api.Where(reference=True)
KEY = "0123456789abcdef" * 2
PROMPTS = ["Ship log", "Take two"]

TEXT = {"model": "fables-mini", "rank": 1, "context": 16, "rate": 0.06}
ROWS = {"model": "moves.safetensors", "data": "moves.csv", "group": "person"}
STEPS = TEXT | {"data": "texts/log.txt", "tokens": 96, "val_every": 48, "checkpoint_seconds": 0}
RUNS = {
    "text": STEPS,
    "continual": STEPS | {"data": "texts/recipes.txt", "adapter": "runs/text", "preset": "continual"},
    "federated-text": TEXT | {"data": "texts", "mode": "federated", "rounds": 3, "anchor": 2},
    "experts": TEXT | {"data": "texts", "mode": "experts", "tokens": 64},
    "federated": ROWS | {"mode": "federated", "rounds": 3},
    "local": ROWS | {"mode": "local", "epochs": 8},
}


def write_data():
    Path("texts").mkdir()
    lines = [line[:60].rpartition(" ")[0] + ".\n" for line in SHIP_LOG.read_text().splitlines()[:6]]
    Path("texts/log.txt").write_text("".join(lines))
    shutil.copy("texts/log.txt", "my.txt")
    foods = ("flour", "milk", "rice", "water", "oats", "beans")
    Path("texts/recipes.txt").write_text("".join(f"Take two cups of {each} and stir.\n" for each in foods))
    rng, lines = random.Random(0), ["person,label,ax,ay,az,wx,wy,wz"]
    for person, vigour in (("a", 1.0), ("b", 1.6)):
        for label, swing in (("running", 0.6), ("walking", 0.4)):
            for at in range(120):
                sample = (vigour * swing * math.sin(at + axis) + rng.gauss(0, 0.3) for axis in range(6))
                lines.append(",".join([person, label, *(f"{each:.1f}" for each in sample)]))
    Path("moves.csv").write_text("\n".join(lines) + "\n")


def samples(person, label, count):
    rows = (line.split(",") for line in Path("moves.csv").read_text().splitlines())
    return [[*map(float, row[2:])] for row in rows if row[:2] == [person, label]][:count]


class Interrupter(Observer):
    """Presses Ctrl-C once training has advanced so often."""

    def __init__(self, advances):
        self.left, self.trains = advances, False

    def phase(self, name, *_):
        self.trains |= name == "Training"

    def advance(self, *_):
        self.left -= self.trains
        if not self.left:
            raise KeyboardInterrupt


def train(folder, where=REFERENCE, **options):
    """The run gets a fixed name, in place of the time."""
    with contextlib.suppress(KeyboardInterrupt):
        (api.federate if "mode" in options else api.train)(where=where, runs="runs", **options)
    [made] = Path("runs").glob("2*")
    record = made / "run.json"
    record.write_text(record.read_text().replace(made.name, folder))
    return made.rename(made.with_name(folder))


def write_runs():
    for name, options in RUNS.items():
        train(name, **options)
        alone = options.get("mode") in ("local", "experts")
        # On one board, so that the first client has finished and the second has not begun.
        stop = {"observer": Interrupter(1), "boards": "esp32-s3"} if alone else {"observer": Interrupter(2)}
        train(f"{name}-interrupted", **options | stop)
    api.report("runs/federated", csv=True)


def what_the_files_give():
    def scores(model, data, adapter):
        found = api.evaluate(model, data, where=REFERENCE, adapter=adapter)
        return {key: found[key] for key in ("loss", "accuracy") if key in found}

    def streams(adapter):
        found = api.generate("fables-mini", PROMPTS, where=REFERENCE, adapter=adapter, tokens=8)["streams"]
        return [{key: each[key] for key in ("tokens", "expert") if key in each} for each in found]

    def adapters(*runs):
        files = (path for run in runs for path in Path("runs", run).glob("adapter*"))
        return [None, *sorted(str(each) for path in files for each in [*path.glob("*")] or [path])]

    of_text = [name for name, options in RUNS.items() if options["model"] == "fables-mini"]
    cases = [("fables-mini", "texts/log.txt", adapter) for adapter in adapters(*of_text)]
    cases += [("moves.safetensors", "moves.csv", adapter) for adapter in adapters("federated", "local")]
    return {
        "streams": {name: streams(f"runs/{name}") for name in of_text},
        "scores": [[*case, scores(*case)] for case in cases],
        "differing": api.runs("text", "continual")["differing"],
    }


@contextlib.contextmanager
def at_the_prompt(port):
    target = Target(port_named(port), "mpremote", lambda *_: None)
    try:
        assert target.greet()
        yield target.filesystem()
    finally:
        target.release()


def keep_flash(port, name):
    with at_the_prompt(port) as board:
        for path in board.listing().files:
            if not path.endswith((".mpy", "/boot.py")):
                (copy := Path(f"boards/{name}{path}")).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(board.read(path))


def plugged_in(ports):
    """Each is an FT232R with a serial number, by which the PC knows it."""
    entries = [ListPortInfo(os.path.realpath(port), skip_link_detection=True) for port in ports]
    for number, entry in enumerate(entries):
        entry.vid, entry.pid, entry.serial_number = 0x0403, 0x6001, f"SERIAL0{number}"
    return mock.patch("serial.tools.list_ports.comports", lambda: entries)


def write_boards():
    names, expected = ("classifier", "lead", "follower", "serving"), {}
    kinds = parse_boards("1xesp32-c3,2xesp32,1xesp32-s3")
    files = [{"/main.py": b"print('my gadget')\n"}, {}, {}, {"/main.py": b"print('my clock')\n"}]
    with (
        VirtualCluster(kinds, files, extra_heap=firmware.extra_virtual_heap(64)) as boards,
        plugged_in(boards.ports),
        mock.patch("secrets.token_hex", lambda _: KEY),
    ):
        classifier, lead, follower, serving = boards.ports
        expected["macs"] = {name: mac.hex(":") for name, mac in zip(names, boards.macs, strict=True)}
        for port in (lead, follower, serving):
            api.flash([port], channel=11, yes=True)
        train("text-on-boards", api.Where(ports=[lead, follower]), **RUNS["text"])

        api.deploy("moves.safetensors", where=api.Where(ports=[classifier]), adapter="runs/federated")
        lesson = "from flock.sensor import Model\nmodel = Model()\n"
        for label, count in (("running", 20), ("walking", 16)):
            lesson += f"for sample in {samples('b', label, count)}:\n model.learn(sample, '{label}')\n"
        probe = samples("a", "running", 12) + samples("a", "walking", 12)
        asked = f"[model.rows(), [model.predict(sample) for sample in {probe}]]"
        with at_the_prompt(classifier) as board:
            rows, predictions = board.evaluate(lesson + "model.save()", asked)
        [pulled] = api.pull(where=api.Where(ports=[classifier]))["boards"]
        expected["classifier"] = {"rows": rows, "probe": probe, "predictions": predictions}
        expected["classifier"]["adapter_sha256"] = pulled["adapter_sha256"]

        api.deploy("fables-mini", where=api.Where(ports=[lead, follower]), adapter="runs/text")
        with at_the_prompt(lead) as board:
            asked = "''.join(Model(30).generate('Once upon a time', 12, seed=0))"
            expected["story"] = board.evaluate("from flock.writer import Model", asked)

        for name in ("federated-text", "federated"):
            train(f"{name}-on-a-board", api.Where(ports=[serving]), **RUNS[name])
        for name, port in zip(names, boards.ports, strict=True):
            keep_flash(port, name)
    return expected


def copy_programs():
    shutil.copytree(CHECKOUT / "examples", "programs", ignore=shutil.ignore_patterns("__pycache__"))
    Path("programs/docs").mkdir()
    for page in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for number, program in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1):
            Path(f"programs/docs/{page.stem}-{number}.py").write_text(program)


def what_the_programs_print():
    printed = {}
    for name in ("docs/models-1.py", "docs/text-2.py"):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            runpy.run_path(f"programs/{name}")
        printed[name] = text.getvalue()
    return {"printed": printed}


def main():
    assert not hasattr(api, "blink"), "This is not the release. Put its checkout on PYTHONPATH."
    os.environ["ESPFLOCK_MICROPYTHON"] = str(VirtualCluster([], []).interpreter.path)  # its cache will move
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["ESPFLOCK_HOME"] = os.path.abspath("home")
        write_data()
        api.pretrain("moves.csv", "moves.safetensors", group="person", window=8, hidden=[6], folds=0)
        write_runs()
        copy_programs()
        expected = what_the_files_give() | what_the_programs_print() | write_boards()
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        for path in (*Path().rglob("*.json"), *Path().rglob("*.html")):
            text = path.read_text().replace(os.getcwd(), "/PROJECT")
            path.write_text(re.sub(r'/dev/pts/\d+|/tmp/[^"]*', "/PORT", text))
        shutil.rmtree(FIXTURES, ignore_errors=True)
        shutil.copytree(".", FIXTURES, ignore=shutil.ignore_patterns("cache"))


if __name__ == "__main__":
    main()
