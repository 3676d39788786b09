"""What a seed stands for: a cluster, some work, and what goes wrong."""

import random
from dataclasses import dataclass

from tests.simulation.slots import can_hold

WAIT_S = 25  # longer than any passing fault
_DURATIONS_MS = (50, 400, 1500, 3000, 6000, 15_000)
_IN_RECOVERY = ["recovery", "search", "reload"]
MOMENTS = ["upload", "load", "work", "checkpoint", "copy", *_IN_RECOVERY]

# How often each is drawn. faults.py has a method for each.
KINDS = {
    "kill": 3,
    "outage": 3,
    "reboot": 3,
    "power_cut": 3,
    "pulled_cable": 3,
    "partition": 3,
    "straggler": 2,
    "deafness": 1,
    "slowness": 1,
    "delay": 2,
    "less_memory": 2,
    "memory_error": 1,
    "computation_error": 2,
    "broken_board": 1,
    "bad_flash": 1,
    "host_death": 3,
    "host_stall": 1,
}


@dataclass(frozen=True)
class Outfit:
    slots: int
    on_port: bool
    native: bool
    late: bool  # switched on during the run
    roomy: bool = False  # takes long frames


@dataclass(frozen=True)
class Noise:
    """Shares of all frames."""

    loss: float = 0
    damage: float = 0
    duplicates: float = 0
    reordering: float = 0
    echoes: float = 0  # copies that come seconds later, often in another plan
    console_loss: float = 0


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    count: int  # it strikes when that moment has come so many times,
    after_ms: int  # and this much later
    board: int | None  # None: the one that brought the moment about
    duration_ms: int
    lasting: bool  # for the kinds that may never end


@dataclass(frozen=True)
class Schedule:
    seed: int
    task: str
    stages: int
    dim: int
    file_bytes: int
    stage_ms: int
    operations: int  # windows, or tokens of a text
    in_flight: int
    streams: int
    checkpoint_s: float | None
    boards: tuple[Outfit, ...]
    width: int  # boards that a plan likes to use
    wired: str | None
    baud: int | None
    named_ports: bool  # otherwise the host finds them
    retries: int
    sequences: int  # before a connection's numbers run out
    noise: Noise
    faults: tuple[Fault, ...]


def draw(seed):
    rng = random.Random(seed)
    pick = rng.choice
    task = pick(["train", "train", "train", "score", "generate"])
    stages, operations = pick([4, 4, 5, 6]), pick([3, 4, 6])
    wired = pick([None] * 10 + ["ring", "line"])
    boards = _boards(rng, stages, wired, random.Random(-seed))
    counts = {"work": operations * stages * (4 if task == "train" else 2), "upload": stages + 2, "load": 2}
    moments = ["work", "work", "work", "upload", "load"] + ["checkpoint", "copy"] * (task == "train")
    faults = []
    for kind in rng.choices(list(KINDS), list(KINDS.values()), k=pick([0, 1, 1, 1, 2, 2, 2, 3, 4])):
        moment = pick(moments + _IN_RECOVERY * 2 * bool(faults))
        if kind == "power_cut":
            moment = pick(["upload", "checkpoint" if task == "train" else "upload"])
        count = 1 if moment in _IN_RECOVERY else rng.randint(1, counts.get(moment, 4))
        after_ms = rng.randrange(pick([1, 30, 600, 600, 3000] if moment in _IN_RECOVERY else [1, 30]))
        board = pick([None, rng.randrange(len(boards))])
        faults.append(Fault(kind, moment, count, after_ms, board, pick(_DURATIONS_MS), rng.random() < 0.3))
    if boards[-1].late:
        faults.append(Fault("newcomer", pick(["load", "load", "recovery"]), 1, 0, len(boards) - 1, 0, True))
    lingers = any(fault.kind in ("newcomer", "straggler") for fault in faults)  # these need time to show
    levels = [(0.05, 0.2), (0.02,), (0.1,), (0.2,), (0.05,), (0.02,)]
    return Schedule(
        seed=seed,
        task=task,
        stages=stages,
        dim=pick([3, 3, 3, 3, 120]),  # the larger vector takes two short frames
        file_bytes=pick([12, 12, 12, 300, 700]),  # and the largest adapter two calls
        stage_ms=60 if lingers else pick([0, 0, 2, 25]),
        operations=operations,
        in_flight=pick([1, 2, 4]),
        streams=pick([1, 2]) if task == "generate" else 1,
        checkpoint_s=pick([0, 0, 0.1, None]),
        boards=boards,
        width=pick([1, 2, 2, 3, 3, 4]),
        wired=wired,
        baud=pick([None, 921_600]) if wired else None,
        named_ports=rng.random() < 0.3,
        retries=pick([0, 1, *[8] * 14]),
        sequences=pick([65535, 65535, 7, 23]),
        noise=Noise(*(pick(level) * (rng.random() < 0.4) for level in levels)),
        faults=tuple(faults),
    )


def _boards(rng, stages, wired, kinds):
    count, share_on_ports = rng.choice([1, 2, 2, 3, 3, 3, 4, 5]), rng.choice([0, 0.5, 1])
    sizes = [0]
    while not can_hold(sizes, stages):
        sizes = [rng.choice([1, 2, 3, 4, stages]) for _ in range(count)]
    sizes += [rng.choice([2, stages])] * (rng.random() < 0.15 and not wired)
    share_roomy = kinds.choice([0, 0.7, 1])
    return tuple(
        Outfit(
            slots,
            not number or rng.random() < share_on_ports,
            rng.random() < 0.5,
            number == count,
            kinds.random() < share_roomy,
        )
        for number, slots in enumerate(sizes)
    )
