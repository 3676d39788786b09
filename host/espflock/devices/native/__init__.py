"""The native and vector tiers: machine code for the kernels, generated on the PC."""

import ast
import functools

from espflock.devices.folding import numbers_in
from espflock.devices.native import mpyfile, viper
from espflock.devices.native.function import Function
from espflock.devices.native.products import GENERATORS
from espflock.devices.native.rv32_function import RV32Function
from espflock.devices.native.vector_function import VectorFunction
from espflock.devices.native.xtensa_function import XtensaFunction

# By architecture and tier.
FUNCTIONS: dict[str, dict[str, type[Function]]] = {
    "xtensawin": {"native": XtensaFunction, "vector": VectorFunction},
    "rv32imc": {"native": RV32Function},
}


def viper_definitions(source: bytes) -> list[ast.FunctionDef]:
    """In source order. A `.mpy` file keeps that order, but no name beside the code."""
    functions = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and "micropython.viper" in map(ast.unparse, node.decorator_list)
    ]
    return sorted(functions, key=lambda function: function.lineno)


@functools.cache
def native_module(source: bytes, mpy: bytes, architecture: str, tier: str) -> bytes:
    """`mpy`, which mpy-cross made of `source`, with our code in place of each viper function's."""
    constants = mpyfile.read_module(mpy).constants
    codes = []
    for definition in viper_definitions(source):
        types = [ast.unparse(argument.annotation or argument) for argument in definition.args.args]
        table_index = constants.index(mpyfile.Opaque.FUNCTION_TABLE)
        function = FUNCTIONS[architecture][tier](types, definition.returns is not None, table_index)
        if definition.name in GENERATORS:
            GENERATORS[definition.name](function)
        else:
            viper.translate(definition, function, numbers_in(source.decode()))
        codes.append(function.machine_code())
    return mpyfile.splice(mpy, codes)
