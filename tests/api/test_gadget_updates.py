"""No update makes a working gadget worse, and each can be taken back."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.devices.flashing.ownership import DEPLOYED
from espflock.devices.known import update_known
from espflock.devices.ports import port_named
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import quantise_classifier
from espflock.models.classifier.windowing import Windowing
from espflock.models.language import open_language_model
from espflock.sim.faults import Quirks
from tests.gadgets import LOAD, WRITE, deploy, ending, lesson, random_adapter, stored_rows, written
from tests.rig import boards_with, main_py, name_of
from tests.sensors import at_the_prompt, deployed_files, predictions, random_classifier, random_rows, tuned_on

SOURCE = random_classifier((3, 6, 3))
LABELS = [0, 1, 2, 2]
GOOD, BAD = random_rows(SOURCE, LABELS), random_rows(SOURCE, [1, 1, 1], 1)
PROBE = SOURCE.mean.tolist()
OWN = {0: main_py("import time\nwhile True:\n time.sleep(1)")}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def look(port, code=""):
    """The rows by class, and a prediction."""
    with at_the_prompt(port) as board:
        rows, (label, share) = board.evaluate(LOAD + code, f"(model.rows(), model.predict({PROBE}))")
    return [rows[label] for label in sorted(rows)], [(label, pytest.approx(share, 1e-9))]


def state(counts, adapter, source=SOURCE):
    return counts, predictions(source, adapter, [PROBE])


def test_undo_takes_back_each_lesson_and_a_reset_and_open_models_agree():
    good, many = tuned_on(SOURCE, GOOD, LABELS), deployed.rows_a_class(3) + 2
    stored = deployed_files(SOURCE)
    with boards_with("esp32-c3", OWN, stored=stored) as boards, at_the_prompt(boards.ports[0]) as board:

        def after(code):
            seen = board.evaluate(code, f"[(m.rows(), m.predict({PROBE})) for m in (model, other)]")
            assert seen[0] == seen[1]
            rows, (label, share) = seen[0]
            return [rows[label] for label in SOURCE.labels], [(label, pytest.approx(share, 1e-9))]

        taught = lesson(GOOD[:3], LABELS[:3]) + lesson(GOOD[3:], LABELS[3:]).replace("model", "other")
        assert after(f"{LOAD}other = Model()\n{taught}model.save()") == state([1, 1, 2], good)
        # This lesson is so long that it displaces the good row of its class.
        wrong = f"for _ in range({many}):\n {lesson(BAD[:1], [0])}other.save()"
        assert after(wrong)[0] == [many - 2, 1, 2]
        assert after("model.reset()") == state([0, 0, 0], None)
        assert after("assert other.undo()")[0] == [many - 2, 1, 2]
        assert after("assert model.undo()\nassert not model.poll()") == state([1, 1, 2], good)
        later = tuned_on(SOURCE, [*GOOD, BAD[0]], [*LABELS, 1])
        assert after(lesson(BAD[:1], [1]) + "model.save()") == state([1, 2, 2], later)
        # With no `save`, a break ends a lesson.
        pause = "import time\nmodel._learned.taught_at = time.ticks_add(time.ticks_ms(), -10_000)\n"
        assert after(lesson(BAD[:1], [0]) + pause + lesson(BAD, [2] * 3) + "model.undo()")[0] == [2, 2, 2]
        assert after("while model.undo():\n pass") == state([0, 0, 0], None)

        board.evaluate(f"for _ in range(40):\n {lesson(BAD[:1], [0])} model._learned.lesson = 0", "None")
        copies = [path for path in board.listing().files if "/past/" in path]
        assert 60 <= len(copies) <= 66


def test_an_update_keeps_the_adapter_and_the_rows_and_going_back_includes_the_rows():
    retrained = random_classifier(
        (3, 5, 4), 1, labels=("class 3", *SOURCE.labels[::-1]), mean=SOURCE.mean + SOURCE.deviation
    )
    retrained = dataclasses.replace(retrained, deviation=SOURCE.deviation * [0.7, 1, 1.9])
    SOURCE.save("first")
    retrained.save("retrained")
    given = random_adapter(quantise_classifier(SOURCE), 2, 0)
    given.save("given")
    with boards_with("esp32-c3", OWN) as boards:
        [port] = ports = boards.ports
        deploy("first", ports, adapter="given")
        [board] = deploy("first", ports)
        assert board["deployed"]["adapter"] == given.sha256
        assert look(port) == state([0, 0, 0], given)

        good = tuned_on(SOURCE, GOOD, LABELS, given)
        look(port, lesson(GOOD, LABELS))
        earlier = Path(api.pull(where=Where(ports=ports))["boards"][0]["adapter"]).rename("good")
        look(port, lesson(BAD, [0] * 3) + "model.save()\n" + lesson(BAD, [2] * 3))
        [board] = deploy("first", ports, adapter=earlier)
        assert board["set_aside"] == 6 and look(port) == state([1, 1, 2], good)
        later = tuned_on(SOURCE, [*GOOD, BAD[0]], [*LABELS, 1], given)
        assert look(port, lesson(BAD[:1], [1]) + "model.save()") == state([1, 2, 2], later)
        [back] = deploy("first", ports, adapter=board["adapter"])
        assert look(port)[0] == [4, 1, 5]
        assert deploy("first", ports, bare=True)[0]["set_aside"] == 10
        assert look(port) == state([0, 0, 0], None)
        deploy("first", ports, adapter=back["adapter"])

        [board] = deploy("retrained", ports)
        assert (board["carried"], board["adapter_sha256"]) == (5, later.sha256)
        with at_the_prompt(port) as files:
            rows = stored_rows(files, retrained)
        taught = {"class 0": GOOD[:1], "class 1": [GOOD[1], BAD[0]], "class 2": GOOD[2:]}
        assert rows.keys() == taught.keys()
        assert all(np.allclose(rows[n], taught[n], 0, SOURCE.deviation / 128) for n in taught)
        values = np.vstack([rows[label] for label in taught])
        assert look(port) == state([1, 2, 2, 0], tuned_on(retrained, values, [3, 2, 2, 1, 1]), retrained)

        # Going back reaches across a retrained model, and so do the rows that were set aside before it.
        assert look(port, "assert not model.undo()\n" + lesson(BAD, [0] * 3))[0] == [4, 2, 2, 0]
        [latest] = deploy("first", ports, adapter=board["adapter"])
        assert latest["set_aside"] == 3 and look(port) == state([1, 2, 2], later)
        deploy("retrained", ports, adapter=latest["adapter"])
        assert look(port)[0] == [4, 2, 2, 0]
        # The file tells that it is this board's, under any name, when the board's copies no longer do.
        with at_the_prompt(port) as files:
            for path in files.listing().files:
                if "/past/" in path:
                    files.remove(path)
        assert deploy("first", ports, adapter=earlier)[0]["set_aside"] == 8
        assert look(port, lesson(GOOD[:1], [0]))[0] == [1, 0, 0]
        api.flash(ports, yes=True)
        assert deploy("retrained", ports)[0]["carried"] == 1


def test_the_result_of_rounds_can_be_deployed_with_the_rows_that_it_was_made_from():
    SOURCE.save("first")
    (result := random_adapter(quantise_classifier(SOURCE), 4, 0)).save("result")
    adopt = "".join(f"model._spare[{at}][:] = {result.blob(at)}\n" for at in range(2))
    adopt += "from flock.deployed import history\nhistory.begin(model._learned)\n"
    adopt += "model._write(0, None)\nmodel.save()\n"
    with boards_with("esp32-c3", OWN, stored=deployed_files(SOURCE)) as boards:
        look(boards.ports[0], lesson(GOOD, LABELS) + adopt + lesson(BAD, [0] * 3))
        assert deploy("first", boards.ports, adapter="result")[0]["set_aside"] == 3
        assert look(boards.ports[0]) == state([1, 1, 2], result)


def test_rows_of_windows_are_converted_to_a_retrained_models_counts():
    samples = np.random.default_rng(0).normal([3, -40], [1, 9], (60, 2))

    def model(seen, channels):
        window = Windowing.fitting(channels, 8, 4, seen)
        rows = window.rows(seen)
        scaling = {"mean": rows.mean(axis=0), "deviation": rows.std(axis=0)}
        return quantise_classifier(
            random_classifier((8, 2), features=window.features, window=window, **scaling)
        )

    old, new = model(samples, ("a", "b")), model(samples[:, ::-1] * 2.5 + [30, -2], ("b", "a"))
    abouts = [json.loads(json.dumps(deployed.contents(each, None)[0])) for each in (old, new)]
    places, gains, biases = np.array(deployed.conversion(*abouts, 24)).T
    converted = old.source.scaling.apply(old.source.window.rows(samples))[:, places] * gains + biases >> 24
    direct = new.source.scaling.apply(new.source.window.rows(samples[:, ::-1]))
    assert np.abs(direct).max() > 500 and np.abs(converted - direct).max() <= 3
    for change in (
        {"inputs": ["a", "c"]},
        {"labels": ["class 0", "else"]},
        {"window": [9, 4, [0, 0], [0, 0]]},
    ):
        assert deployed.conversion(abouts[0], abouts[1] | change, 24) is None


def test_a_full_flash_is_refused_with_advice_that_works_and_a_damaged_description_is_replaced():
    SOURCE.save("first")
    fill = """
