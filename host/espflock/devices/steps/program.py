"""What the compiled steps of all modules agree on: each field's index, and the words that they share.

No types are inferred. So a field's name has one index in every class, and a method's name belongs to one
class and its subclasses. Steps never recurse, so each function has a fixed frame among the shared words.
"""

import ast
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from espflock.devices.folding import numbers_in
from espflock.devices.native import viper_definitions

FIELD_KINDS = ("number", "reference", "sequence")  # in the order of flock.stages.records
_SEQUENCER = "flock.kernels.sequencer"
_OF_TRAINING = ("backward", "update")
_WITH_ALL_NAMES = ("flock.stages.", "flock.modes.tensor_")  # they set up, or keep every field's name
_RARE_IMPORTS = ("stages.attention import", "kernels.narrow_weights", "kernels.language")
_MOST_ARGUMENTS = 8  # of a kernel
_MOST_WORDS = 256  # that an instruction's byte reaches


class StepsError(Exception):
    """The firmware's source is outside the part of Python that steps may use."""


@dataclass(frozen=True, eq=False)
class Routine:
    module: str
    definition: ast.FunctionDef
    is_method: bool


@dataclass(frozen=True)
class RecordClass:
    base: "RecordClass | None"
    fields: dict[str, str]  # its own, with their kinds
    callables: set[str]  # those fields that hold a function of Python's
    methods: dict[str, Routine]

    def lineage(self) -> list["RecordClass"]:
        return [*(self.base.lineage() if self.base else ()), self]


def _kind(annotation: str) -> str:
    is_sequence = annotation.startswith(("Sequence[", "list["))
    return FIELD_KINDS[0 if annotation in ("int", "bool") else 2 if is_sequence else 1]


