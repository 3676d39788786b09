"""Whether a run had the right to stop, judged from the world and never from what the host believed."""

from espflock.cluster.recovery import POLICY, Kind
from tests.simulation.slots import can_hold

HARMLESS = ("slowness", "newcomer", "host_death", "host_stall")
_FAILURES_A_FAULT = 2  # a board is missed, say, and then found to have restarted
_MEMORY = ("memory_error", "less_memory")
_COMPUTING = ("computation_error", "bad_flash")


def _failures_allowed(world):
    harmful = [fault for fault, _ in world.faults.struck if fault.kind not in HARMLESS]
    # Noise can hide a live board for seconds.
    noisy = world.noise.loss or world.noise.damage or world.noise.console_loss
    return _FAILURES_A_FAULT * len(harmful) + bool(noisy)


def may_fail(world):
    return _failures_allowed(world) > 0


def may_give_up(world):
    return _failures_allowed(world) > world.schedule.retries


def may_refuse(world):
    """At the start of a run, a board that is cut off is for the user to see to."""
    cut_off = any(
        board.side or board.deaf or (world.schedule.wired and not board.node) for board in world.boards
    )
    return cut_off or not can_go_on(world)


def can_go_on(world):
    """True if boards that reach one another and the host can hold the model."""
    left = [board for board in world.boards if board.node and not (board.deaf and world.schedule.wired)]
    groups = [[board] for board in left if board.deaf]
    left = [board for board in left if not board.deaf]
    while left:
        group = [left.pop()]
        for board in group:
            wired_to = [uart.other.board for uart in board.uarts if uart.other]
            near = [b for b in left if b.side == board.side and (b in wired_to or not world.schedule.wired)]
            group += near
            left = [other for other in left if other not in near]
        groups.append(group)
    return any(
        any(
            board.cable.present and board.cable.port in (world.named_ports or world.ports())
            for board in group
        )
        and can_hold([_slots(world, board) for board in group], world.schedule.stages)
        for group in groups
    )


def _slots(world, board):
    """Those that the policy must still use."""
    kinds = [fault.kind for fault, victim in world.faults.struck if victim is board]
    if board.broken or sum(map(kinds.count, _COMPUTING)) > POLICY[Kind.COMPUTATION].times:
        return 0
    if sum(map(kinds.count, _MEMORY)) > 1:  # only once is it believed to have room after all
        return 0
    if sum(kind not in HARMLESS for kind in kinds) > POLICY[Kind.DEVICE].times:
        return 0
    return board.slots
