import shutil

import pytest

from espflock import api
from espflock.api import Where
from espflock.cli import main
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError
from espflock.models import experts

MODEL = "fables-mini"
REFERENCE = Where(reference=True)
PROMPTS = ["Take two cups", SHIP_LOG_HELD_OUT.read_text()[:30], "What is 7 plus", "Take five spoons of"]
EXPERTS = ["recipes", "train", "sums", "recipes"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    amounts = [f"{count} {unit}" for count in ("one", "two", "six") for unit in ("cups", "spoons")]
    recipes = [
        f"Take {amount} of {food}, and stir." for amount in amounts for food in ("milk", "rice", "oil")
    ]
    (folder / "recipes.txt").write_text("\n".join(recipes))
    (folder / "sums.txt").write_text("\n".join(f"What is {n} plus {n}? It is {2 * n}." for n in range(30)))
    return [folder / "recipes.txt", SHIP_LOG, folder / "sums.txt"]


def train(texts, where, **options):
    return api.federate(
        MODEL, *texts, where=where, mode="experts", runs=texts[0].parent, tokens=150, **options
    )


@pytest.fixture(scope="module")
def run(texts):
    return train(texts, REFERENCE)


def write(where, adapter, prompts=PROMPTS, **options):
    return api.generate(MODEL, prompts, where=where, adapter=adapter, tokens=12, **options)


def test_each_prompt_gets_the_text_of_its_experts_adapter(run):
    streams = write(REFERENCE, run["run"])["streams"]
    assert [stream["expert"] for stream in streams] == EXPERTS
    alone = {client["name"]: write(REFERENCE, client["adapter"])["streams"] for client in run["clients"]}
    assert [each["tokens"] for each in streams] == [
        alone[name][at]["tokens"] for at, name in enumerate(EXPERTS)
    ]
    assert len({str(each) for each in alone.values()}) == 3


def test_boards_train_and_route_as_the_reference_does(run, texts, micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    with api.virtual_boards("3xesp32-s3") as boards:
        trained = train(texts, Where(ports=boards.ports))
        result = write(Where(ports=boards.ports), trained["run"])
    assert trained["adapter_sha256"] == run["adapter_sha256"]
    assert len({client["board"] for client in trained["clients"]}) == 3
    assert result["streams"] == write(REFERENCE, run["run"])["streams"]
    assert [shard["holds"] for shard in result["plan"]["shards"]] == [f"all, for {n}" for n in EXPERTS[:3]]
    assert all(board["tokens"] for board in result["boards"])


def test_a_dead_boards_expert_moves(run):
    result = write(Where("3xesp32-s3", faults="kill=0@8"), run["run"], repetition_penalty=1.5)
    assert result["streams"] == write(REFERENCE, run["run"], repetition_penalty=1.5)["streams"]
    assert result["recoveries"] == 1
    assert [shard["holds"] for shard in result["plan"]["shards"]] == [
        "all, for recipes, sums",
        "all, for train",
    ]


def test_the_commands(texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", MODEL, *map(str, texts), "--mode=experts", "--tokens=20", "--reference"]) == 0
    (folder,) = map(str, (tmp_path / "runs").iterdir())
    assert main(["generate", MODEL, PROMPTS[2], "--adapter", folder, "--tokens=2", "--reference"]) == 0
    assert "Written by: sums." in capsys.readouterr().err
    assert main(["report", folder]) == 0


def test_mistakes_are_named(run, texts, tmp_path):
    for given, words in (([texts[0]], "2 to 32 texts"), ([texts[0]] * 2, "given twice")):
        with pytest.raises(UserError, match=words):
            train(given, REFERENCE)
    for adapter, mode in ((None, "experts"), (run["run"], "pipeline")):
        with pytest.raises(UserError, match="--mode experts goes with"):
            write(REFERENCE, adapter, mode=mode)
    with pytest.raises(UserError, match="an adapter for each"):
        api.evaluate(MODEL, SHIP_LOG, where=REFERENCE, adapter=run["run"])
    copy = shutil.copytree(run["run"], tmp_path / "copy")
    first, second, _ = sorted((copy / "adapters").iterdir())
    shutil.copy(first, second)
    with pytest.raises(UserError, match="not the adapter of expert train"):
        write(REFERENCE, copy)
    whole = (copy / experts.FILE).read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        (copy / experts.FILE).write_bytes(damaged)
        with pytest.raises(UserError, match="is damaged"):
            write(REFERENCE, copy)
