"""Finds the names that a board can do without, since each takes heap for good.

flockcore's named numbers are replaced by their values, which MicroPython does only for a module's private
constants. A parameter needs no name unless a call passes it by keyword.
"""

import ast
import re
import symtable
from collections.abc import Mapping

Numbers = Mapping[str, Mapping[str, int]]  # by module, and then by name


def numbers_in(source: str) -> dict[str, int]:
    """Of `NAME = 3` and `NAME = const(3)`."""
    found = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("const"), [value]) | value) if name.isupper():
                if re.fullmatch(r"-?\d+", text := ast.unparse(value)):
                    found[name] = int(text)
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


def keywords_in(source: str) -> set[str]:
    return {node.arg for node in ast.walk(ast.parse(source)) if isinstance(node, ast.keyword) and node.arg}


def only_parameters(source: str) -> set[str]:
    """The names that the compiled module has for nothing else."""
    parameters, others, scopes = set(), set(), [symtable.symtable(source, "", "exec")]
    while scopes:
        scopes += (scope := scopes.pop()).get_children()
        for each in scope.get_symbols():
            if each.is_parameter():
                parameters.add(each.get_name())
            elif scope.get_type() != "function" or each.is_global():
                others.add(each.get_name())
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.arg | ast.Name):  # attributes, imports, functions and strings
            others |= {value for _, value in ast.iter_fields(node) if isinstance(value, str)}
    return parameters - others


def _edited(source: str, edits: Mapping[ast.stmt | ast.expr, str]) -> str:
    lines = source.encode().split(b"\n")  # columns count bytes
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, end = node.lineno - 1, node.end_lineno or node.lineno
        before, after = lines[first][: node.col_offset], lines[end - 1][node.end_col_offset :]
        lines[first:end] = [before + edits[node].encode() + after]
    return b"\n".join(lines).decode()
