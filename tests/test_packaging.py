import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLACES_IN_WHEEL = {
    "host/espflock": "espflock",
    "shared/flockcore": "flockcore",
    "firmware": "espflock/firmware",
    "boards": "espflock/boards",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def packaged(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


def test_wheel_holds_every_source_file_and_no_other(packaged):
    assert packaged == {
        f"{place}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, place in PLACES_IN_WHEEL.items()
        for file in (ROOT / folder).rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    }


@pytest.mark.parametrize(
    "pattern",
    [
        "espflock/firmware/main.py",
        "espflock/firmware/flock/__init__.py",
        "espflock/boards/esp32-s3.toml",
        "flockcore/__init__.py",
        "espflock/demo/fables.bin",
        "espflock/demo/commands/train.csv",
        "espflock/demo/ship-log/train.txt",
    ],
)
def test_wheel_holds_what_the_demo_needs(packaged, pattern):
    assert any(Path(name).match(pattern) for name in packaged)


def test_wheel_holds_no_data_but_the_profiles_the_demo_and_the_reports_templates(packaged):
    data = {name for name in packaged if not name.endswith((".py", ".c"))}
    folders = ("espflock/boards/", "espflock/demo/", "espflock/runs/templates/")
    assert not {name for name in data if not name.startswith(folders)}


@pytest.mark.long
@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_demo_learns_when_installed_outside_the_checkout(origin, request, tmp_path):
    programs = tmp_path / "venv" / "bin"
    uv = (sys.executable, "-m", "uv")
    run(*uv, "venv", "--python", sys.executable, programs.parent, cwd=tmp_path)
    run(*uv, "pip", "install", "--python", programs / "python", request.getfixturevalue(origin), cwd=tmp_path)
    # As for a new user: no interpreter is named, and the cache is empty.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ESPFLOCK_", "PYTHON"))}
    environment["ESPFLOCK_HOME"] = str(tmp_path / "home")

    output = run(programs / "espflock", "demo", "--tokens", "256", "--json", cwd=tmp_path, env=environment)

    result = json.loads(output)
    assert result["loss_after"] < result["loss_before"]
