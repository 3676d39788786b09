import dataclasses
import json
import textwrap

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.cluster import discovery, doctor_file, visits
from espflock.cluster.connection import connect
from espflock.cluster.links import Radio
from espflock.devices.profiles import parse_boards
from espflock.errors import UserError
from espflock.modes.pipeline_plan import offer_of
from espflock.progress import Observer
from espflock.training.doctor_trial import job_for, plan_evenly
from tests.rig import Script, boards_with, boot_py, main_py, name_of

KEY = bytes(range(100, 116))
PASSWORD = "correct-horse"
EVERY_FILE = """
import hashlib
def show(folder):
    for entry in sorted(os.ilistdir(folder)):
        path = folder + entry[0]
        if entry[1] == 0x4000:
            print(path)
            show(path + '/')
        elif path != '/espflock/boots':
            with open(path, 'rb') as file:
                digest = hashlib.sha256()
                while piece := file.read(512):
                    digest.update(piece)
                print(path, digest.digest().hex())
show('/')
"""
# Right for the known answers, whose vectors have 21 numbers, and wrong in training.
WRONG_UPDATES = """
    import flock.kernels.vectors as vectors
    descend = vectors.descend
    vectors.descend = lambda i, v, masters, steps: descend(i - (i != 21), v, masters, steps)
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_HOME", str(tmp_path / "state"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def files_on(port):
    with visits.stopped(port) as repl:
        return repl.run(EVERY_FILE).decode().splitlines()


def statuses(report):
    return {(check["name"], check["subject"]): check["status"] for check in report["checks"]}


def failed(report):
    assert (report["verdict"], report["ok"]) == ("failed", False)
    return {check for check, status in statuses(report).items() if status == "failed"}


def run(capsys, ports):
    code = main(["doctor", "--full", "--json", *(f"--port={port}" for port in ports)])
    shown = capsys.readouterr()
    report = json.loads(shown.out)
    assert code == (report["verdict"] != "passed")
    with open(report["file"]) as file:
        attached = file.read()
    assert statuses(json.loads(attached)) == statuses(report)
    for private in (KEY.hex(), PASSWORD, "Traceback"):
        assert private not in attached + shown.out + shown.err
    assert "/" not in attached
    return report


def test_a_board_that_is_told_to_restart_does_so_once():
    with (
        boards_with("esp32-c3") as boards,
        connect(Where(ports=boards.ports), Observer()) as (cluster, [board]),
    ):
        answered = cluster.answers_within([cluster.restart(board)], 10_000)
        assert (len(answered), boards.statistics()[0].resets) == (1, ("hard",))


def test_healthy_boards_pass_and_are_left_as_they_were_also_after_ctrl_c(capsys, folder):
    def well_used(files):
        more_than_an_upload_keeps = {f"/espflock/stages/{n:024x}": b"%d" % n for n in range(50)}
        return (files | more_than_an_upload_keeps) | {
            "/espflock/upload": b"half a stage",
            "/espflock/checkpoint0": b"the owner's last run",
            "/espflock/tier": b".",
            "/boot.py": f"print({PASSWORD!r})".encode(),
        }

    def deployed(files):
        return files | {"/espflock/model/model.json": b'{"sha256": "00"}'}

    class Interrupt(Script):
        def phase(self, name, *_):
            self.training = name == "Training"

        def advance(self, *_):
            if self.training:
                raise KeyboardInterrupt

    with boards_with("esp32-c3,3xesp32", {1: well_used, 2: deployed}, key=KEY) as boards:
        ports, macs = boards.ports[:3], [name_of(boards, index) for index in range(4)]  # the last is relayed
        api.doctor(Where(ports=ports), power=11)
        before = [files_on(port) for port in ports[:2]]
        with pytest.raises(KeyboardInterrupt):
            api.doctor(Where(ports=ports), full=True, observer=Interrupt())
        assert not list(folder.iterdir())
        report = run(capsys, ports)
        assert [files_on(port) for port in ports[:2]] == before
        assert not any(each.resets for each in boards.statistics()[2:])
    assert report["verdict"] == "passed"
    assert [each["power_dbm"] for each in report["boards"]] == [11, 11, 20, 11]
    each_board = {"viper": "passed", "native": "skipped", "links": "passed", "restored": "passed"}
    assert statuses(report) == {
        **{("board", mac): "skipped" for mac in macs[2:]},
        **{(name, mac): status for name, status in each_board.items() for mac in macs[:2]},
        ("training", "boards"): "passed",
        ("estimate", "boards"): "skipped",
        ("reboot", "boards"): "passed",
    }
    trained = [check["figures"] for check in report["checks"] if check["name"] in ("training", "reboot")]
    assert trained[0] == trained[1]
    assert trained[0]["boards"] == 2
    assert [path.name for path in folder.iterdir()] == [report["file"]]


def test_each_tier_can_fail_alone_and_a_crashed_board_is_not_quoted(capsys, monkeypatch):
    """The firmware's kernels play the native ones. The raw REPL runs boot.py, and not main.py."""
    monkeypatch.setattr(discovery, "_PATIENCE_MS", 2500)
    breaks = "import flock.kernels.vectors as v\nright, v.largest = v.largest, lambda *_: 0\n"
    serves = "import flock\nnode = flock.borrow('flock.start').prepare()\n"
    serves += "node.about.update(tier='native', capacity=50000)\nnode.run()"
    changes = {
        0: lambda files: boot_py(breaks)(main_py("v.largest = right\n" + serves)(files)),
        1: main_py(breaks + serves),
        2: boot_py(f"print({PASSWORD!r})\nraise OSError({PASSWORD!r})"),
    }
    with boards_with("3xesp32", changes, expected=2, key=KEY) as boards:
        report = run(capsys, boards.ports)
    first, second = name_of(boards, 0), name_of(boards, 1)
    assert failed(report) == {("viper", first), ("native", second), ("board", second)}
    assert statuses(report)["native", first] == statuses(report)["viper", second] == "passed"
    assert "boot-py-fails" in [each["code"] for each in report["findings"]]


