"""Whatever strikes virtual boards, the adapter and the tokens are the reference's."""

import contextlib
import functools
import json
import re
import time
from pathlib import Path

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.cluster import connection
from espflock.demo import SHIP_LOG
from espflock.errors import RunError
from espflock.runs.record import Run, list_runs
from espflock.sim.hardware import mac_address
from tests import rig
from tests.rig import CONTEXT, MODEL, boards_with, boot_py, in_mid_run
from tests.tiny import tiny_shape, write_tiny_model

pytestmark = pytest.mark.usefixtures("weights_in_the_heap")

BOARDS = "4xesp32"  # in training 0 to 2 hold the model, and 3 is spare
WIRED_BOARDS = "4xesp32-c6"  # one of which must hold it all once the ring is broken
WIRED_SPLIT = "0=head..embedding,1=attention0,2=feed-forward0"  # since one alone would also be quickest
TOKENS = 256
CONTEXT_FOR_TWO = 256  # at which one ESP32 cannot train, even with its weights on flash
EVERY_FAULT = [
    "loss=0.2",
    "corrupt=0.02",
    "duplicate=0.2",
    "reorder=0.2",
    "delay=20",
    "partition=1@70",
    "kill=2@70",
    "reboot=1@70",
    "powercut=1@0",
    "slow=1x10@70",
    "unplug=2@70",
    "usb=1,unplug=0@70:2",
    "loss=0.2,corrupt=0.02,kill=2@500,reboot=1@900",
]


class Witness(rig.Script):
    """Keeps the plans, and the boards' time of each note."""

    def __init__(self, actions=None):
        super().__init__(actions)
        self.plans, self.noted_at, self.seconds = [], [], time.monotonic

    def clock(self, seconds):
        self.seconds = seconds

    def note(self, text):
        super().note(text)
        self.noted_at.append(self.seconds())

    def planned(self, plan, source=None):
        self.plans.append({shard["board"]: shard for shard in plan["shards"]})

    replanned = planned


def name(board):
    return mac_address(board, 0).hex(":")


def events(result):
    return [(event["kind"], event["action"], *event["boards"]) for event in result["recovery"]["events"]]


def steps(run):
    return (Path(run) / "steps.jsonl").read_text().splitlines()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "val.txt").write_text("Ship log, day.")
    return {"val": folder / "val.txt", "runs": folder, "tokens": TOKENS, "context": CONTEXT}


