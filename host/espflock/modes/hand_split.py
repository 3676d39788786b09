"""The text of --split, such as `left=head..attention0,1=feed-forward0,attention1`.

Stages form a ring, on which the embedding follows the head. Each board takes one run of it. Several
boards that each take `head..embedding` divide those two by rows.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from espflock.cluster.planner import Stages
from espflock.cluster.where import SPLIT_FORM, split_clauses
from espflock.devices import names
from espflock.errors import UserError
from espflock.models.model import Model
from espflock.modes.division import most_members


def text_of(placed: Mapping[str, Stages], stage_names: Sequence[str]) -> str:
    def run(stages: Stages) -> str:
        ends = dict.fromkeys(stage_names[stage].replace(" ", "") for stage in (stages[0], stages[-1]))
        return "all" if len(stages) == len(stage_names) else "..".join(ends)

    return ",".join(f"{board}={run(stages)}" for board, stages in placed.items())


def parse(text: str, model: Model) -> dict[str, Stages]:
    """Each board's stages, by its MAC or its number. Both follow the ring, from the lead on."""
    stage_names = [name.replace(" ", "") for name in model.stage_names]
    count = len(stage_names)
    held = {
        board: [stage for run in runs for stage in _stages(run, stage_names)]
        for board, runs in split_clauses(text).items()
    }
    times = Counter(stage for stages in held.values() for stage in stages)
    group = [stages for stages in held.values() if sorted(stages) == [0, count - 1]]
    if len(group) > most_members(model):
        raise UserError(f"--split divides the head among {len(group)} boards, and it has too few rows.")
    times.subtract(stage for stages in group[1:] for stage in stages)
    if twice := [stage_names[stage] for stage in sorted(times) if times[stage] > 1]:
        cure = " Boards that divide head..embedding can hold nothing else." * (times[0] > 1)
        raise UserError(
            f"--split places {', '.join(twice)} more than once. Give each stage to one board.{cure}"
        )
    if missing := [name for stage, name in enumerate(stage_names) if stage not in times]:
        raise UserError(f"--split leaves out {', '.join(missing)}. Give each stage to one board.")
    if not any({0, count - 1} <= set(stages) for stages in held.values()):
        raise UserError(
            "--split parts the head from the embedding. Give both to one board, as in BOARD=head..embedding."
        )
    placed = {}
    for board, stages in held.items():
        firsts = sorted(stage for stage in stages if (stage - 1) % count not in stages) or [count - 1]
        if len(firsts) > 1:
            raise UserError(
                f"--split gives board {names.shown(board)} {len(firsts)} separate runs of stages, from "
                f"{' and from '.join(stage_names[first] for first in firsts)}. A token passes each board "
                "once, so give it stages that follow one another."
            )
        placed[board] = tuple((firsts[0] + step) % count for step in range(len(stages)))
    return dict(sorted(placed.items(), key=lambda pair: min(pair[1])))


def place(text: str, model: Model, boards: Sequence[str]) -> dict[str, Stages]:
    """As `parse`, by the entries of `boards`: their MACs, or their numbers if they are not at hand."""
    meant = {word: board for number, board in enumerate(boards) for word in (board, str(number))}
    placed: dict[str, Stages] = {}
    for board, stages in parse(text, model).items():
        if board not in meant:
            listed = ", ".join(f"{number} ({names.shown(mac)})" for number, mac in enumerate(boards))
            cure = (
                f"The boards that can serve are: {listed}. With --split auto, the planner chooses among them."
                if boards[0] != "0"
                else f"Those of --boards go by number, from 0 to {len(boards) - 1}."
            )
            raise UserError(f"--split names board {names.shown(board)}, which is not here. {cure}")
        if meant[board] in placed:
            raise UserError(
                f"--split names board {names.shown(meant[board])} twice, once by its number. Name it once."
            )
        placed[meant[board]] = stages
    return placed


def _stages(run: str, stage_names: Sequence[str]) -> list[int]:
    if run.lower() == "all":
        return list(range(len(stage_names)))
    numbers = {_plain(name): number for number, name in enumerate(stage_names)}
    ends = run.split("..", 1)
    for end in ends:
        if _plain(end) not in numbers:
            some = stage_names if len(stage_names) <= 6 else [*stage_names[:3], "...", *stage_names[-2:]]
            raise UserError(
                f"--split names the stage '{end}', and this model has {', '.join(some)}. {SPLIT_FORM}"
            )
    first, last = numbers[_plain(ends[0])], numbers[_plain(ends[-1])]
    return [(first + step) % len(numbers) for step in range((last - first) % len(numbers) + 1)]


def _plain(stage: str) -> str:
    return re.sub(r"[\s_-]", "", stage.lower())
