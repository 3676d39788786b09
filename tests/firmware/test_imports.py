"""How the firmware's files depend on one another."""

import ast
import graphlib

import pytest

from espflock.devices.firmware import module_name, sources

FILES = {module_name(path): file for path, file in sources().items()}


def named_in(source):
    """Modules that are imported anywhere, also for types, or named in text, as `borrow` takes them."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in FILES else node.module
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def order_of(texts):
    """Raises CycleError. The package `flock` is left out: it holds `borrow`, and also starts the rest."""
    graph = {name: set(named_in(text)) & texts.keys() - {name, "flock"} for name, text in texts.items()}
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_no_files_import_each_other_in_a_circle():
    order = order_of({name: file.read_text("utf-8") for name, file in FILES.items()})
    assert order.index("flock.node") < order.index("flock.calls") < order.index("flock.start")


@pytest.mark.parametrize(
    "line",
    ["import flock.calls", "if False:\n from flock import calls", "borrow('flock.calls')"],
)
def test_each_way_of_importing_counts(line):
    with pytest.raises(graphlib.CycleError):
        order_of({"flock.calls": "from flock.node import Node", "flock.node": line})
