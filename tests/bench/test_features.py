import json
from pathlib import Path

from espflock import cli
from espflock.bench import feature_cases, features, paced_features


def test_the_command_times_a_feature_through_both_interfaces(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(features, "cases", lambda inputs: feature_cases.cases(inputs)[4:5])
    assert cli.main(["bench", "features", "fables-mini", "--only", "generate", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(row["interface"], row["unit"], row["source"]) for row in result["rows"]] == [
        ("command line", "tokens/s", "pc"),
        ("Python", "tokens/s", "pc"),
    ]
    assert len({round(row["rate"] * row["seconds"]) for row in result["rows"]}) == 1
    assert Path.cwd() == tmp_path and not any(tmp_path.iterdir())
    cli.bench._print_features(result)
    assert "generate, reference" in capsys.readouterr().out


def test_an_unknown_feature_is_refused_with_the_choices(capsys):
    assert cli.main(["bench", "features", "fables-mini", "--only", "fly"]) == 2
    assert "There is no feature 'fly'. Choose from: start-up, plan," in capsys.readouterr().err


def test_every_case_gives_options_that_its_command_has(tmp_path):
    for case in feature_cases.cases(feature_cases.Inputs("fables-mini", tmp_path)):
        name, *words = features.command_line(case, ())
        command = cli.espflock.commands[name]
        command.make_parser(command.make_context(name, [], resilient_parsing=True)).parse_args(words)


def test_large_inputs_follow_from_a_seed(tmp_path):
    inputs = feature_cases.Inputs("fables-mini", tmp_path)
    assert inputs.text(400).read_bytes() == inputs.text(400).read_bytes()
    assert len(inputs.text(400).read_text("utf-8").split()) == 400
    assert inputs.table(30).read_bytes() == inputs.table(30).read_bytes()


def test_a_paced_board_times_its_owners_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timings = list(paced_features.writer(feature_cases.Inputs("fables-mini", tmp_path)))
    steps = {timing.feature.removeprefix("flock.writer ") for timing in timings}
    assert steps == {"start", "load", "encode", "prompt", "generate"}
    assert all(timing.amount for timing in timings if timing.unit)
