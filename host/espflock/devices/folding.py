"""Finds the names that a board can do without, since each takes heap for good.

flockcore's named numbers are replaced by their values, which MicroPython does only for a module's private
constants. Its functions that read a field are written out too, since calling one takes longer than what it
does. A parameter needs no name unless a call passes it by keyword.
"""

import ast
import re
import symtable
from collections.abc import Mapping
from pathlib import Path

import flockcore

Numbers = Mapping[str, Mapping[str, int]]  # by module, and then by name

_WRITTEN_OUT = {"frames": ("field", "type_of", "sequence_of"), "messages": ("word",)}
_READERS = {
    (f"flockcore.{module}", function.name): function
    for module, names in _WRITTEN_OUT.items()
    for function in ast.parse(Path(flockcore.__file__).with_name(module + ".py").read_text("utf-8")).body
    if isinstance(function, ast.FunctionDef) and function.name in names
}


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
    readers: dict[str, ast.FunctionDef] = {}  # likewise
    for node in imports:
        for alias in node.names:
            for (owner, name), function in _READERS.items():
                if (owner, name) == (node.module, alias.name):
                    readers[name] = function
                elif owner == f"{node.module}.{alias.name}":
                    readers[f"{alias.name}.{name}"] = function
            values |= {k: v for k, v in numbers.get(node.module or "", {}).items() if k == alias.name}
            values |= {
                f"{alias.name}.{k}": v for k, v in numbers.get(f"{node.module}.{alias.name}", {}).items()
            }
    edits: dict[ast.stmt | ast.expr, str] = {}
    used, waiting = set[str](), list[ast.AST](tree.body)
    while waiting:
        match each := waiting.pop():
            case ast.Assign([ast.Name(name)]) if name in values:
                edits[each] = ""
            case ast.FunctionDef(name) if (module, name) in _READERS and module == "flockcore.frames":
                edits[each] = ""  # so every call of it must be plain
            case ast.Call(called, arguments) if ast.unparse(called) in readers and _are_plain(arguments):
                edits[each] = _written_out(readers[ast.unparse(called)], arguments, values, used)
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


def _are_plain(arguments: list[ast.expr]) -> bool:
    """Whether they may be evaluated more than once, at no cost."""
    return all(re.fullmatch(r"[\w. +]+", ast.unparse(argument)) for argument in arguments)


def _written_out(
    function: ast.FunctionDef, arguments: list[ast.expr], values: Mapping[str, int], used: set[str]
) -> str:
    """What it returns for these arguments. Their names join `used`."""
    result = function.body[-1]
    assert isinstance(result, ast.Return) and result.value
    texts = (f"({_replaced(ast.unparse(argument), values)})" for argument in arguments)
    given = {parameter.arg: text for parameter, text in zip(function.args.args, texts, strict=True)}
    used.update(re.findall(r"\w+", " ".join(given.values())))
    return f"({_replaced(ast.unparse(result.value), given)})"


def _replaced(text: str, values: Mapping[str, object]) -> str:
    return re.sub(r"[\w.]+", lambda name: str(values.get(name[0], name[0])), text)


def _edited(source: str, edits: Mapping[ast.stmt | ast.expr, str]) -> str:
    lines = source.encode().split(b"\n")  # columns count bytes
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, end = node.lineno - 1, node.end_lineno or node.lineno
        before, after = lines[first][: node.col_offset], lines[end - 1][node.end_col_offset :]
        lines[first:end] = [before + edits[node].encode() + after]
    return b"\n".join(lines).decode()
