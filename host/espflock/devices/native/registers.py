"""Drops dead code, and gives out the chip's registers by colouring a graph, after Chaitin and Briggs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from espflock.devices.native.instructions import Encoder, Instruction, Register

_TRIPS = 8  # What a loop is taken to run, in weighing which register is cheapest to keep on the stack.

Graph = dict[Register, set[Register]]


def live_after(code: Sequence[Instruction]) -> list[frozenset[Register]]:
    """For each instruction, the registers whose values a later one needs."""
    at_target = {each.target: frozenset[Register]() for each in code if each.target}
    while True:
        known, after, live = dict(at_target), [], frozenset[Register]()
        for each in reversed(code):
            if each.target:
                live = at_target[each.target] | live if each.falls_through else at_target[each.target]
            after.append(live)
            if not each.pure or each.result in live:
                live = live.difference([each.result]).union(each.sources)
            if each in at_target:
                at_target[each] = live
        if at_target == known:
            return after[::-1]


def tidied(code: Sequence[Instruction], move: Encoder) -> list[Instruction]:
    """Without dead code, and with each result written straight to the variable that it is meant for."""
    code = [
        each
        for each, live in zip(code, live_after(code), strict=True)
        if not each.pure or each.result in live
    ]
    uses = Counter(source for each in code for source in each.sources)
    kept: list[Instruction] = []
    for each in code:
        last = kept[-1].result if kept else None
        if each.encode is move and last and each.sources == (last,) and uses[last] == 1 and not last.variable:
            kept[-1].result = each.result
        else:
            kept.append(each)
    return kept


def allocate(
    code: list[Instruction],
    choices: Sequence[int],
    fixed: Mapping[Register, int],
    move: Encoder,
    slot_access: Callable[[Register], tuple[Instruction, Instruction]],
) -> tuple[list[Instruction], dict[Register, int]]:
    """The code with its spills, and each register's place. `slot_access` gives a load and a store."""
    costs: dict[Register, float] = defaultdict(float)
    for each in code:
        for register in (each.result, *each.sources):
            if register and register not in fixed:
                costs[register] += _TRIPS**each.depth
    while True:
        places, spilled = _coloured(code, costs, choices, move)
        if not spilled:
            places |= fixed
            idle = {
                each
                for each in code
                if each.encode is move and each.result and places[each.result] == places[each.sources[0]]
            }
            return [each for each in code if each not in idle], places
        for register in spilled:
            if costs.pop(register) == float("inf"):
                raise ValueError("an instruction needs more registers than the chip has")
            code = _spill(code, register, *slot_access(register), costs)


def _coloured(
    code: Sequence[Instruction], costs: Mapping[Register, float], choices: Sequence[int], move: Encoder
) -> tuple[dict[Register, int], list[Register]]:
    graph: Graph = {register: set() for register in costs}
    partners = defaultdict(list)  # A move between registers of one colour costs nothing.
    barred: dict[Register, set[int]] = defaultdict(set)
    for each, live in zip(code, live_after(code), strict=True):
        for register in live - {each.result} if each.overwrites else ():
            barred[register] |= each.overwrites
        if each.result:
            copied = each.sources[0] if each.encode is move else None
            if copied:
                partners[each.result].append(copied)
                partners[copied].append(each.result)
            for other in live:
                if other in graph and other is not each.result and other is not copied:
                    graph[each.result].add(other)
                    graph[other].add(each.result)
    places: dict[Register, int] = {}
    spilled = []
    for register in reversed(_removal_order(graph, costs, len(choices), barred)):
        taken = {places.get(other) for other in graph[register]} | barred[register]
        wishes = [places[other] for other in partners[register] if other in places]
        place = next((place for place in (*wishes, *choices) if place not in taken), None)
        if place is None:
            spilled.append(register)
        else:
            places[register] = place
    return places, spilled


def _removal_order(
    graph: Graph, costs: Mapping[Register, float], colours: int, barred: Mapping[Register, set[int]]
) -> list[Register]:
    """First those that are sure of a colour. Where none is, the one that is cheapest to spill."""
    degrees = {register: len(others) + len(barred[register]) for register, others in graph.items()}
    order = []
    while degrees:
        sure = [register for register, degree in degrees.items() if degree < colours]
        for register in sure or [min(degrees, key=lambda register: costs[register] / degrees[register])]:
            del degrees[register]
            order.append(register)
            for other in graph[register] & degrees.keys():
                degrees[other] -= 1
    return order


def _spill(
    code: Sequence[Instruction],
    register: Register,
    load: Instruction,
    store: Instruction,
    costs: dict[Register, float],
) -> list[Instruction]:
    """Each instruction that names `register` gets a short-lived stand-in."""
    spilled = []
    for each in code:
        reads, writes = register in each.sources, register is each.result
        if not (reads or writes):
            spilled.append(each)
        else:
            stand_in = Register()
            costs[stand_in] = float("inf")
            each.sources = tuple(stand_in if source is register else source for source in each.sources)
            each.result = stand_in if writes else each.result
            spilled += [replace(load, result=stand_in)] * reads
            spilled += [each, *[replace(store, sources=(stand_in, *store.sources))] * writes]
    return spilled
