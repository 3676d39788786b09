"""The example app's server and client, joined in one process with no SuperLink."""

import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Context, RecordDict
from flwr.common.config import fuse_dicts, parse_config_args
from flwr.serverapp import strategy
from flwr.serverapp.strategy import strategy_utils
from flwr.supercore.task_identity import TaskIdentity

from espflock.errors import RunError, UserError
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.training import flower
from espflock.training.sensors_demo import prepare_watch_exercises

ROOT = Path(__file__).parents[2]
APP = ROOT / "examples" / "flower"
DOCS = (ROOT / "docs" / "guides" / "federated.md").read_text().replace("\\\n", " ")


class Pcs:
    """A grid of clients that use the reference. Each needs `round_s` to answer."""

    def __init__(self, nodes, round_s=0):
        self.nodes, self.round_s, self.changes = nodes, round_s, []

    def get_node_ids(self):
        return list(range(len(self.nodes)))

    def send_and_receive(self, messages, *, timeout=None):
        in_time = [each for each in messages if self.round_s < min(each.metadata.ttl, timeout or np.inf)]
        return [self._answer(message) for message in in_time]

    def _answer(self, message):
        node = message.metadata.dst_node_id
        reply = flower.client_app(message, Context(1, node, self.nodes[node], RecordDict(), {}))
        if "arrays" in reply.content:
            sent, received = (each.content["arrays"] for each in (message, reply))
            change = [(received[name].numpy() - sent[name].numpy()).ravel() for name in sent]
            self.changes.append(np.linalg.norm(np.concatenate(change)))
        return reply


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pcs")
    files = prepare_watch_exercises(folder, ("1", "2"), 0)
    header, *rows = files["data"].read_text().splitlines()
    for number, count in enumerate((70, 140)):
        (folder / f"{number}.csv").write_text("\n".join([header, *rows[70 * number :][:count]]))
    common = {"model": str(files["model"]), "group": "subject", "reference": True}
    return [common | {"data": str(folder / f"{number}.csv")} for number in range(2)]


