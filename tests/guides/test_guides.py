"""The README and the guides, followed from top to bottom. ESPFLOCK_TEST_FULL=1 runs them as typed."""

import contextlib
import importlib
import itertools
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import click
import pytest
from mpremote.main import _BUILTIN_COMMAND_EXPANSIONS as MPREMOTE_SHORTCUTS
from mpremote.main import _COMMANDS as MPREMOTE_COMMANDS

from espflock.cli import espflock
from tests.guides.pages import FENCED, PAGES, Block, blocks_of
from tests.guides.terminal import Agreeing, Terminal

pytest_plugins = ["tests.desk"]

AS_TYPED = bool(os.environ.get("ESPFLOCK_TEST_FULL"))
# No option shortens the tuning of `demo sensors`, of a deployed board, or of its copies in rounds.
LENGTHS_OF_TUNING = (
    "defaults.LOCAL_BATCHES",
    "models.classifier.deployed.BATCHES",
    "modes.federated.boards.BATCHES",
)
NOT_RUN = [block for page in PAGES for block in blocks_of(page) if "not run" in block.markers]


def without(arguments, *options):
    """Each of the options takes a value."""
    return [
        word for before, word in itertools.pairwise(["", *arguments]) if not {before, word} & set(options)
    ]


def shrunk(arguments):
    """The same command with less work: the reference for boards that add nothing, and short training."""
    command, given = arguments[0], set(arguments)
    if command == "demo" or ("--sim" in given and "--faults" not in given):
        arguments = [*without(arguments, "--sim"), "--reference"]
    if command == "train" or "--adapter" in given:
        arguments = ["fables-mini" if word == "fables" else word for word in arguments]
    if command == "generate" and not {"--mode", "--reference"} & set(arguments):
        return [*arguments, "--mode=pipeline"]  # or a table of guesses is built, to weigh speculative mode
    if command == "pretrain":
        return [*arguments, "--folds=0"]
    if command not in ("train", "demo") or given & {"--resume", "--replay"}:
        return arguments
    arguments = without(arguments, "--tokens", "--epochs")
    if "local" in given:
        return [*arguments, "--epochs=1"]
    if given & {"federated", "sensors"} or any(word.endswith(".safetensors") for word in given):
        return [*arguments, "--rounds=1", "--anchor=2"]
    return [
        *arguments,
        "--tokens=64",
        "--context=32",
        *(["--model=fables-mini"] if command == "demo" else []),
    ]


def check_output(block, terminal):
    deadline = time.monotonic() + (120 if terminal.console else 0)  # a board prints in its own time
    while line := block.missing_from(terminal.printed()):
        assert time.monotonic() < deadline, f"{block.place}: `{line}` is not in:\n{terminal.printed()}"
        time.sleep(0.1)


def follow(block, terminal):
    if block.language == "text":
        if AS_TYPED or "full size only" not in block.markers:
            check_output(block, terminal)
        return
    if boards := block.markers.get("plugged in"):
        terminal.plug_in(boards)
    terminal.clear()
    if name := block.markers.get("saved as"):
        Path(name).write_text(block.text)
    elif "typed into espflock sim" in block.markers:
        terminal.type_into_sim(block.text)
    elif block.language == "python":
        exec(compile(block.text, block.place, "exec"), {})
    elif block.language == "sh":
        for line in block.commands:
            terminal.run(line)
    else:
        assert block.language == "" and "espflock" not in block.text, f"{block.place} is no drawing"


@pytest.mark.long
@pytest.mark.timeout(3600 if AS_TYPED else 600)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_reader_can_follow(page, desk, capfd, monkeypatch):
    monkeypatch.setattr("sys.stdin", Agreeing())
    for name in () if AS_TYPED else LENGTHS_OF_TUNING:
        monkeypatch.setattr(f"espflock.{name}", 8)
    with contextlib.ExitStack() as cleanup:
        terminal = Terminal(desk, capfd, cleanup, list if AS_TYPED else shrunk)
        for block in blocks_of(page):
            if "not run" not in block.markers:
                follow(block, terminal)


def parse(program, *arguments):
    """With the program's own parser, where that is installed with espflock."""
    if program in ("espflock", "./run.sh"):
        command, *rest = arguments
        if command not in options_of(espflock):
            espflock.commands[command].make_context(command, rest)
    elif program == "mpremote":
        for command, *rest in (arguments[:2], arguments[2:]):
            command, *rest = MPREMOTE_SHORTCUTS.get(command, command).split() + rest
            MPREMOTE_COMMANDS[command][1]().parse_args(rest)
    elif program == "flwr":
        app = pytest.importorskip("flwr.cli.app").app
        command = importlib.import_module("typer.main").get_command(app).commands[arguments[0]]
        command.make_context(arguments[0], list(arguments[1:]))
    elif role := re.fullmatch("flower-(.*)", program):
        module = pytest.importorskip(f"flwr.{role[1]}.cli.flower_{role[1]}")
        getattr(module, f"_parse_args_run_{role[1]}")().parse_args(arguments)


def test_the_few_blocks_that_cannot_run_say_why_and_parse():
    assert len(NOT_RUN) <= 7
    for block in NOT_RUN:
        assert block.markers["not run"], block.place
        if block.language == "python":
            compile(block.text, block.place, "exec")
            continue
        subprocess.run(["bash", "-nc", block.text], check=True)
        for line in block.commands:
            parse(*shlex.split(line.partition(" > ")[0], comments=True))


def options_of(command):
    parameters = command.get_params(click.Context(command))
    return {name for each in parameters for name in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_options_in_sentences_exist(page):
    options = {name: options_of(command) for name, command in espflock.commands.items()}
    of_flower = {"--node-config", "--run-config", "--enable-supernode-auth"}
    for code in re.findall("`([^`]+)`", FENCED.sub("", page.read_text("utf-8"))):
        first, *rest = code.removeprefix("espflock ").removeprefix("./run.sh ").split()
        named = {word for word in (first, *rest) if word.startswith("--")}
        if first in options or code.startswith("espflock "):
            assert named <= options[first], code
        elif first.startswith("--"):
            assert named <= of_flower.union(*options.values()), code


@pytest.mark.parametrize(
    ("printed", "missing"),
    [
        ("one  1\nother\nfits 9.5 kB, so go", None),
        ("fits 2 kB, so\none 1", "fits #, ..."),
        ("one 2", "one 1"),
    ],
)
def test_stated_output_must_come_in_its_order(printed, missing):
    assert Block("", "text", "one 1\n...\nfits 7 kB, ...\n", {}).missing_from(printed) == missing
