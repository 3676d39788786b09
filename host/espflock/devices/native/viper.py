"""Translates a viper function's source, so that one text serves both tiers.

It takes the part of viper that the kernels use, with a board's 32-bit words, and refuses the rest.
"""

import ast
import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from espflock.devices.native.function import ELEMENT_BYTES, Function, Operand, Test, Value
from espflock.devices.native.vector_function import LANES, VectorFunction
from espflock.devices.native.vector_loops import LOOPS

_SYMBOLS: dict[type[ast.operator], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
}  # fmt: skip
# Each comparison's relation, and whether its sides change places.
_RELATIONS: dict[type[ast.cmpop], tuple[str, bool]] = {
    ast.Eq: ("==", False), ast.NotEq: ("!=", False),
    ast.Lt: ("<", False), ast.Gt: ("<", True), ast.GtE: (">=", False), ast.LtE: (">=", True),
}  # fmt: skip
_CASTS = ("int", "uint", "ptr8", "ptr16", "ptr32")


def translate(definition: ast.FunctionDef, function: Function, numbers: Mapping[str, int]) -> None:
    """`numbers` are the module's constants."""
    _Translator(definition, function, {**numbers, "_RAW": 1}).run(definition.body)


def _refusal(node: ast.stmt | ast.expr) -> NotImplementedError:
    return NotImplementedError(f"line {node.lineno}: the native tier cannot translate {ast.unparse(node)!r}")


