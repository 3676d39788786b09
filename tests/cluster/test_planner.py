import itertools
import math

from hypothesis import example, given
from hypothesis import strategies as st

from espflock.cluster.planner import Offer, Planner
from espflock.devices.profiles import profile

PROFILES = [profile("esp32-s3"), profile("esp32-c3")]
offers = st.lists(st.builds(Offer, st.sampled_from(PROFILES), st.integers(1, 25)), min_size=1, max_size=4)


def costs(layers):
    sizes = [3, *[2, 5] * layers, 1]
    times = [0, *[4, 7] * layers, 5]

    def seconds(offer, stages):
        if sum(sizes[stage] for stage in stages) > offer.capacity:
            return math.inf
        return sum(times[stage] for stage in stages) / offer.profile.clock_mhz

    return len(sizes), seconds


def goes_round(order, count):
    places = [(board - order[0]) % count for board in order]
    return places == sorted(places)


def best_by_brute_force(offers, count, seconds, ordered):
    """Every order of boards, and every way to cut the ring."""
    best = math.inf
    for used in range(1, len(offers) + 1):
        for cuts in itertools.combinations_with_replacement(range(1, count), used):
            runs = [(*range(cuts[-1], count), *range(cuts[0]))]
            runs += [tuple(range(*ends)) for ends in itertools.pairwise(cuts)]
            for order in itertools.permutations(range(len(offers)), used):
                if not ordered or goes_round(order, len(offers)):
                    best = min(best, max(map(seconds, [offers[board] for board in order], runs)))
    return best


@given(offers, st.integers(1, 3), st.booleans())
def test_the_split_is_the_best_there_is(offers, layers, ordered):
    count, seconds = costs(layers)
    splits = list(Planner(offers, count, seconds, ordered).splits())
    for split in splits:
        ring = [stage for _, stages in split for stage in stages]
        assert all((after - before) % count == 1 for before, after in itertools.pairwise(ring))
        assert len(ring) == count
        assert {0, count - 1} <= set(split[0][1])
        assert len({board for board, _ in split}) == len(split)
        assert not ordered or goes_round([board for board, _ in split], len(offers))
    slowest = [max(seconds(offers[board], stages) for board, stages in split) for split in splits]
    assert min(slowest, default=math.inf) == best_by_brute_force(offers, count, seconds, ordered)


@given(st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_a_split_over_all_boards_gives_each_a_run_of_the_ring(boards, layers, ordered):
    count, seconds = costs(layers)
    split = Planner([Offer(PROFILES[0], 100)] * boards, count, seconds, ordered).over_all_boards()
    if boards >= count:
        assert split is None
        return
    ring = [stage for _, stages in split for stage in stages]
    assert len(ring) == count and {0, count - 1} <= set(split[0][1])
    assert all((after - before) % count == 1 for before, after in itertools.pairwise(ring))
    assert sorted(board for board, stages in split if stages) == list(range(boards))


@given(offers, st.integers(1, 3), st.booleans(), st.integers(1, 4))
@example([Offer(PROFILES[0], 2), Offer(PROFILES[0], 25), Offer(PROFILES[0], 5)], 1, False, 3)
def test_boards_of_any_sizes_each_get_a_stage_if_that_is_possible(offers, layers, ordered, used):
    count, seconds = costs(layers)
    used = min(used, len(offers))
    possible = any(
        max(map(seconds, [offers[board] for board in order], runs)) < math.inf
        for cuts in itertools.combinations(range(1, count), used)
        for runs in [[(*range(cuts[-1], count), *range(cuts[0])), *map(tuple, map(range, cuts, cuts[1:]))]]
        for order in itertools.permutations(range(len(offers)), used)
        if (not ordered or goes_round(order, len(offers))) and cuts[-1] >= count - 2
    )
    planner = Planner(offers, count, seconds, ordered)
    split = planner.over_all_boards() if used == len(offers) else planner.over(used)
    assert split or not possible
    if split:
        assert sorted(stage for _, stages in split for stage in stages) == list(range(count))
        assert len({board for board, stages in split if stages}) == len(split) == used
        assert all(seconds(offers[board], stages) < math.inf for board, stages in split)
        assert not ordered or goes_round([board for board, _ in split], len(offers))
