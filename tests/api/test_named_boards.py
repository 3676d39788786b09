"""Names, blinking and --split, on running boards."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from espflock import api
from espflock.cli import main
from espflock.demo import SHIP_LOG
from espflock.devices import console
from espflock.devices.known import remember_port, update_known
from espflock.devices.ports import port_named
from espflock.errors import UserError
from espflock.progress import Observer

NAMES = ("left", "middle", "right")
SPLIT = "right=feed-forward0..embedding,left=attention0"
TRAINING = {"tokens": 256, "context": 16, "val_every": 128}


class Notes(Observer):
    def __init__(self):
        self.notes, self.plans = [], []

    def note(self, text):
        self.notes.append(text)

    def planned(self, plan, source=None):
        self.plans.append(plan)

    replanned = planned


@pytest.fixture(scope="module")
def running():
    # boot.py drives one of the two pins on which such a board may have its LED.
    boot = b"from machine import Pin\nPin(38, Pin.OUT, value=1)\n"
    with api.virtual_boards("3xesp32-s3", stored={"/boot.py": boot}) as boards:
        yield boards


@pytest.fixture
def boards(running):
    for mac, name in zip(running.macs, NAMES, strict=True):
        api.name(mac.hex(":"), name)
    return running


@pytest.fixture
def opened(monkeypatch):
    ports, open_port = [], console.open_port
    monkeypatch.setattr(console, "open_port", lambda port: ports.append(port) or open_port(port))
    return ports


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "log.txt"
    path.write_text("\n".join(line[:60] for line in SHIP_LOG.read_text().splitlines()[:12]))
    return path


@pytest.fixture(scope="module")
def reference(text):
    return api.train("fables-mini", text, where=api.Where(reference=True), runs=text.parent, **TRAINING)


def place(boards, *numbers):
    for number in numbers:
        remember_port(boards.macs[number].hex(":"), port_named(boards.ports[number]))


def test_a_board_named_by_its_port_is_found_by_its_name_alone(boards, opened, capsys):
    assert main(["name", boards.ports[1], "desk"]) == 0
    opened.clear()
    assert main(["discover", "--port", "desk"]) == 0
    assert opened == [boards.ports[1]]
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-4:-1]]
    macs = [mac.hex(":") for mac in boards.macs]
    assert rows == [["desk", macs[1]], ["left", macs[0]], ["right", macs[2]]]
    watched = api.monitor(api.Where(ports=["desk"]), seconds=1.5)
    assert ("desk", macs[1]) in {(row["name"], row["mac"]) for row in watched["boards"]}
    assert ("desk", macs[1]) in {(event["name"], event["board"]) for event in watched["events"]}


def test_a_name_is_sought_only_on_ports_that_are_set_up_and_not_deployed(boards, opened):
    update_known([port_named(boards.ports[0])])
    update_known([port_named(boards.ports[1])], deployed=True)
    for name in ("middle", "right"):
        with pytest.raises(UserError, match=f"Board {name} is not on USB"):
            api.discover(api.Where(ports=[name]))
    assert set(opened) == {boards.ports[0]}


def test_another_board_on_the_remembered_port_is_left_alone(boards):
    remember_port(boards.macs[0].hex(":"), port_named(boards.ports[1]))
    update_known([port_named(port) for port in boards.ports])
    with pytest.raises(UserError, match="where board middle answers now"):
        api.blink("left")
    assert api.blink("left", seconds=0)["port"] == boards.ports[0]


def test_only_the_board_asked_for_blinks_even_if_it_is_relayed(boards):
    seen = set()
    with ThreadPoolExecutor() as pool:
        blinking = pool.submit(api.blink, "right", where=api.Where(ports=boards.ports[:1]), seconds=1)
        while not blinking.done():
            for board in range(3):
                seen |= {(board, pin, o.level, any(o.pixels)) for pin, o in boards.outputs(board).items()}
            time.sleep(0.02)
    result = blinking.result()
    assert (result["name"], result["relayed"], result["pins"]) == ("right", True, [48])
    assert {(2, 48, 1, True), (2, 48, 0, True)} <= seen
    assert {each[:3] for each in seen if each[:2] != (2, 48)} == {(board, 38, 1) for board in range(3)}
    assert list(boards.outputs(2)) == [38]


@pytest.mark.parametrize(("pin", "cause"), [(27, "flash, PSRAM"), (23, "no GPIO 23"), (38, "drives GPIO 38")])
def test_a_pin_that_is_not_for_blinking_is_refused(boards, pin, cause):
    with pytest.raises(UserError, match=cause):
        api.blink(boards.ports[0], pin=pin)


def test_a_split_by_name_gives_the_references_bits_and_outlasts_a_renaming(boards, text, reference, tmp_path):
    def stop(step):
        if step["step"] == 12:
            raise KeyboardInterrupt

    place(boards, 0, 1, 2)
    where = api.Where(ports=NAMES, split=SPLIT)
    with pytest.raises(KeyboardInterrupt):
        api.train("fables-mini", text, where=where, runs=tmp_path, on_step=stop, **TRAINING)
    api.name("left", "window")
    api.name("right", "left")
    [folder] = tmp_path.iterdir()
    run = api.resume(folder)
    assert run["adapter_sha256"] == reference["adapter_sha256"]
    macs = [mac.hex(":") for mac in boards.macs]
    shards = [(shard["name"], shard["mac"], shard["stages"][0]) for shard in run["plan"]["shards"]]
    assert shards == [("left", macs[2], "feed-forward 0"), ("window", macs[0], "attention 0")]
    assert not any(name in json.dumps(run["settings"]["where"]) for name in NAMES)
    page = Path(api.report(folder)["report"]).read_text()
    assert page.count(">window<") >= 3 and "by --split: board middle" in page


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("middle=all", "Board middle \\(all\\) needs .* room for"),
        ("5=all", "can serve are: 0 \\(left\\), 1 \\(middle\\), 2 \\(right\\)"),
        ("0=head..attention0,left=feed-forward0..feed-forward4", "names board left twice"),
    ],
)
def test_a_split_is_refused_before_any_upload(boards, split, cause, weights_in_the_heap):
    phases = []
    observer = Observer()
    observer.phase = lambda name, *_: phases.append(name)
    with pytest.raises(UserError, match=cause):
        api.generate("fables", where=api.Where(ports=boards.ports, split=split), observer=observer)
    assert phases[-1] == "Looking for boards"


def test_a_run_keeps_its_split_through_a_restart_and_outlasts_a_lost_board(text, reference, tmp_path):
    notes = Notes()
    with api.virtual_boards("3xesp32-s3") as boards:
        for mac, name in zip(boards.macs, NAMES, strict=True):
            api.name(mac.hex(":"), name)
        mishaps = {3: lambda: boards.reset(0), 12: lambda: boards.kill(0)}
        run = api.train(
            "fables-mini",
            text,
            where=api.Where(ports=boards.ports, split=SPLIT),
            runs=tmp_path,
            observer=notes,
            on_step=lambda step: mishaps.pop(step["step"], lambda: None)(),
            **TRAINING,
        )
    assert run["adapter_sha256"] == reference["adapter_sha256"]
    assert [plan["by_hand"] for plan in notes.plans] == [True, True, False]
    assert sum(note.startswith("Lost board left:") for note in notes.notes) == 2
    assert "the planner places the stages" in notes.notes[-1]
    assert run["recovery"]["events"][-1]["boards"] == [boards.macs[0].hex(":")]


def test_a_split_may_go_against_the_wires():
    options = {"tokens": 8, "seed": 1}
    where = api.Where("3xesp32-s3", link="uart", split="0=head..embedding,2=attention0,1=feed-forward0")
    written = api.generate("fables-mini", "Once", where=where, **options)
    assert [shard["board"] for shard in written["plan"]["shards"]] == [0, 2, 1]
    expected = api.generate("fables-mini", "Once", where=api.Where(reference=True), **options)
    assert written["tokens"] == expected["tokens"]


def test_rounds_show_names_and_store_macs(boards, text, tmp_path):
    notes, where = Notes(), api.Where(ports=boards.ports)
    options = {"rounds": 1, "context": 16, "clients": 2, "checkpoint_board": "right"}
    run = api.federate("fables-mini", text, where=where, runs=tmp_path, observer=notes, **options)
    macs = [mac.hex(":") for mac in boards.macs]
    assert "Board right has the checkpoint role." in notes.notes
    assert run["settings"]["checkpoint_board"] == macs[2]
    assert [client["board"] for client in run["clients"]] == macs[:2]
    assert ">middle<" in Path(api.report(run["run"])["report"]).read_text()


def test_a_split_returns_with_its_board_even_if_the_last_port_is_a_spares(text, tmp_path):
    notes, waited = Notes(), []

    def on_step(step):
        if step["step"] == 1:
            boards.unplug(0)
        elif len(notes.plans) == 2:
            if not waited:
                boards.plug(0)
            waited.append(step)
            assert len(waited) < 200, "it never joined"
            time.sleep(0.1)  # spares the processor while the host looks for boards
        elif len(notes.plans) == 3:
            raise KeyboardInterrupt

    with api.virtual_boards("3xesp32-s3") as boards, pytest.raises(KeyboardInterrupt):
        where = api.Where(ports=boards.ports, split="1=head..attention0,0=feed-forward0")
        options = {"tokens": 10**5, "context": 16, "patience": 0, "runs": tmp_path}
        api.train("fables-mini", text, where=where, observer=notes, on_step=on_step, **options)
    assert [plan["by_hand"] for plan in notes.plans] == [True, False, True]
