"""Compiles the steps of the firmware's stages for its sequencer. See docs/internals/architecture.md."""

import ast
from collections.abc import Collection, Mapping

from espflock.devices.steps.program import FIELD_KINDS, Program, Routine
from espflock.devices.steps.routine import compile_routine

_RECORDS = "flock.stages.records"  # of whose names only these two exist on a board:
_AT_RUN_TIME = ("Sequencer", "View")
_LASTING = 1 << 16  # marks a name that Python uses after the set-up
_LENGTH_BITS = 15  # of a piece of code, below those of its start


def with_compiled_steps(texts: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
    """The source of each module, by its name, with `STEPS` in place of its compiled functions; and all code.

    `STEPS` holds the number of shared words that it needs; the constant or kernel of some of them; the
    entry of each name that Python uses; and two pieces of code, the second only for training. A piece is
    where it lies in all code, and the offsets of its functions by their words.
    """
    program = Program(texts)
    _code(program, program.routines)  # this first pass finds the frames
    program.place_frames()
    code = bytearray()
    return dict(texts) | {module: _rewritten(program, module, code) for module in program.modules}, bytes(
        code
    )


def _code(program: Program, routines: Collection[Routine]) -> tuple[list[int], dict[int, int]]:
    code: list[int] = []
    places = {}
    for routine in routines:
        places[program.word(routine)] = len(code)
        compile_routine(program, routine, code)
    return code, places


def _rewritten(program: Program, module: str, all_code: bytearray) -> str:
    body, names = [], {}
    for node in program.trees[module].body:
        match node:
            case ast.ClassDef(name) if name in program.classes:
                body.append(f"{name} = {program.description(name)}")
                for field, kind in program.classes[name].fields.items():
                    if field in program.python_fields:
                        names[field] = program.indices[field] << 2 | FIELD_KINDS.index(kind)
            case ast.FunctionDef(name) if name in program.functions:
                body.append(f"{name} = None")
            case ast.ImportFrom(source, aliases) if source == _RECORDS:
                body += [f"from {source} import {each.name}" for each in aliases if each.name in _AT_RUN_TIME]
            case _:
                body.append(ast.unparse(node))
    own, always = [each for each in program.routines if each.module == module], program.without_training()
    for routine in own:
        if routine.definition.name in program.entries:
            names[routine.definition.name] = program.frame(routine) << 8 | program.word(routine)
    pieces = []
    for kept in (True, False):
        code, places = _code(program, [each for each in own if (each in always) == kept])
        pieces.append((len(code) and len(all_code) << _LENGTH_BITS | len(code), places))
        all_code.extend(code)
    values = ", ".join(f"{program.word(value)}: {value}" for value in program.values[module])
    # As keywords, since `espflock.devices.renaming` does not reach into strings.
    entries = ", ".join(
        f"{name}={at | _LASTING * (name in program.lasting_names)}" for name, at in names.items()
    )
    return "\n".join([*body, f"STEPS = {program.words}, {{{values}}}, dict({entries}), {tuple(pieces)}", ""])
