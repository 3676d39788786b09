"""Rounds on the rows that `learn` gave boards, which go on with their owners' programs."""

from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from espflock import api
from espflock.api import Where
from espflock.cluster.cluster import Cluster
from espflock.errors import UserError
from espflock.models.adapter import Adapter, stored_rows
from espflock.models.classifier.model import quantise_classifier
from espflock.sim.medium import shared_medium
from tests.rig import Script, boards_with, main_py, until
from tests.sensors import deployed_files, random_classifier, random_rows, tuned_on

KEY = bytes(range(16))
SOURCE = random_classifier((24, 32, 7))
LABELS = [0, 1, 2] * 8
ROWS = [random_rows(SOURCE, LABELS, seed) for seed in (1, 2)]
OWNER = """
from flock.rounds import Model
import machine, network, struct, time
if {connects}:
    station = network.WLAN(network.STA_IF)
    station.active(True)
    station.connect("home", "secret")
model = Model()
with open("/rows", "rb") as file:
    for label in {labels}[sum(model.rows().values()):]:
        model.learn(struct.unpack("<24f", file.read(96)), "class %d" % label)
model.save()
while True:
    model.predict([0] * 24)
    if not model.poll():
        time.sleep_ms(10)
"""


def owner(index):
    main = main_py(OWNER.format(connects=index == 1, labels=LABELS))
    return lambda files: main(files) | deployed_files(SOURCE) | {"/rows": ROWS[index].astype("<f4").tobytes()}


def opened(frame):
    """ESP-NOW's packet holds a counter, the tag, and then the encrypted frame."""
    counter, tag, text = frame.payload[:7], frame.payload[7:15], frame.payload[15:]
    return AESCCM(KEY, 8).decrypt(frame.source + counter, text + tag, None)


@pytest.mark.long
def test_no_row_leaves_a_board_and_rounds_follow_the_access_point(tmp_path, monkeypatch, micropython32):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    SOURCE.save(model := tmp_path / "model")
    console, receive = [], Cluster._receive
    monkeypatch.setattr(Cluster, "_receive", lambda *all: (console.append(all[2]), receive(*all)))
    with (
        shared_medium() as medium,
        medium.listen() as air,
        boards_with("esp32-s3,esp32", {0: owner(0), 1: owner(1)}, key=KEY, medium=medium) as boards,
    ):
        boards.access_point(9)
        until(lambda: any(frame.channel == 9 for frame in air[-5:]) and len(air) > 20)
        run = api.federate(
            model,
            where=Where(ports=boards.ports),
            rounds=3,
            anchor=4,
            runs=tmp_path,
            on_round=lambda line: line["round"] == 1 and boards.access_point(4),
        )
        assert [each.resets for each in boards.statistics()] == [(), ()]
        pulled = api.pull(where=Where(ports=boards.ports[:1]), output=tmp_path)["boards"][0]
    assert {4, 9} <= {frame.channel for frame in air if len(frame.payload) > 200}
    assert run["loss_after"] < run["loss_before"] and len(run["adopted"]) == 2
    assert [client["rows"] for client in run["clients"]] == [12, 12]

    quantised = quantise_classifier(SOURCE)
    together = Adapter.load(run["adapter"], quantised)
    earlier = Adapter.load(sorted(Path(run["earlier"]).iterdir())[0], quantised)
    assert earlier.sha256 == tuned_on(SOURCE, ROWS[0], LABELS).sha256
    assert pulled["adapter_sha256"] == tuned_on(SOURCE, ROWS[0], LABELS, together).sha256

    for link in (b"".join(console), b"".join(map(opened, air))):
        assert stored_rows(together.masters["layers.0.dense.A"][0, :4]) in link  # so a row would show
        for values in ROWS:
            stored = quantised.source.scaling.apply(values)
            for form in (values.astype("<f4"), stored.astype("<i2"), (stored + 32768).astype("<u2")):
                assert not any(row[at : at + 3].tobytes() in link for row in form for at in range(0, 24, 3))


@pytest.mark.parametrize("link", ["espnow", "uart"])
def test_a_c3_takes_part_on_wires_and_is_left_out_by_radio(tmp_path, monkeypatch, micropython32, link):
    """By radio, a round would fill its heap so far that the next growth took Wi-Fi's memory."""
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    SOURCE.save(model := tmp_path / "model")
    script, changes = Script(), {0: owner(0), 1: owner(0)}
    with boards_with(Where("esp32-s3,esp32-c3", link=link), changes) as boards:
        where = Where(ports=boards.ports, retries=0)
        run = api.federate(model, where=where, rounds=1, anchor=2, runs=tmp_path, observer=script)
    assert len(run["adopted"]) == (2 if link == "uart" else 1)
    assert any(f"{where.ports[1]} is left out" in note for note in script.notes) == (link == "espnow")


def test_boards_without_rows_or_with_another_model_are_named(tmp_path):
    SOURCE.save(tmp_path / "model")
    random_classifier((12, 8, 3), seed=1).save(tmp_path / "other")
    with boards_with("esp32-s3", stored=deployed_files(SOURCE)) as boards:
        for name, words in (("model", "learned 0 rows"), ("other", "No board that runs other")):
            with pytest.raises(UserError, match=words):
                api.federate(tmp_path / name, where=Where(ports=boards.ports), runs=tmp_path)
