"""Setting a clone up on other PCs than the one that runs the tests."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_a_clone_made_by_git_for_windows_has_the_same_bytes(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    names = ["run.sh", ".ci/lint", "host/espflock/demo/ship-log/train.txt", "host/espflock/demo/fables.bin"]
    git = ["git", "-c", "core.autocrlf=true"]
    subprocess.run([*git, "checkout-index", f"--prefix={tmp_path}/", *names], cwd=ROOT, check=True)
    for name in names:
        assert (tmp_path / name).read_bytes() == subprocess.check_output([*git, "show", f":{name}"], cwd=ROOT)


def test_pip_is_told_to_take_an_older_wheel_before_newer_source(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    (tmp_path / "pyproject.toml").touch()
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    (programs / "activate").write_text(str(programs.resolve()))
    (programs / "python").write_text('#!/bin/sh\necho "$@"')
    (programs / "python").chmod(0o755)
    said = subprocess.check_output(
        ["bash", "-c", "source .ci/venv.sh; use_venv run"], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
    )
    [install] = [line for line in said.splitlines() if "pip install" in line]
    assert "--prefer-binary" in install.split()


@pytest.mark.parametrize(
    ("system", "machine", "wanted"),
    [("darwin", "x86_64", False), ("darwin", "arm64", True), ("linux", "x86_64", True)],
)
def test_only_an_intel_mac_develops_without_flower(system, machine, wanted):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    [marker] = [each.marker for each in map(Requirement, extras["dev"]) if each.name == "flwr"]
    assert (not marker or marker.evaluate({"sys_platform": system, "platform_machine": machine})) == wanted