class Program:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.trees = {module: ast.parse(text) for module, text in texts.items()}
        self.operations = numbers_in(texts[_SEQUENCER])
        self.kernels = {  # for each argument, whether it is a buffer
            each.name: [ast.unparse(argument.annotation or argument) != "int" for argument in each.args.args]
            for module, text in texts.items()
            if module.startswith("flock.kernels.")
            for each in viper_definitions(text.encode())
        }
        self.classes: dict[str, RecordClass] = {}
        self.functions: dict[str, Routine] = {}
        self.methods: dict[str, list[Routine]] = defaultdict(list)  # with those that override them
        rest = self._find_steps()
        named = [(module, node) for module, node in rest if isinstance(node, ast.Attribute)]
        named = [(module, node) for module, node in named if ast.unparse(node.value) != "self"]  # no record
        self.python_fields = {node.attr for _, node in named}
        started = {  # the methods that Python starts, as in `start(chunk, "run")`
            str(node.args[1].value): module
            for module, node in rest
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("start", "call_steps"))
            if node.args[1:] and isinstance(node.args[1], ast.Constant)
        }
        self.entries = started.keys() & self.methods.keys()
        uses = [*((node.attr, module) for module, node in named), *started.items()]
        self.lasting_names = {name for name, module in uses if not module.startswith(_WITH_ALL_NAMES)}
        self.routines = [*self.functions.values(), *itertools.chain(*self.methods.values())]
        modules = sorted({routine.module for routine in self.routines})
        # Those that fewer plans need come later.
        self.modules = sorted(modules, key=lambda module: [each in texts[module] for each in _RARE_IMPORTS])
        self.numbers = {module: self._numbers(texts, module) for module in self.modules}
        self.indices = self._number_fields()
        self.values: dict[str, dict[int | str, None]] = defaultdict(dict)  # constants and kernels, by module
        self._first_word = self._first_frame = self.operations["_ARGUMENTS"] + _MOST_ARGUMENTS
        self._words: dict[Hashable, int] = {}
        self.frame_sizes: dict[Routine, int] = defaultdict(int)
        self.callees: dict[Routine, set[Routine]] = defaultdict(set)
        self._frames: dict[Routine, int] = {}

    def _find_steps(self) -> list[tuple[str, ast.AST]]:
        """Gives every node of the rest of the firmware."""
        waiting = [(module, node) for module, tree in self.trees.items() for node in tree.body]
        while True:
            before = len(waiting)
            waiting = [(module, node) for module, node in waiting if not self._take(module, node)]
            if len(waiting) == before:
                return [(module, each) for module, node in waiting for each in ast.walk(node)]

    def _take(self, module: str, node: ast.stmt) -> bool:
        match node:
            case ast.FunctionDef(name, decorator_list=[ast.Name("compiled")]):
                self.functions[name] = Routine(module, node, False)
            case ast.ClassDef(name, [ast.Name(base)]) if base == "Record" or base in self.classes:
                annotations = {
                    ast.unparse(each.target): ast.unparse(each.annotation).strip("'")
                    for each in node.body
                    if isinstance(each, ast.AnnAssign)
                }
                self.classes[name] = own = RecordClass(
                    self.classes.get(base),
                    {field: _kind(annotation) for field, annotation in annotations.items()},
                    {field for field, annotation in annotations.items() if annotation.startswith("Callable")},
                    {e.name: Routine(module, e, True) for e in node.body if isinstance(e, ast.FunctionDef)},
                )
                for method, routine in own.methods.items():
                    if self.methods[method] and not any(
                        method in each.methods for each in own.lineage()[:-1]
                    ):
                        raise StepsError(f"{name}.{method} has the name of another class's method")
                    self.methods[method].append(routine)
            case _:
                return False
        return True

    def _numbers(self, texts: Mapping[str, str], module: str) -> dict[str, int]:
        numbers = numbers_in(texts[module])
        for node in self.trees[module].body:
            if isinstance(node, ast.ImportFrom) and node.module in texts:
                imported = {alias.name for alias in node.names}
                numbers |= {
                    name: n for name, n in numbers_in(texts[str(node.module)]).items() if name in imported
                }
        return numbers

    def _slots(self, record: RecordClass) -> list[str]:
        """Its fields, and the methods that a subclass may override."""
        names = (name for each in record.lineage() for name in (*each.fields, *each.methods))
        return [name for name in dict.fromkeys(names) if len(self.methods.get(name, ())) != 1]

    def _number_fields(self) -> dict[str, int]:
        kinds = dict.fromkeys(self.methods, "method")
        for field, kind in itertools.chain(*(each.fields.items() for each in self.classes.values())):
            if kinds.setdefault(field, kind) != kind:
                raise StepsError(f"{field} is a {kinds[field]} in one class, and a {kind} in another")
        layouts = [self._slots(each) for each in self.classes.values()]
        indices: dict[str, int] = {}
        # Names that many classes share come first, so that they leave no gaps in small records.
        for name in sorted(
            dict.fromkeys(itertools.chain(*layouts)), key=lambda n: -sum(n in e for e in layouts)
        ):
            taken = {indices.get(other) for layout in layouts if name in layout for other in layout}
            indices[name] = next(index for index in itertools.count() if index not in taken)
        return indices

    def description(self, name: str) -> tuple[int, dict[int, int]]:
        """A record's size, and for each field that holds a method, the word that has that method's place."""
        slots = self._slots(record := self.classes[name])
        methods = {key: routine for each in record.lineage() for key, routine in each.methods.items()}
        own = {self.indices[slot]: self.word(methods[slot]) for slot in slots if slot in methods}
        return 1 + max(self.indices[slot] for slot in slots), own

    def without_training(self) -> set[Routine]:
        """The functions that a board can reach if it never goes backward or updates."""
        reached: set[Routine] = set()
        waiting = [
            each for name in self.entries if not name.endswith(_OF_TRAINING) for each in self.methods[name]
        ]
        while waiting:
            reached.add(routine := waiting.pop())
            waiting += [e for e in self.callees[routine] - reached if e.definition.name not in _OF_TRAINING]
        return reached

    # The shared words

    def word(self, value: int | str | Routine) -> int:
        """That holds a constant, a kernel, or a function's place."""
        return self._words.setdefault(value, self._first_word + len(self._words)) if value else 0

    def place_frames(self) -> None:
        """Once their sizes are known. The other words follow, and a classifier needs only the first."""
        self._frames.clear()
        self._words.clear()
        self._first_word = max(self.frame(routine) + self.frame_sizes[routine] for routine in self.routines)

    def frame(self, routine: Routine) -> int:
        """Its first word, which lies above the frames of all that it, or an override of it, calls."""
        if routine not in self._frames:
            alike = self.methods[routine.definition.name] if routine.is_method else [routine]
            ends = (
                self.frame(callee) + self.frame_sizes[callee] for e in alike for callee in self.callees[e]
            )
            self._frames[routine] = max(ends, default=self._first_frame)
        return self._frames[routine]

    @property
    def words(self) -> int:
        """So far."""
        count = self._first_word + len(self._words)
        if count > _MOST_WORDS:
            raise StepsError(f"the steps need {count} words for their constants and frames")
        return count
