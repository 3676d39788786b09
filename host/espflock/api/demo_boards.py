"""Where a demo runs when its user has not said."""

from espflock.cluster.where import Where
from espflock.progress import Observer


def demo_boards(sim: str, observer: Observer | None) -> Where:
    """Those virtual boards, or the reference on a PC that cannot run them."""
    # Imported late: no other work without virtual boards loads the simulator.
    from espflock.sim.interpreter import NoInterpreterError, find_interpreter

    try:
        find_interpreter()
    except NoInterpreterError as error:
        (observer or Observer()).note(
            f"{error.reason}\nSo this demo runs on the reference, which computes the same integers on the PC."
        )
        return Where(reference=True)
    return Where(sim)
