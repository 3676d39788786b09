"""The reference and the internals, against the code. tests/guides has the guides, and every link."""

import re
import runpy
from pathlib import Path

import pytest

from espflock.cli.help import HELP

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SOURCE = ("firmware", "shared", "host", "boards", "examples", "scripts", "tests", ".ci")


def test_the_python_page_runs_as_written(tmp_path, monkeypatch, capsys):
    without_boards = (DOCS / "reference" / "python.md").read_text("utf-8").split("### Rehearsing")[0]
    monkeypatch.chdir(tmp_path)
    names = {}
    for program in re.findall(r"```python\n(.*?)```", without_boards, re.DOTALL):
        exec(program, names)
    assert names["run"]["loss_after"] < names["run"]["loss_before"]
    assert Path("my-adapter", "adapter_model.safetensors").is_file()
    assert "'seed': [0, 1]" in capsys.readouterr().out
    assert Path("second.html").is_file()
    assert names["training"].targets > names["held_out"].targets > 0


def test_the_options_tables_are_those_of_the_commands():
    script = runpy.run_path(str(ROOT / "scripts" / "option_tables.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["filled"](page), "Run: python scripts/option_tables.py"


def test_every_command_has_its_table():
    page = (DOCS / "reference" / "commands.md").read_text("utf-8")
    assert {*re.findall("<!-- options: (.*) -->", page)} == HELP.keys() - {"", "bench"} | {"shared"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_source_path_exists(page):
    text = page.read_text("utf-8")
    from_the_root = re.findall(rf"(?<![\w./-])(?:{'|'.join(SOURCE)})/[\w./-]*", text)
    assert [path for path in from_the_root if not (ROOT / path.rstrip(".")).exists()] == []


def test_every_path_in_the_architecture_exists():
    """That page begins most paths at a package."""
    starts = (ROOT, ROOT / "host" / "espflock", ROOT / "firmware", ROOT / "shared")
    text = (DOCS / "internals" / "architecture.md").read_text("utf-8")
    named = sorted(set(re.findall(r"`(\w[\w./-]*(?:\.py|/))`", text)))
    assert len(named) > 100
    assert [name for name in named if not any((start / name).exists() for start in starts)] == []


def test_the_generator_has_the_files_that_numerics_lists():
    named = re.findall(r"`(\w+\.py)`", (DOCS / "internals" / "numerics.md").read_text("utf-8"))
    assert named
    assert [name for name in named if not (ROOT / "host/espflock/devices/native" / name).exists()] == []
