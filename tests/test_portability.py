"""Real boards and --reference need nothing that only Unix has. `.ci/lint` also types the code for Windows."""

import ast
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import espflock
from espflock.demo import SHIP_LOG
from tests import without_unix
from tests.rig import MODEL, boards_with, reference_tokens

PACKAGE = Path(espflock.__file__).parent
PORTABLE = [
    file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in ("sim", "bench")
]
UNIX_NAMES = {
    f"{module.__name__}.{name}" for module, names in without_unix.NAMES.items() for name in names.split()
}


def unix_only(source):
    """Those uses that stand outside a test of `sys.platform`."""

    def uses(node):
        if isinstance(node, ast.If | ast.IfExp) and "sys.platform" in ast.unparse(node.test):
            return
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield from {ast.unparse(node)} & UNIX_NAMES
        for child in ast.iter_child_nodes(node):
            yield from uses(child)

    names = uses(ast.parse(source))
    return [name for name in names if name in UNIX_NAMES or name.partition(".")[0] in without_unix.MODULES]


def test_no_module_names_what_only_unix_has():
    assert unix_only("import pwd\nfrom os import fork\ndef f(): signal.SIGKILL") == [
        "pwd",
        "os.fork",
        "signal.SIGKILL",
    ]
    found = {file.name: unix_only(file.read_text("utf-8")) for file in PORTABLE}
    assert "console.py" in found
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.fixture
def start(tmp_path):
    """Its pipes take only a western Windows's code page, and a file opened with no encoding warns."""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "ESPFLOCK_HOME": str(tmp_path)}
    strict = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning", "-P"]
    return lambda *arguments: subprocess.Popen(
        [sys.executable, *strict, without_unix.__file__, *map(str, arguments)],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="cp1252",
    )


@pytest.fixture
def run(start):
    def finished(*arguments):
        with start(*arguments) as process:
            out, err = process.communicate(timeout=60)
        assert process.returncode == 0, err
        assert str(PACKAGE) not in err  # where a warning came from
        return out

    return finished


def test_every_module_imports_but_the_simulators(run):
    names = [".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts) for file in PORTABLE]
    if not importlib.util.find_spec("flwr"):
        names = [name for name in names if "flower" not in name]
    imports = "".join(f"import {name}\n" for name in names if not name.endswith("__"))
    out = run("-c", f"{imports}try: import espflock.sim.port\nexcept ImportError as error: print(error.name)")
    assert out == "tty\n"


def test_the_reference_trains_and_prints_any_text(run, tmp_path):
    (tmp_path / "日誌.txt").write_bytes(SHIP_LOG.read_bytes())
    assert "Before: \\u65e5 é" in run(
        "train", MODEL, "日誌.txt", "--tokens", 64, "--reference", "--prompt", "日 é"
    )
    assert "\\u65e5\\u8a8c.txt" in run("runs")


def test_commands_work_on_ports(run, start):
    with boards_with("2xesp32") as boards:
        port = ("--port", boards.ports[0])
        written = run("generate", MODEL, "Once upon", "--tokens", 30, "--json", *port)
        assert json.loads(written)["tokens"] == reference_tokens()
        assert "alive" in run("monitor", "--seconds", 0.5, "--log", "log", *port)
        with start("train", MODEL, SHIP_LOG, "--tokens", 10**6, *port) as training:
            try:
                assert "Training\n" in training.stderr
            finally:
                training.send_signal(signal.SIGINT)
            assert training.wait(10) == 130