@pytest.fixture
def run(nodes, tmp_path, capsys, monkeypatch):
    """As `flwr run --run-config`, which takes only the keys that the app declares."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(strategy_utils, "sleep", lambda _: pytest.fail("It waits for another PC."))
    declared = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    declared |= {"model": nodes[0]["model"], "output": str(tmp_path / "adapter"), "rounds": 1}

    def finished(grid, given=""):
        config = fuse_dicts(declared, parse_config_args([given]))
        runpy.run_path(APP / "flock_app" / "server.py")["main"](grid, Context(1, 0, {}, RecordDict(), config))
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return finished


def test_the_documented_commands_listen_on_loopback_only():
    commands = [shlex.split(line, comments=True) for line in re.findall("^flower-super.*", DOCS, re.M)]
    assert {command[0] for command in commands} == {"flower-superlink", "flower-supernode"}
    assert [command[command.index("--host") + 1] for command in commands] == ["127.0.0.1"] * len(commands)
    assert re.findall(r"^ssh .*-L (\S+)", DOCS, re.M) == ["127.0.0.1:8000:127.0.0.1:8000"]


def test_one_pc_is_enough(run, nodes):
    assert run(Pcs(nodes[:1]))["best_round"] == 1


def test_a_run_whose_pcs_never_come_ends(run, nodes, monkeypatch):
    monkeypatch.setattr(strategy_utils, "sleep", lambda _: None)
    monkeypatch.setattr(flower, "_JOINING_S", 0.01)
    with pytest.raises(RunError, match=r"1 PC\(s\) joined.*`pcs`"):
        run(Pcs(nodes[:1]), "pcs=2")


def test_a_round_may_take_days(run, nodes):
    assert run(Pcs(nodes, round_s=3 * 24 * 3600))["best_round"] == 1


def test_the_documented_strategies_get_their_arguments(run, nodes):
    examples = re.findall("^flwr run .*--run-config '(.*arguments=.*)'", DOCS, re.M)
    examples = [re.sub(r'(model|output)="\S+"', "", each) for each in examples]
    assert len(examples) == 2
    results = [run(Pcs(nodes), each) for each in ("", *examples)]
    assert len({result["adapter_sha256"] for result in results}) == 3


@pytest.mark.parametrize("side", ["Client", "Server"])
@pytest.mark.parametrize(
    ("kind", "norm"),
    [("Fixed", "clipping_norm"), ("Adaptive", "clipped_count_stddev=1, initial_clipping_norm")],
)
def test_privacy_clips_each_pcs_change_and_weighs_them_alike(run, nodes, monkeypatch, side, kind, norm):
    averaged, average = [], strategy.fedavg.aggregate_arrayrecords

    def watched(replies, weight):
        for reply in replies:
            lora_b = [each.numpy().ravel() for name, each in reply["arrays"].items() if name.endswith("B")]
            averaged.append((reply["metrics"][weight], np.linalg.norm(np.concatenate(lora_b))))
        return average(replies, weight)

    monkeypatch.setattr(strategy.fedavg, "aggregate_arrayrecords", watched)
    pcs = Pcs(nodes)
    privacy = f"DifferentialPrivacy{side}Side{kind}Clipping"
    run(pcs, f'pcs=2 privacy="{privacy}" arguments="noise_multiplier=0.1, {norm}=0.001"')
    assert [(weight, 0 < size < 0.00101) for weight, size in averaged] == [(1, True)] * 2
    assert (max(pcs.changes) < 0.00101) == (side == "Client")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ('strategy="FedProx" arguments="proximal_mu=0.1"', "no proximal term"),
        ('strategy="QFedAvg"', "client_learning_rate"),
        ('strategy="FedXgbBagging"', "one of: .*FedAdam"),
        ('strategy="DifferentialPrivacyServerSideFixedClipping"', "`privacy`"),
        ('privacy="FedAvg"', "one of: DifferentialPrivacy"),
        ('arguments="noise_multiplier=1"', "takes no noise_multiplier"),
        ('arguments="q: 1"', "as in"),
        ("pcs=0", "pcs is 0"),
    ],
)
def test_a_mistake_is_refused_before_any_pc_trains(run, nodes, tmp_path, given, cause):
    pcs = Pcs(nodes)
    with pytest.raises(UserError, match=cause):
        run(pcs, given)
    assert not pcs.changes and not (tmp_path / "adapter").exists()


def test_a_client_refuses_the_proximal_term_of_any_server(run, nodes, tmp_path):
    with pytest.raises(UserError, match="no proximal term"):
        config = {"proximal-mu": 0.1}
        flower.serve(
            strategy.FedAvg(), Pcs(nodes), nodes[0]["model"], tmp_path / "a", rounds=1, config=config
        )


def test_the_output_replaces_only_an_adapter_and_only_at_the_end(run, nodes, tmp_path, monkeypatch):
    model = Path(nodes[0]["model"]).read_bytes()
    with pytest.raises(UserError, match="is no adapter"):
        run(Pcs(nodes[:1]), f'output="{nodes[0]["model"]}"')
    trained = Path(run(Pcs(nodes[:1]))["adapter"]).read_bytes()
    monkeypatch.setattr(strategy_utils, "sleep", lambda _: None)
    monkeypatch.setattr(flower, "_JOINING_S", 0.01)
    with pytest.raises(RunError):
        run(Pcs(nodes[:1]), "pcs=2")
    assert ((tmp_path / "adapter").read_bytes(), Path(nodes[0]["model"]).read_bytes()) == (trained, model)


def test_the_server_learns_the_template_from_its_clients(run, tmp_path):
    def serve(*headers):
        for number, header in enumerate(headers):
            rows = (f"lamp {at} =, on {at}" for at in range(8))
            (tmp_path / f"{number}.csv").write_text("\n".join([header, *rows]))
        common = {"model": "fables-mini", "reference": True, "clients": 1, "prompt-column": "prompt"}
        grid = Pcs([common | {"data": str(tmp_path / f"{number}.csv")} for number in range(len(headers))])
        return run(grid, "model='fables-mini' local-rounds=1")["adapter"]

    assert Adapter.load(serve("prompt,reply"), open_language_model("fables-mini")).template.after == ": "
    with pytest.raises(UserError, match="word their questions differently"):
        serve("prompt,reply", "prompt,completion")