@pytest.fixture(scope="module")
def train(options):
    """Checks the run against the reference's."""

    def run(model, where, observer=None, **changes):
        prompt = "x " * (changes.get("context", CONTEXT) // 2 - 4)  # leaves room only for short samples
        return api.train(model, SHIP_LOG, where=where, observer=observer, prompt=prompt, **options | changes)

    reference = functools.cache(run)

    def checked(where, observer=None, model=MODEL, checkpoint_seconds=0, **changes):
        observer = observer or Witness()
        result = run(model, where, observer, checkpoint_seconds=checkpoint_seconds, **changes)
        expected = reference(model, Where(reference=True), **changes)
        for key in ("adapter_sha256", "loss_after", "text_after"):
            assert result[key] == expected[key]
        assert steps(result["run"]) == steps(expected["run"])
        assert not any("never struck" in note for note in observer.notes)
        return result

    return checked


@pytest.fixture
def struck_at(monkeypatch):
    """Once a run on `--sim` ends, holds when each mishap struck."""
    struck, start = {}, connection.virtual_boards

    @contextlib.contextmanager
    def watched(*arguments, **options):
        with start(*arguments, **options) as boards:
            yield boards
            struck.update(boards.struck())

    monkeypatch.setattr(connection, "virtual_boards", watched)
    return struck


@pytest.mark.parametrize(
    "link, faults, expected",
    [
        ("espnow", "duplicate=0.2,reorder=0.2,delay=5", []),
        ("espnow", "slow=1x10@100", []),
        ("espnow", "partition=1@100:2", []),
        ("espnow", "partition=1@100", [("link", "retry", name(1))]),
        ("espnow", "kill=0@100", [("device", "move", name(0))]),
        ("espnow", "usb=1,kill=1@100", [("device", "move", name(1))]),
        ("espnow", "reboot=1@100,reboot=0@200", [("restart", "retry", name(b)) for b in (1, 0)]),
        ("espnow", "powercut=0@0,powercut=1@100", [("restart", "retry", name(b)) for b in (0, 1)]),
        ("espnow", "usb=1,unplug=0@100:1", [("link", "retry", name(0))]),
        ("espnow", "usb=2,unplug=0@100", [("link", "retry", name(0))]),
        ("uart", "duplicate=0.1,reorder=0.1,delay=2,kill=1@100", [("device", "move", name(1))]),
        ("uart", "usb=1,reboot=1@100", None),  # it listens at the idle rate, so it may first seem dead
    ],
)
def test_training_outlasts(train, link, faults, expected):
    witness = Witness()
    boards, split = (WIRED_BOARDS, WIRED_SPLIT) if link == "uart" else (BOARDS, None)
    result = train(Where(boards, link=link, faults=faults, split=split), witness)
    assert list(witness.plans[0]) == [0, 1, 2]
    if expected is None:
        assert {event[2:] for event in events(result)} == {(name(1),)}
    else:
        assert events(result) == expected


@pytest.mark.parametrize(
    "link, faults, struck",
    [
        ("espnow", "loss=0.2,corrupt=0.02,duplicate=0.1,reorder=0.1,delay=5,kill=1@10,reboot=0@20", {0, 1}),
        ("espnow", "usb=1,powercut=1@0,slow=1@5,partition=1@10:1,unplug=0@20:1", {0, 1}),
        ("uart", "kill=0@29", {0}),
    ],
)
def test_generating_outlasts(link, faults, struck):
    # It needs two boards. Unpaced, a busy PC could let one fault strike during the recovery from another.
    witness, where = Witness(), Where("3xesp32", link=link, faults=faults, paced=len(struck) > 1)
    result = api.generate(MODEL, "Once upon", where=where, tokens=30, context=CONTEXT, observer=witness)
    assert result["tokens"] == rig.reference_tokens()
    assert {board for event in events(result) for board in event[2:]} == set(map(name, struck))
    assert not any("never struck" in note for note in witness.notes)


def test_training_outlasts_loss_damage_a_kill_and_a_reboot(train):
    result = train(Where(BOARDS, faults="loss=0.2,corrupt=0.02,kill=2@100,reboot=1@200"))
    assert {("device", "move", name(2)), ("restart", "retry", name(1))} <= set(events(result))


@pytest.mark.parametrize("faults", EVERY_FAULT)
def test_stories260k_outlasts(full_size, train, stories260k, faults):
    last = max(map(int, re.findall(r"@(\d+)", faults)), default=20)
    where, witnesses = Where("8xesp32-s3", faults=faults), (Witness(), Witness())
    train(where, witnesses[0], stories260k, tokens=last + 150, context=64)
    prompts = [""] * (2 + last // 25)  # a text may end early
    written, expected = (
        api.generate(stories260k, prompts, where=place, tokens=40, context=64, observer=observer)["streams"]
        for place, observer in ((where, witnesses[1]), (Where(reference=True), None))
    )
    assert written == expected
    for witness in witnesses:
        assert not any("never struck" in note for note in witness.notes)
        assert set(witness.plans[0]) >= {0, 1, 2}


def test_a_fault_that_misses_the_run_is_reported():
    witness, where = Witness(), Where("esp32-s3", faults="kill=0@6,powercut=0@2")
    api.generate(MODEL, where=where, tokens=5, observer=witness)
    assert [note.partition(":")[0] for note in witness.notes] == [
        "The fault kill=0@6 never struck",
        "The fault powercut=0@2 never struck",
    ]


def test_neither_samples_nor_replayed_tokens_count(options):
    witness, where = Witness(), Where(BOARDS, faults=f"reboot=1@{TOKENS},reboot=0@{TOKENS + 1}")
    api.train(MODEL, SHIP_LOG, where=where, observer=witness, **options)
    assert witness.notes[0].startswith(f"Lost board {name(1)}: it restarted")
    assert witness.notes[1].startswith(f"The fault reboot=0@{TOKENS + 1} never struck")


@pytest.mark.parametrize("usb", [4, 1])
def test_a_dead_board_is_named_in_3_s_and_replaced_in_30(train, struck_at, usb):
    witness = Witness()
    result = train(Where(BOARDS, faults=f"usb={usb},kill=1@100", paced=True), witness, tokens=128)
    assert witness.notes[0].startswith(f"Lost board {name(1)}: no heartbeat")
    named = witness.noted_at[0] - struck_at["kill=1@100"]
    assert 0 < named < 3
    assert named + result["recovery"]["events"][0]["seconds"] < 30
    assert max(result["boards"], key=lambda board: board["uploaded"])["mac"] == name(3)


def test_slow_kernels_and_flash_writes_are_not_taken_for_death(train, monkeypatch):
    files, long_kernel = connection.board_files, in_mid_run("__import__('time').sleep_ms(2000)")
    monkeypatch.setattr(connection, "board_files", lambda *arguments: long_kernel(files(*arguments)))
    result = train(Where("2xesp32", faults="slow=1x10@1", paced=True), tokens=128)
    assert result["recoveries"] == 0
    assert result["tokens_per_s"] < result["plan"]["estimate"]["tokens_per_s"] / 4


def test_after_a_failure_the_first_checkpoint_comes_soon(train, monkeypatch):
    """Or failures that come more often than checkpoints would undo all progress."""
    monkeypatch.setattr("espflock.modes.adapter_copy.CHECKPOINT_S", 0)
    monkeypatch.setattr("espflock.modes.adapter_copy._PAUSE_TO_COPYING", 10**6)
    saved, add_checkpoint = [], Run.add_checkpoint

    def noted(run, step, write):
        saved.append((step, run.record["recoveries"]))
        add_checkpoint(run, step, write)

    monkeypatch.setattr(Run, "add_checkpoint", noted)
    train(Where(BOARDS, faults="reboot=1@200"), checkpoint_seconds=None)
    assert saved[0] == (1, 1)


def test_no_retries_turn_recovery_off(train):
    with pytest.raises(RunError, match=rf"(?s)Lost board {name(1)}: it restarted.*train --resume"):
        train(Where(BOARDS, faults="reboot=1@100", retries=0))


def test_too_few_boards_end_with_the_command_that_resumes(train, options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = [f"--val={options['val']}", f"--tokens={TOKENS}", f"--context={CONTEXT_FOR_TWO}"]
    faults = ["--sim=2xesp32", "--faults=kill=1@250", "--wait=1", "--checkpoint-seconds=0"]
    assert main(["train", MODEL, str(SHIP_LOG), *settings, *faults]) == 1
    said = capsys.readouterr().err
    assert f"cannot go on without {name(1)}: {MODEL} does not fit" in said
    assert "Waiting 1 s for boards" in said
    assert list_runs(Path("runs"))[0]["status"] == "failed"
    assert main([*said.split()[-3:], "--json"]) == 0
    resumed = json.loads(capsys.readouterr().out)
    assert resumed["resumed"][0]["step"] > 0
    expected = train(Where(reference=True), context=CONTEXT_FOR_TWO)
    assert resumed["adapter_sha256"] == expected["adapter_sha256"]


def test_the_run_waits_for_a_board_that_it_needs(train):
    witness = Witness()
    train(Where("2xesp32", faults="unplug=1@100:8"), witness, context=CONTEXT_FOR_TWO)
    assert any("Waiting 60 s for boards" in note for note in witness.notes)


def test_a_board_that_is_switched_on_joins_a_long_run(options):
    """Both runs are cut short, and their windows' losses show that they hold the same adapter."""

    class Joining(Witness):
        def __init__(self, actions=None, last=None):
            super().__init__(actions)
            self.windows, self.last = 0, last

        def advance(self, count, loss=None):
            self.windows += loss is not None
            if len(self.plans) == 1:
                assert self.windows < 300, "it never joined"
                time.sleep(0.1)  # spares the processor while the host looks for boards
            elif self.plans and loss is not None:
                self.last = self.last or self.windows + 3
            if self.windows == self.last:
                raise KeyboardInterrupt

    def steps_until_cut(where, observer):
        with pytest.raises(KeyboardInterrupt):
            api.train(MODEL, SHIP_LOG, where=where, observer=observer, **options | {"tokens": 10**5})
        return steps(observer.notes[-1].split()[-1])

    with boards_with("3xesp32", expected=2) as boards:
        boards.kill(2)
        witness = Joining({"Training": lambda: boards.reset(2, "power")})
        on_boards = steps_until_cut(Where(ports=boards.ports[:2]), witness)
    assert [len(plan) for plan in witness.plans] == [2, 3]
    assert on_boards == steps_until_cut(Where(reference=True), Joining(last=witness.last))


def test_a_memory_error_leads_to_a_plan_with_the_real_capacity(train):
    hoarding = boot_py("""
        import os
        statvfs, hoard = os.statvfs, []
        def hoarding(path):
            while len(hoard) < 40:
                hoard.append(bytearray(1000))
            return statvfs(path)
        os.statvfs = hoarding
    """)
    witness = Witness()
    with boards_with(BOARDS, {1: hoarding}) as boards:
        result = train(Where(ports=boards.ports), witness)
    assert events(result) == [("memory", "shrink", name(1))]
    before, after = witness.plans
    assert before[1]["bytes"] > before[1]["capacity"] - 40_000
    assert 1 not in after or after[1]["capacity"] <= before[1]["capacity"] - 40_000


def test_a_computation_error_restarts_the_board_and_a_repeat_leaves_it_out(train):
    with boards_with(BOARDS, {1: in_mid_run("1 // 0")}) as boards:
        result = train(Where(ports=boards.ports))
        assert [set(each.resets) for each in boards.statistics()] == [set(), {"hard"}, set(), set()]
    assert events(result) == [("computation", "reset", name(1)), ("computation", "leave out", name(1))]
    assert {board["mac"] for board in result["boards"]} == {name(0), name(2), name(3)}


@pytest.mark.parametrize("batch", [1, 3])
def test_a_board_that_dies_between_a_windows_passes_changes_no_bit(tmp_path, batch):
    """Of the first window's 15 tokens, 8 count on the way forward. The board holds sums and kept inputs."""
    model = write_tiny_model(tmp_path, tiny_shape(layers=3))
    (text := tmp_path / "text.txt").write_text("the ship sails on " * 40)
    (val := tmp_path / "val.txt").write_text("a ship")
    options = {
        "val": val,
        "context": 15,
        "tokens": 90,
        "batch": batch,
        "targets": "q,k,v,down",
        "prompt": "a b",
    }
    split = "0=head..attention0,1=feed-forward0..attention1,2=feed-forward1..feed-forward2"
    struck = api.train(model, text, where=Where("3xesp32-s3", faults="reboot=1@8", split=split), **options)
    expected = api.train(model, text, where=Where(reference=True), **options)
    assert json.loads(steps(struck["run"])[0])["tokens"] == 15 * batch
    assert (struck["recoveries"], struck["plan"]["workload"]["streams"]) == (1, batch)
    assert (struck["adapter_sha256"], steps(struck["run"])) == (
        expected["adapter_sha256"],
        steps(expected["run"]),
    )
