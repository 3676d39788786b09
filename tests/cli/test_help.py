import shlex

import click
import pytest

from espflock.cli import espflock, main
from espflock.cli.help import HELP, SHARED


def walk(command, parent=None):
    context = click.Context(command, parent, command.name, **command.context_settings)
    yield context
    for inner in getattr(command, "commands", {}).values():
        yield from walk(inner, context)


def path_of(context):
    return f"{path_of(context.parent)} {context.info_name}".strip() if context.parent else ""


CONTEXTS = {path_of(context): context for context in walk(espflock)}


def test_there_is_help_for_exactly_the_commands():
    assert HELP.keys() == CONTEXTS.keys()


@pytest.mark.parametrize("path", CONTEXTS)
def test_every_option_is_in_exactly_one_group(path):
    context = CONTEXTS[path]
    options = [each for each in context.command.get_params(context) if isinstance(each, click.Option)]
    wanted = [max(option.opts, key=len) for option in options] + [*getattr(context.command, "commands", ())]
    own = " ".join(HELP[path].groups.values()).split()
    shared = [name for name in " ".join(SHARED.values()).split() if name in wanted and name not in own]
    assert sorted(own + shared) == sorted(wanted)


@pytest.mark.parametrize("path", CONTEXTS)
def test_every_example_parses(path):
    for example in HELP[path].examples:
        words = [word for word in shlex.split(example) if word != "--help"]
        assert example.startswith(path)
        command = espflock
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


@pytest.mark.parametrize("path", CONTEXTS)
def test_help_fits_80_columns_and_ends_with_an_example(path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main([*path.split(), "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert [line for line in lines if line.endswith(":") and line[0] != " "][:-1] == [
        f"{title}:" for title, _ in CONTEXTS[path].command.groups(CONTEXTS[path])
    ]
    assert lines[-1] == f"  espflock {HELP[path].examples[-1]}"
