"""The real host and firmware under drawn faults. docs/internals/architecture.md tells how to rerun one."""

import os
from collections import Counter
from dataclasses import replace

import pytest

from espflock.cluster.recovery import POLICY, Action, Kind
from tests.simulation.schedule import KINDS, MOMENTS, draw
from tests.simulation.trial import SEED_VARIABLE, simulate

SCHEDULES = 1000


@pytest.mark.long
def test_drawn_schedules():
    if chosen := os.environ.get(SEED_VARIABLE):
        first, _, last = chosen.partition("-")
        for seed in range(int(first), int(last or first) + 1):
            outcome = simulate(draw(seed))
        print(*outcome.story, sep="\n")
        return
    seen = Counter()
    for seed in range(SCHEDULES):
        outcome = simulate(draw(seed))
        seen.update([outcome.end, *(action for _, action in outcome.decisions)])
        if outcome.end == "finished":
            seen.update(outcome.decisions)
            seen.update(name for fault in outcome.struck for name in (fault.kind, fault.moment))
            seen["joined"] += any(line.endswith("can join.") for line in outcome.story)
    # About one schedule in a thousand times out, so a story has that.
    rules = [(kind, rule.action) for kind, rule in POLICY.items() if kind != Kind.TIMEOUT]
    wanted = [*rules, *Action, *KINDS, *MOMENTS, "joined", "cannot go on", "gave up"]
    assert [each for each in wanted if not seen[each]] == []
    assert seen["finished"] > 0.8 * SCHEDULES


def test_a_seed_repeats_itself():
    assert [simulate(draw(seed)) for seed in range(5)] == [simulate(draw(seed)) for seed in range(5)]


@pytest.mark.parametrize("seed", [1247, 14867])
def test_a_slow_board_beats_between_computing_a_chunk_again_and_taking_it_back(seed):
    outcome = simulate(draw(seed))
    assert "slowness" in [fault.kind for fault in outcome.struck]
    assert outcome.decisions == []


def test_a_deaf_board_does_not_end_the_search_for_one_that_can_serve():
    schedule = draw(6461)
    story = "\n".join(simulate(replace(schedule, faults=schedule.faults[:2])).story)
    assert "Plan:" in story.partition("No board answers")[2]
