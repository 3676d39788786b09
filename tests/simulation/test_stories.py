"""Schedules written by hand, which stay the same when the drawing changes."""

import dataclasses

import pytest

from espflock.cluster.recovery import Action, Kind
from tests.simulation.schedule import Fault, Noise, Outfit, Schedule
from tests.simulation.trial import simulate


def board(slots, on_port=True, late=False):
    return Outfit(slots, on_port, native=True, late=late)


def fault(kind, victim, moment="work", count=10, after_ms=0, duration_ms=0):
    return Fault(kind, moment, count, after_ms, victim, duration_ms, lasting=not duration_ms)


def train(boards, *faults, **changes):
    """A model of four stages."""
    schedule = Schedule(
        seed=0,
        task="train",
        stages=4,
        dim=3,
        file_bytes=12,
        stage_ms=60,
        operations=6,
        in_flight=2,
        streams=1,
        checkpoint_s=0,
        boards=tuple(boards),
        width=3,
        wired=None,
        baud=None,
        named_ports=False,
        retries=8,
        sequences=65535,
        noise=Noise(),
        faults=faults,
    )
    return simulate(dataclasses.replace(schedule, **changes))


def test_one_failed_allocation_does_not_end_a_run_with_no_room_to_spare():
    outcome = train([board(4)], fault("memory_error", 0))
    assert (outcome.end, outcome.decisions) == ("finished", [(Kind.MEMORY, Action.SHRINK)])


@pytest.mark.parametrize("kind", ["partition", "deafness"])
def test_the_smaller_side_goes_on_if_only_it_can_hold_the_model(kind):
    assert train([board(4), board(1), board(1)], fault(kind, 0)).end == "finished"


def test_two_halves_that_hear_only_themselves_time_out_and_go_on_once_they_meet_again():
    outcome = train([board(2), board(1), board(1), board(1)], fault("halves", 2, duration_ms=14_000), width=4)
    assert (outcome.end, outcome.decisions) == ("finished", [(Kind.TIMEOUT, Action.RETRY)])


def test_a_board_is_found_behind_a_new_relay_that_alone_is_too_small():
    faults = fault("pulled_cable", 0), fault("newcomer", 1, "recovery", 1)
    assert train([board(4), board(2, late=True)], *faults).end == "finished"


def test_a_board_that_is_left_out_does_not_end_the_search_for_others():
    outcome = train(
        [board(4), board(2, on_port=False), board(2, on_port=False)], fault("broken_board", 0), width=1
    )
    assert outcome.end == "finished"
    assert not any("cannot go on" in line for line in outcome.story)


@pytest.mark.parametrize("file_bytes", [12, 300, 500, 700])  # these move the call among the acknowledgements
def test_a_board_that_restarts_just_after_loading_does_not_rejoin_the_plan(file_bytes):
    """It would, if it were sent the call again for want of an acknowledgement, and then repeat its work."""
    boards = [board(2), board(3, on_port=False)]
    assert train(boards, fault("reboot", 1, count=7), stage_ms=0, file_bytes=file_bytes).end == "finished"


@pytest.mark.parametrize("relay", [0, 1])
def test_a_board_restarts_while_it_is_found_through_another_relay(relay):
    behind_a_bridge = Outfit(2, on_port=True, native=False, late=False)  # its port outlives it
    boards = [behind_a_bridge, behind_a_bridge, board(2, on_port=False), board(1)]
    long_survey = fault("deafness", 3)
    outcome = train(boards, fault("kill", relay), long_survey, fault("reboot", 2, "search", 1, after_ms=1000))
    assert (outcome.end, outcome.decisions[-1]) == ("finished", (Kind.RESTART, Action.RETRY))


def test_a_port_that_returns_is_used_though_a_relay_hears_its_board():
    faults = fault("pulled_cable", 0, duration_ms=1500), fault("deafness", 0, "recovery", 1)
    assert train([board(4), board(3)], *faults, named_ports=True).end == "finished"


def test_a_board_that_is_left_out_still_joins_two_parts_of_a_line():
    outcome = train([board(2), board(4), board(2)], fault("broken_board", 1), wired="line")
    assert (outcome.end, outcome.decisions[-1]) == ("finished", (Kind.COMPUTATION, Action.LEAVE_OUT))


def test_a_run_that_cannot_go_on_names_the_board_and_waits():
    outcome = train([board(2), board(2)], fault("kill", 1))
    assert outcome.end == "cannot go on"
    assert any("without 02:00:00:00:00:02" in line and "Waiting 25 s" in line for line in outcome.story)
