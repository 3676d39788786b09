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


@pytest.mark.parametrize("page", sorted(DOCS.glob("internals/*.md")), ids=lambda page: page.stem)
def test_every_module_and_folder_of_the_internals_exists(page):
    """These pages give the end of a path where its beginning is clear."""
    paths = [
        path.as_posix() + "/" * path.is_dir() for folder in SOURCE for path in (ROOT / folder).glob("**/*")
    ] + [f"/{folder}/" for folder in (*SOURCE, "docs")]
    named = set(re.findall(r"`(\w[\w./-]*(?:\.py|/))`", page.read_text("utf-8"))) - {"boot.py"}
    assert [name for name in sorted(named) if not any(path.endswith(f"/{name}") for path in paths)] == []