with open('/log', 'wb') as file:
    while (free := os.statvfs('/')[3]) > 3:
        file.write(bytes(4096))
        for _ in range(free // 2 - 4):
            file.write(bytes(4096))
        print(end=' ')
"""
    with boards_with("esp32-c3", OWN, stored={DEPLOYED: b'{"version": 1, "kind": "classifier"}'}) as boards:
        assert "description is damaged" in api.pull(where=Where(ports=boards.ports))["boards"][0]["error"]
        with at_the_prompt(boards.ports[0]) as board:
            board.make_folder("/espflock/stages")
            board.evaluate(fill, "None")
        error = deploy("first", boards.ports)[0]["error"]
        assert "Delete some of your files, or remove an earlier model with `espflock flash" in error
        with at_the_prompt(boards.ports[0]) as board:
            board.rename("/log", "/espflock/stages/ab")
            board.write(DEPLOYED, b'{"version": 1, "kind": "text", "name": "large", "sha256": "ab"}')
        assert "remove an earlier model" in deploy("first", boards.ports, yes=True)[0]["error"]
        api.flash(boards.ports, yes=True)
        assert deploy("first", boards.ports)[0]["status"] == "deployed"


def test_doctor_finds_a_gadget_with_its_own_program_healthy_and_deploy_leaves_it_alone(capsys, monkeypatch):
    for patience in ("_PATIENCE_MS", "_BOOT_MS"):
        monkeypatch.setattr(f"espflock.cluster.discovery.{patience}", 1000)
    stored = deployed_files(SOURCE)
    with boards_with("2xesp32-c3", OWN | {1: OWN[0]}, stored=stored) as boards:
        update_known(add=[port_named(boards.ports[0])], deployed=True)
        look(boards.ports[0], lesson(GOOD, LABELS))
        with at_the_prompt(boards.ports[1]) as board:
            board.remove(next(iter(stored)))
        assert main(["doctor", "--port", boards.ports[0]]) == 0
        said = capsys.readouterr().out
        assert f"runs random ({SOURCE.sha256[:12]}), and has learned 4 rows." in said and "flash" not in said
        [finding] = api.doctor(Where(ports=boards.ports[1:]))["findings"]
        assert finding["code"] == "model-damaged" and "espflock deploy" in finding["cure"]
        SOURCE.save("first")
        deploy("first", boards.ports[1:])
        assert api.doctor(Where(ports=boards.ports[1:]))["findings"] == []

        random_classifier((2, 2)).save("other")
        deploy("other", boards.ports[1:])
        outcomes = {board["port"]: board for board in deploy("first", [])}
        assert [outcomes[port]["status"] for port in boards.ports] == ["deployed", "refused"]
        assert "It runs the classifier other" in outcomes[boards.ports[1]]["error"]


def text_on(port):
    with at_the_prompt(port) as board:
        return board.evaluate(WRITE, "text")


@pytest.mark.long
def test_a_writer_keeps_its_adapter_and_outlives_an_interrupted_update(capsys):
    model = open_language_model("fables-mini")
    first, second = random_adapter(model, 2, 0, targets=("o", "up")), random_adapter(model, 1, 1)
    first.save("first")
    second.save("second")
    SOURCE.save("classifier")
    texts = [written(adapter) for adapter in (None, "first", "second")]
    assert len(set(texts)) == 3
    with boards_with("2xesp32") as boards:
        lead, other = ports = boards.ports
        deploy("fables-mini", ports, adapter="first")
        Path("first").unlink()
        result = deploy("fables-mini", ports)
        assert Adapter.load(result[0]["adapter"], model).sha256 == first.sha256
        assert main(["discover", "--port", other]) == 0
        sentence = f"the adapter {first.sha256[:12]}, on 2 boards: the lead {name_of(boards, 0)}, and "
        assert sentence + name_of(boards, 1) in capsys.readouterr().out

        [refused] = deploy("classifier", [other])
        assert refused["status"] == "refused" and "fables-mini" in refused["error"]
        copied = iter((False, True))  # the other board has all its files by the lead's first
        with ending("ctrl-c", lambda _, code: "os.statvfs" in code and next(copied)) as ended:
            deploy("fables-mini", ports, adapter="second")
        assert ended and text_on(lead) == texts[1]
        with ending("ctrl-c", lambda _, code: "model.json')\nexcept" in code) as ended:
            deploy("fables-mini", ports, adapter="second")
        assert ended and text_on(lead) == texts[2]

        # With a board gone, so is a part of the adapter. This PC has kept a copy.
        with at_the_prompt(lead) as board:
            *_, key = json.loads(board.read(DEPLOYED))["boards"][1][2][0]
        with at_the_prompt(other) as board:
            board.remove(f"/espflock/stages/{key}")
        assert "missing" in api.pull(where=Where(ports=ports))["boards"][0]["error"]
        assert deploy("fables-mini", ports)[0]["deployed"]["adapter"] == second.sha256
        assert text_on(lead) == texts[2]
        deploy("fables-mini", ports, bare=True)
        assert text_on(lead) == texts[0]
        deploy("classifier", [other], yes=True)
        assert api.doctor(Where(ports=ports))["findings"][0]["code"] == "model-broken"
    with pytest.raises(UserError, match="--bare"):
        deploy("fables-mini", ports, bare=True, adapter="second")


def test_a_writer_on_one_board_works_beside_wifi_and_checks_its_arguments():
    calls = """
import network
from flock.writer import Model
station = network.WLAN(network.STA_IF)
station.active(True)
station.connect("home", "secret")
while not station.isconnected():
    pass
model = Model()
def text(**options):
    try:
        return "".join(model.generate("The", **options))
    except ValueError as error:
        return "! " + str(error)
"""
    with boards_with("esp32-s3-psram", OWN, quirks={0: Quirks(scarce_executable_ram=True)}) as boards:
        boards.access_point(6)
        deploy("fables-mini", boards.ports)
        with at_the_prompt(boards.ports[0]) as board:
            board.evaluate(calls, "None")

            def text(**options):
                return board.evaluate("", f"text(**{options})")

            assert text(tokens=8, temperature=0) == written(None)
            assert text(tokens=8.0, top_k=5.0, seed=3.0) == text(tokens=8, top_k=5, seed=3)
            assert text(tokens=8.5) == "! tokens is a whole number from 0 to 2**30 - 1, and not 8.5"
            assert text(top_k="5").startswith("! top_k") and text(seed=-1).startswith("! seed")
            assert text(tokens=8, temperature=0) == written(None)
            assert len({text(tokens=20, temperature=2) for _ in range(3)}) == 3
            assert board.evaluate("", "station.isconnected()")
