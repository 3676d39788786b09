"""Turns one function of steps into the instructions of `flock.kernels.sequencer`. It refuses the rest."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from espflock.devices.steps.program import Program, Routine, StepsError

_ARITHMETIC: dict[type[ast.operator], str] = {
    ast.Add: "_ADD", ast.Sub: "_SUBTRACT", ast.Mult: "_MULTIPLY", ast.FloorDiv: "_DIVIDE",
    ast.LShift: "_SHIFT_UP", ast.RShift: "_SHIFT_DOWN", ast.BitAnd: "_AND", ast.BitOr: "_OR",
}  # fmt: skip
# Each comparison's operation, whether its sides change places, and the answer by which it holds.
_COMPARISONS: dict[type[ast.cmpop], tuple[str, bool, bool]] = {
    ast.Eq: ("_IF_EQUAL", False, True), ast.Is: ("_IF_EQUAL", False, True),
    ast.NotEq: ("_IF_EQUAL", False, False), ast.IsNot: ("_IF_EQUAL", False, False),
    ast.Lt: ("_IF_LESS", False, True), ast.GtE: ("_IF_LESS", False, False),
    ast.Gt: ("_IF_LESS", True, True), ast.LtE: ("_IF_LESS", True, False),
}  # fmt: skip
_SHORT = {"_MOVE": 6, "_IF_ZERO": 6, "_CALL": 6, "_RETURN": 4}  # bytes
_ELEMENT_BYTES = {"uint8": 1, "int16": 2, "int32": 4}


class Operand(NamedTuple):
    """The word `words[words[base] + offset]`. Word 0 holds 0, so without a base it is a shared word."""

    base: int
    offset: int


_ZERO = Operand(0, 0)
Jumps = list[int]  # where in the code each one's target goes


def compile_routine(program: Program, routine: Routine, code: list[int]) -> None:
    _Compiler(program, routine, code).function()


def _place(offset: int) -> Operand:
    return Operand(offset & 255, offset >> 8)


def _last_name(node: ast.AST) -> str:
    """Two names may hold one record, so fields of one name may be the same word."""
    return (
        node.id if isinstance(node, ast.Name) else "." + node.attr if isinstance(node, ast.Attribute) else ""
    )


class _Compiler:
    def __init__(self, program: Program, routine: Routine, code: list[int]) -> None:
        self.program, self.routine, self.code = program, routine, code
        self.frame = program.frame(routine)
        names = [argument.arg for argument in routine.definition.args.args]
        stored = (each for each in ast.walk(routine.definition) if isinstance(each, ast.Name))
        names += [each.id for each in stored if isinstance(each.ctx, ast.Store) and each.id != "_"]
        self.variables = {
            name: Operand(0, at) for at, name in enumerate(dict.fromkeys(names), self.frame + 1)
        }
        self.size = self.used = 1 + len(self.variables)  # the first word has the way back
        self.result = Operand(0, program.operations["_RESULT"])

    def function(self) -> None:
        self.run(body := self.routine.definition.body)
        if not isinstance(body[-1], ast.Return):
            self.emit("_RETURN", self.frame)
        self.program.frame_sizes[self.routine] = self.size

    def refusal(self, node: ast.stmt | ast.expr) -> StepsError:
        return StepsError(f"{self.routine.module}, line {node.lineno}: steps cannot do {ast.unparse(node)!r}")

    # Instructions and words

    def emit(
        self, operation: str, small: int = 0, a: Operand = _ZERO, target: Operand = _ZERO, b: Operand = _ZERO
    ) -> Operand:
        self.code += [self.program.operations[operation], small, *a, *target, *b][: _SHORT.get(operation)]
        return target

    def move(self, source: Operand, target: Operand) -> Operand:
        return target if source == target else self.emit("_MOVE", 0, source, target)

    def land(self, jumps: Jumps, offset: int | None = None) -> None:
        for at in jumps:
            self.code[at : at + 2] = _place(len(self.code) if offset is None else offset)

    def jump(
        self, operation: str = "_IF_ZERO", answer: bool = True, a: Operand = _ZERO, b: Operand = _ZERO
    ) -> Jumps:
        at = len(self.code) + 4
        self.emit(operation, answer, a, b=b)
        return [at]

    def temporary(self) -> Operand:
        self.used += 1
        self.size = max(self.size, self.used)
        return Operand(0, self.frame + self.used - 1)

    @contextlib.contextmanager
    def own_temporaries(self) -> Iterator[None]:
        used = self.used
        yield
        self.used = used

    def shared(self, value: int | str) -> Operand:
        if value:
            self.program.values[self.routine.module][value] = None
        return Operand(0, self.program.word(value))

    def within(self, holder: Operand, index: int) -> Operand:
        return Operand(self.move(holder, self.temporary()).offset if holder.base else holder.offset, index)

    # Statements

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with self.own_temporaries():
                self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(ast.Call() as call):
                self.value(call, self.result)
            case ast.Assign([first, *others], value):
                for target, source in [(first, value), *((other, first) for other in others)]:
                    self.assign(target, source)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self.assign(target, value)
            case ast.AugAssign(target, operator, value):
                self.assign(target, ast.copy_location(ast.BinOp(target, operator, value), node))
            case ast.If(test, body, others):
                skips = self.jumps_if(test, False)
                self.run(body)
                ends = self.jump() if others else []
                self.land(skips)
                self.run(others)
                self.land(ends)
            case ast.While(test, body, []):
                ends, top = self.jumps_if(test, False), len(self.code)
                self.run(body)
                self.land(self.jumps_if(test, True), top)
                self.land(ends)
            case ast.For(ast.Name(name), sequence, body, []):
                items, count = self.value(sequence), self.move(_ZERO, self.temporary())
                items = self.move(items, self.temporary()) if items == self.result else items
                entry, top = self.jump(), len(self.code)
                self.run(body)
                self.land(entry)
                self.emit("_NEXT", count.offset, items, self.variables[name], _place(top))
            case ast.Return(value):
                self.emit("_RETURN", self.frame, self.value(value) if value else _ZERO)
            case ast.Assert(test, None):
                holds = self.jumps_if(test, True)
                self.emit("_ITEM")  # of the empty sequence
                self.land(holds)
            case _:
                raise self.refusal(node)

    def assign(self, target: ast.expr, source: ast.expr) -> None:
        match target, source:
            case ast.Tuple(targets), ast.Tuple(sources):
                if any(self.affects(each, sources[index:]) for index, each in enumerate(targets, 1)):
                    values = [self.move(self.value(each), self.temporary()) for each in sources]
                    for each, value in zip(targets, values, strict=True):
                        self.move(value, self.value(each))
                else:
                    for pair in zip(targets, sources, strict=True):
                        self.assign(*pair)
            case ast.Tuple(targets), _:
                base = self.within(self.value(source), 0).base
                for index, each in enumerate(targets, 1):
                    if ast.unparse(each) != "_":
                        self.move(Operand(base, index), self.value(each))
            case ast.Subscript(ast.Call(ast.Name(cast), [buffer]), index), _ if cast in ("int16", "int32"):
                value, holder, at = self.values([source, buffer, index])
                self.emit("_STORE", _ELEMENT_BYTES[cast], holder, value, at)
            case ast.Name() | ast.Attribute(ast.Name()), _:
                place = self.value(target)
                self.move(self.value(source, place), place)
            case _:
                raise self.refusal(target)

    def affects(self, target: ast.expr, sources: Sequence[ast.expr]) -> bool:
        """Whether writing the target early may change their values. A call sees fields, but no variables."""
        parts = [part for each in sources for part in ast.walk(each)]
        is_seen = not isinstance(target, ast.Name) and any(map(self.callee, parts))
        return is_seen or _last_name(target) in map(_last_name, parts)

    def jumps_if(self, test: ast.expr, answer: bool) -> Jumps:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self.jumps_if(operand, not answer)
            case ast.BoolOp(operator, [*firsts, last]):
                decides = isinstance(operator, ast.Or)
                early = [at for each in firsts for at in self.jumps_if(each, decides)]
                late = self.jumps_if(last, answer)
                if decides == answer:
                    return early + late
                self.land(early)
                return late
            case ast.Compare(left, [first, second], [middle, right]):
                both: list[ast.expr] = [
                    ast.Compare(left, [first], [middle]),
                    ast.Compare(middle, [second], [right]),
                ]
                return self.jumps_if(ast.BoolOp(ast.And(), both), answer)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                operation, swapped, holds = _COMPARISONS[type(comparison)]
                a, b = self.values([left, right])[:: -1 if swapped else 1]
                return self.jump(operation, holds == answer, a, b)
        return self.jump("_IF_ZERO", not answer, self.value(test))

    # Expressions

    def values(self, nodes: Sequence[ast.expr]) -> list[Operand]:
        """An operand is read when it is used, so one that a later call may change is copied."""
        operands = []
        for index, node in enumerate(nodes, 1):
            operand = self.value(node)
            later = (each for other in nodes[index:] for each in ast.walk(other))
            if (operand.base or operand == self.result) and any(map(self.callee, later)):
                operand = self.move(operand, self.temporary())
            operands.append(operand)
        return operands

    def callee(self, node: ast.AST) -> list[Routine]:
        match node:
            case ast.Call(ast.Name(name)) if name in self.program.functions:
                return [self.program.functions[name]]
            case ast.Call(ast.Attribute(attr=name)):
                return self.program.methods.get(name, [])
        return []

    def value(self, node: ast.expr, into: Operand | None = None) -> Operand:
        """If it takes an instruction, the last one may write `into` that."""
        program, numbers = self.program, self.program.numbers[self.routine.module]

        def computed(operation: str, left: ast.expr, right: ast.expr, small: int = 0) -> Operand:
            with self.own_temporaries():
                a, b = self.values([left, right])
            return self.emit(operation, small, a, into or self.temporary(), b)

        match node:
            case ast.Constant(int() | None as number):
                return self.shared(int(number or 0))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return self.shared(-number)
            case ast.UnaryOp(ast.USub(), operand):
                return computed("_SUBTRACT", ast.Constant(0), operand)
            case ast.Name(name) if name in self.variables or name in numbers:
                return self.variables.get(name) or self.shared(numbers[name])
            case ast.NamedExpr(target, source):
                self.assign(target, source)
                return self.value(target)
            case ast.Attribute(holder, name) if name in program.indices:
                return self.within(self.value(holder), program.indices[name])
            case ast.Subscript(ast.Call(ast.Name(cast), [buffer]), index) if cast in _ELEMENT_BYTES:
                return computed("_LOAD", buffer, index, _ELEMENT_BYTES[cast])
            case ast.Subscript(sequence, ast.Constant(int(number))):
                return self.within(self.value(sequence), number + 1)
            case ast.Subscript(sequence, index):
                return computed("_ITEM", sequence, index)
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                return computed(_ARITHMETIC[type(operator)], left, right)
            case ast.IfExp(test, first, second):
                chosen, skips = into or self.temporary(), self.jumps_if(test, False)
                self.move(self.value(first, chosen), chosen)
                ends = self.jump()
                self.land(skips)
                self.move(self.value(second, chosen), chosen)
                self.land(ends)
                return chosen
            case ast.Call(ast.Name("min" | "max" as which), [first, second], []):
                chosen = self.temporary()
                self.move(self.value(first, chosen), chosen)
                other = self.value(second)
                keeps = self.jump("_IF_LESS", which == "min", chosen, other)
                self.move(other, chosen)
                self.land(keeps)
                return chosen
            case ast.Call(ast.Name("len"), [sequence], []):
                return self.within(self.value(sequence), 0)
            case ast.Call(keywords=[]):
                return self.call(node, into)
        raise self.refusal(node)

    def call(self, node: ast.Call, into: Operand | None) -> Operand:
        program = self.program
        match node.func, node.args, self.callee(node):
            case function, arguments, [routine, *overrides]:
                program.callees[self.routine] |= {routine, *overrides}
                operands = self.values(
                    [function.value, *arguments] if isinstance(function, ast.Attribute) else arguments
                )
                if len(operands) != len(routine.definition.args.args):
                    raise self.refusal(node)
                place = Operand(0, program.word(routine))
                if overrides:
                    place = self.within(operands[0], program.indices[routine.definition.name])
                self.emit("_CALL", len(operands), place, Operand(program.frame(routine), 0))
                result = self.result
            case ast.Name(name), arguments, _ if len(arguments) == len(program.kernels.get(name, ())) > 0:
                with self.own_temporaries():
                    operands = self.values(arguments)
                buffers = sum(is_buffer << bit for bit, is_buffer in enumerate(program.kernels[name]))
                result = into or self.temporary()
                self.emit("_KERNEL", len(operands), self.shared(name), result, Operand(0, buffers))
            case ast.Attribute(sequence, "clear"), [], _:
                return self.move(_ZERO, self.within(self.value(sequence), 0))
            case ast.Attribute(sequence, "append"), [item], _:
                a, b = self.values([sequence, item])
                return self.emit("_APPEND", 0, a, b=b)
            case ast.Attribute(attr=name), [number], _ if any(
                name in e.callables for e in program.classes.values()
            ):
                a, b = self.values([node.func, number])
                return self.emit("_WAIT", 0, a, b=b)
            case _:
                raise self.refusal(node)
        self.code += [byte for operand in operands for byte in operand]
        return result
