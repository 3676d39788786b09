import shlex
import shutil
from pathlib import Path

import pytest

from espflock.cluster.cluster import Cluster
from espflock.demo import FABLES, FABLES_TOKENIZER, SHIP_LOG
from flockcore import messages
from tests.tiny import write_tiny_model

SIM = "--sim 6xesp32-s3"
CASES = {
    f"generate cut.bin {SIM}": "cut.bin",
    f"generate page.bin {SIM}": "page.bin",
    f"generate nothing.bin {SIM}": "no model file or folder",
    f"generate fables --tokenizer tiny/tokenizer.bin {SIM}": "has 320 tokens",
    f"train fables empty.txt {SIM}": "holds no text",
    f"train fables short.txt {SIM}": "give --val",
    f"train fables log.txt --val empty.txt {SIM}": "holds no text",
    f"generate fables '{'word ' * 40}' --context 16 {SIM}": "raise --context",
    f"generate fables '{'word ' * 400}' {SIM}": "Shorten the prompt.",
    f"generate fables --context 9999 {SIM}": "at most 256",
    f"generate fables --adapter log.txt {SIM}": "log.txt",
    f"generate fables --temperature nan {SIM}": "--temperature",
    f"generate fables --tokens 0 {SIM}": "--tokens",
    f"train fables log.txt --rank 0 {SIM}": "--rank",
    f"train fables log.txt --seed -1 {SIM}": "--seed",
    "train fables log.txt --sim 2xesp32-s3": "more esp32-s3 boards",
    "train fables log.txt --sim 8xesp32-c3": "1 more esp32-s3-psram board",
    "plan fables --boards 6xesp32-s3 --context 256": "It fits with --context",
    "plan fables --boards 6xesp32-s3 --rank 16": "--rank ",
    "plan fables --boards 2xesp8266": "Choose from",
    f"generate fables --reference {SIM}": "exclude one another",
    "generate fables --reference --faults loss=0.1": "Add --sim",
    f"generate fables --faults gremlins=1 {SIM}": "gremlins",
    "discover --port ./no-such-port": "Cannot open",
}


@pytest.mark.parametrize(("command", "expected"), CASES.items(), ids=[command[:50] for command in CASES])
def test_a_mistake_gets_one_message_before_any_upload(espflock, monkeypatch, command, expected):
    Path("cut.bin").write_bytes(FABLES.read_bytes()[:500_000])
    Path("page.bin").write_text("<!DOCTYPE html><html><body>Not found</body></html>")
    Path("empty.txt").write_text(" \n\n")
    Path("short.txt").write_text("Hello.")
    shutil.copy(SHIP_LOG, "log.txt")
    shutil.copy(FABLES_TOKENIZER, "tokenizer.bin")
    write_tiny_model(Path("tiny"))
    sent = []
    send = Cluster.send
    monkeypatch.setattr(Cluster, "send", lambda *call: (sent.append(call[2]), send(*call)))

    outcome = espflock(*shlex.split(command), "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.count("Error: ") == 1
    assert expected in outcome.err.partition("Error: ")[2]
    assert messages.CHUNK not in sent
    assert not Path("runs").exists()
