import click
import pytest

from espflock import cli


def options_of(command, path=()):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            yield path, option
    for name, inner in getattr(command, "commands", {}).items():
        yield from options_of(inner, (*path, name))


def test_no_command_drops_one_of_two_values(espflock):
    found = list(options_of(cli.espflock))
    assert len(found) > 100
    for path, option in found:
        values = ["1"] * option.nargs
        outcome = espflock(*path, option.opts[0], *values, option.opts[-1], *values)
        assert outcome.code == 2 and f"{max(option.opts, key=len)} is given 2 times" in outcome.err


@pytest.mark.parametrize("twice", [["--adapter=a", "--adapter", "b"], ["--samples", "--no-samples"]])
def test_however_it_is_spelled(espflock, twice):
    outcome = espflock("generate", "fables-mini", "--reference", *twice)
    assert outcome.code == 2 and "Keep one" in outcome.err and "espflock generate" in outcome.err


def test_a_repeated_flag_and_prompts_that_look_like_options_are_fine(espflock):
    options = ["--reference", "--json", "--json", "--tokens", 1]
    assert (
        len(espflock("generate", "fables-mini", *options, "--", "--tokens", "--tokens").json["streams"]) == 2
    )