def test_a_link_that_fails_only_under_load_and_a_board_that_trains_wrongly(capsys):
    drops_long_frames = """
    import espnow
    count, send = 0, espnow.ESPNow.send
    def dropping(self, mac, packet, wait):
        global count
        count += len(packet) > 240
        return (len(packet) > 240 and count % 4 == 0) or send(self, mac, packet, wait)
    espnow.ESPNow.send = dropping
    """
    with boards_with(
        "2xesp32", {0: boot_py(WRONG_UPDATES), 1: boot_py(WRONG_UPDATES + drops_long_frames)}
    ) as b:
        report = run(capsys, b.ports)
    assert failed(report) == {("links", name_of(b, 1)), ("training", "boards")}
    assert [each["loss"] for each in report["links"]] == [0, 0]


def test_a_board_that_goes_wrong_after_its_reboot_and_one_whose_files_change(capsys):
    source = "boots = int(open('/espflock/boots').read())\nopen('/espflock/%d' % boots, 'w').close()\n"
    source += "if boots >= 2:" + textwrap.indent(textwrap.dedent(WRONG_UPDATES), " ")

    def faulty(files):
        return boot_py(source)(files) | {"/espflock/boots": b"0"}

    with boards_with("esp32", {0: faulty}) as boards:
        assert failed(run(capsys, boards.ports)) == {("reboot", "boards"), ("restored", name_of(boards, 0))}


@pytest.mark.parametrize("spec", ["esp32-c3", "2xesp32-c3", "4xesp32-c3"])
def test_healthy_c3s_train_with_their_radios_on(micropython32, monkeypatch, spec):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    report = api.doctor(Where(spec), full=True)
    assert (report["verdict"], statuses(report)["training", "boards"]) == ("passed", "passed")


def test_a_crash_in_training_is_not_quoted_and_its_board_is_put_back(capsys):
    crashes = boot_py(f"""
        import flock.kernels.vectors as vectors
        descend = vectors.descend
        def crashing(i, v, masters, steps):
            if i != 21:
                print({PASSWORD!r})
                raise KeyboardInterrupt
            descend(i, v, masters, steps)
        vectors.descend = crashing
    """)
    with boards_with("esp32", {0: crashes}) as boards:
        report = run(capsys, boards.ports)
    assert failed(report) == {("training", "boards")}
    assert statuses(report)["restored", name_of(boards, 0)] == "passed"
    assert [each["code"] for each in report["findings"]] == ["stopped-computation"]


@pytest.mark.parametrize(("faults", "status"), [(None, "passed"), ("slow=0x2@0", "failed")])
def test_the_estimate_is_judged_on_paced_boards(faults, status):
    report = api.doctor(Where("esp32-s3", link="uart", paced=True, faults=faults), full=True)
    assert statuses(report)["estimate", "boards"] == report["verdict"] == status
    assert (report["source"], report["stored"]) == ("virtual-paced", False)


@pytest.mark.parametrize(
    "spec",
    ["esp32-c3", "2xesp32-c3", "3xesp32-c3", "32xesp32-c3", "esp32-c3,esp32", "esp32-c3,2xesp32-s3-psram"],
)
def test_every_board_has_a_stage_of_the_tests_model(spec):
    profiles = parse_boards(spec)
    offers, link = [offer_of(profile, wired=False) for profile in profiles], Radio(profiles)
    assert len(plan_evenly(job_for(offers, link), offers, link).shards) == len(profiles)


@pytest.mark.parametrize("capacity", range(28_000, 33_000, 500))
def test_a_c3_beside_a_larger_board_gets_no_whole_block_whatever_its_capacity(capacity):
    profiles = parse_boards("esp32-c3,esp32")
    small, large = (offer_of(profile, wired=False) for profile in profiles)
    offers, link = [dataclasses.replace(small, capacity=capacity), large], Radio(profiles)
    assert [len(each.stages) for each in plan_evenly(job_for(offers, link), offers, link).shards] == [2, 1]


def test_the_file_keeps_only_what_is_allowed_and_replaces_none(folder):
    board = {"name": PASSWORD, "port": "/home/ada/port", "micropython": f"1.29.0-{PASSWORD}"}
    board |= dict.fromkeys(("reset", "firmware", "boots", "link"), PASSWORD) | {"failed_kernels": [PASSWORD]}
    finding = {"code": "silent", "subject": "/home/ada/port", "problem": PASSWORD}
    report = {"pc": {"system": "Linux 6.1.0-ada x86_64"}, "boards": [board], "findings": [finding]}
    with doctor_file.reserved(None) as first, doctor_file.reserved(None) as second:
        paths = first(report), second(report)
    assert len(set(paths)) == 2
    text = (folder / paths[0]).read_text()
    assert PASSWORD not in text
    assert "ada" not in text
    assert json.loads(text)["boards"][0]["micropython"] == "1.29.0"
    for options, message in (
        ({"full": True, "output": paths[0]}, "never replaced"),
        ({"full": True, "output": "no/folder.json"}, "Cannot write"),
        ({"full": True, "power": 11}, "leaves the boards as they are"),
        ({"output": "new.json"}, "Add --full"),
    ):
        with pytest.raises(UserError, match=message):
            api.doctor(Where("esp32"), **options)
    assert (folder / paths[0]).read_text() == text
