"""Replaces flockcore's named numbers by their values, before the firmware is compiled.

MicroPython does so only for a module's private constants. Any other takes heap for good: for its name, and
in each module that imports it.
"""

import ast
from collections.abc import Mapping

Numbers = Mapping[str, Mapping[str, int]]  # by module, and then by name


def numbers_in(source: str) -> dict[str, int]:
    """Of `NAME = 3` and `NAME = const(3)`."""
    found = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(
                [ast.Name(name)],
                ast.Constant(int(value)) | ast.Call(ast.Name("const"), [ast.Constant(int(value))]),
            ) if name.isupper():
                found[name] = value
    return found


def folded(module: str, source: str, numbers: Numbers) -> str:
    """It also drops the imports from flockcore that are then unused. The compiler knows `const` itself.

    The rest stays as it is written: in brackets, as `ast.unparse` gives it, a pair of values would allocate.
    """
    tree = ast.parse(source)
    imports = [
        node
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flockcore")
    ]
    values = dict(numbers.get(module, {}))  # by their names here, such as `frames.ACK`
    for node in imports:
        for alias in node.names:
            values |= {k: v for k, v in numbers.get(node.module or "", {}).items() if k == alias.name}
            values |= {
                f"{alias.name}.{k}": v for k, v in numbers.get(f"{node.module}.{alias.name}", {}).items()
            }
    edits: dict[ast.stmt | ast.expr, str] = {}
    used, waiting = set(), list[ast.AST](tree.body)
    while waiting:
        match each := waiting.pop():
            case ast.Assign([ast.Name(name)]) if name in values:
                edits[each] = ""
            case ast.Attribute(ast.Name(package), name) if f"{package}.{name}" in values:
                edits[each] = str(values[f"{package}.{name}"])
            case ast.Name(name) if name in values:
                edits[each] = str(values[name])
            case ast.Name(name):
                used.add(name)
            case _:
                waiting += ast.iter_child_nodes(each)
    for node in imports:
        node.names = [alias for alias in node.names if alias.name in used - {"const"}]
        edits[node] = ast.unparse(node) if node.names else ""
    return _edited(source, edits)


def _edited(source: str, edits: Mapping[ast.stmt | ast.expr, str]) -> str:
    lines = source.encode().split(b"\n")  # columns count bytes
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, end = node.lineno - 1, node.end_lineno or node.lineno
        before, after = lines[first][: node.col_offset], lines[end - 1][node.end_col_offset :]
        lines[first:end] = [before + edits[node].encode() + after]
    return b"\n".join(lines).decode()