def _nodes(statements: Iterable[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _assigned(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = _nodes(statements)
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


class _Translator:
    def __init__(self, definition: ast.FunctionDef, function: Function, numbers: Mapping[str, int]) -> None:
        self.numbers = numbers
        names = [argument.arg for argument in definition.args.args]
        self.f = function
        self.variables = defaultdict(
            lambda: Value(function, variable=True), zip(names, function.parameters, strict=True)
        )
        self.types = dict(zip(names, function.types, strict=True))
        self.constants: dict[str, int] = {}  # The variables whose value is known at this point.

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant(str())):
                    pass
                case ast.Assign([target], value):
                    self.assign(target, value)
                case ast.AugAssign(target, operator, value):
                    self.assign(target, ast.copy_location(ast.BinOp(target, operator, value), statement))
                case ast.If(ast.Name(name), body, others) if name in self.constants | dict(self.numbers):
                    self.run(body if self.value(statement.test) else others)
                case ast.If(test, body, []):
                    self.conditional(test, body)
                case ast.If(test, body, others):
                    for branch, steps in ((self.f.when(self.test(test)), body), (self.f.otherwise(), others)):
                        with branch:
                            self.run(steps)
                        self.forget(steps)
                case ast.While(test, body, []):
                    self.loop(test, body)
                case ast.Return(ast.expr() as value):
                    self.f.leave(self.value(value))
                case _:
                    raise _refusal(statement)

    def assign(self, target: ast.expr, source: ast.expr) -> None:
        value = self.value(source)
        match target:
            case ast.Name(name):
                self.types.setdefault(name, self.type_of(source))
                self.variables[name].set(value)
                self.constants.pop(name, None)
                if isinstance(value, int):
                    self.constants[name] = value
            case ast.Subscript(pointer, index) if self.type_of(pointer) in ELEMENT_BYTES:
                self.f.store(
                    self.type_of(pointer), self.f.held(self.value(pointer)), self.value(index), value
                )
            case _:
                raise _refusal(target)

    def conditional(self, condition: ast.expr, body: Sequence[ast.stmt]) -> None:
        test = self.test(condition)
        match body:
            case [ast.Assign([ast.Name(name)], ast.Name() | ast.Constant() as bound)] if test.relation == "<":
                sides = self.variables[name], self.value(bound)
                if (test.left, test.right) in (sides, sides[::-1]):
                    self.f.limit(*sides, above=test.right is sides[0])
                    return
        with self.f.when(test):
            self.run(body)
        self.forget(body)

    def loop(self, condition: ast.expr, body: Sequence[ast.stmt]) -> None:
        f = self.f
        self.forget(body)
        match condition, body:
            case (
                ast.Compare(ast.Name(name), [ast.Gt()], [ast.Constant(0)]),
                [ast.AugAssign(ast.Name(left), ast.Add(), ast.Name(right)),
                 ast.AugAssign(ast.Name(counter), ast.Sub(), ast.Constant(1))],
            ) if name == left == right != counter and self.types[name] == "int":  # fmt: skip
                return f.shift_to_top(self.variables[name], self.variables[counter])
            case (
                ast.Name(name),
                [ast.AugAssign(ast.Name(left), ast.RShift(), ast.Constant(1)),
                 ast.AugAssign(ast.Name(counter), ast.Add(), ast.Constant(1))],
            ) if name == left != counter:  # fmt: skip
                return f.shift_out(self.variables[name], self.variables[counter])
            case ast.Name(name), [ast.AugAssign(ast.Name(counter), ast.Sub(), ast.Constant(1)), *rest]:
                plain = not any(isinstance(node, ast.While | ast.Return) for node in _nodes(rest))
                if plain and name == counter and name not in _assigned(rest):
                    return self.count_down(name, body)
        self.vector_part(body)
        with f.loop(lambda: self.test(condition)):
            self.run(body)
        self.forget(body)

    def count_down(self, name: str, body: Sequence[ast.stmt]) -> None:
        """If the counter is only ever an index, a cursor moves down each buffer in its place."""
        f, counter, steps = self.f, self.variables[name], copy.deepcopy(list(body[1:]))
        trips = f.variable(counter)
        self.vector_part(body, trips)
        buffers, changing = {}, _assigned(steps)
        for node in _nodes(steps):
            match node:
                case ast.Subscript(ast.Name(buffer) as pointer, ast.Name(index)) if (
                    index == name and buffer not in changing and self.type_of(pointer) in ELEMENT_BYTES
                ):
                    pointer.id, node.slice = f"in {buffer}", ast.Constant(0)
                    buffers[pointer.id] = buffer
        if not buffers or any(isinstance(node, ast.Name) and node.id == name for node in _nodes(steps)):
            buffers, steps = {}, list(body)
        moves, test = [], Test(counter, "!=", 0)
        for cursor, buffer in buffers.items():
            start, size = self.variables[buffer], ELEMENT_BYTES[self.types[buffer]]
            self.types[cursor] = self.types[buffer]
            self.variables[cursor] = moving = f.variable(f.element(start, counter, size))
            moves.append((moving, size))
            test = Test(moving, "!=", start)
        with f.loop(lambda: test, trips):
            for moving, size in moves:
                moving.set(moving - size)
            self.run(steps)
        counter.set(0)
        self.forget(body)

    def vector_part(self, body: Sequence[ast.stmt], trips: Value | None = None) -> None:
        """Lets the vector unit begin the loop, if it can. That lowers the `trips`."""
        f, part = self.f, LOOPS.get(ast.unparse(body[-1]))
        if not (part and isinstance(f, VectorFunction)):
            return
        wanted = {
            name: self.variables[name] for name in inspect.signature(part).parameters if name in self.types
        }
        if not trips:
            return part(f, **wanted)
        with f.when(Test(trips, ">=", LANES)):
            part(f, trips, **wanted)

    def forget(self, body: Sequence[ast.stmt]) -> None:
        for name in _assigned(body):
            self.constants.pop(name, None)

    def test(self, node: ast.expr) -> Test:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.test(operand).opposite()
            case ast.BinOp(left, ast.BitXor(), right):
                return Test(self.value(left), "!=", self.value(right))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _RELATIONS:
                relation, swapped = _RELATIONS[type(comparison)]
                relation += "u" * (relation in ("<", ">=") and self.type_of(left) == "uint")
                left, right = (right, left) if swapped else (left, right)
                return Test(self.value(left), relation, self.value(right))
        return Test(self.value(node), "!=", 0)

    def type_of(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name) if name in self.types:
                return self.types[name]
            case ast.Call(ast.Name(cast)):
                return cast
            case ast.BinOp(left):
                return self.type_of(left)
        return "int"

    def value(self, node: ast.expr) -> Operand:
        f = self.f
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in self.types:
                return self.constants.get(name, self.variables[name])
            case ast.Name(name) if name in self.numbers:
                return self.numbers[name]
            case ast.Call(ast.Name("call_raw"), arguments, []):
                return f.call_raw(*(f.held(self.value(each)) for each in arguments))
            case ast.Call(ast.Name(cast), [argument], []) if cast in _CASTS:
                return self.value(argument)
            case ast.UnaryOp(ast.USub(), operand):
                return f.binary("*", self.value(operand), -1)
            case ast.BinOp(
                ast.BinOp(ast.Subscript(pointer, index), ast.BitXor(), ast.Constant(32768)),
                ast.Sub(),
                ast.Constant(32768),
            ) if self.type_of(pointer) == "ptr16":  # Viper's way to load a signed number.
                return f.load("signed16", f.held(self.value(pointer)), self.value(index))
            case ast.BinOp(left, ast.Mult(), ast.Name(name) as right) if (
                ast.unparse(left) == f"{name} >> 31 | 1" and self.type_of(right) == "int"
            ):
                return f.absolute(f.held(self.value(right)))
            case ast.Subscript(pointer, index) if self.type_of(pointer) in ELEMENT_BYTES:
                return f.load(self.type_of(pointer), f.held(self.value(pointer)), self.value(index))
            case ast.BinOp(left, operator, right) if type(operator) in _SYMBOLS:
                symbol = _SYMBOLS[type(operator)]
                symbol += "u" * (symbol == ">>" and self.type_of(left) == "uint")
                return f.binary(symbol, self.value(left), self.value(right))
        raise _refusal(node)
