"""A pipeline that does not wait for each token: a table guesses the next ones, and the head checks them."""

from espflock.modes.speculative.planning import fits, plan
from espflock.modes.speculative.running import Speculative as load

__all__ = ["fits", "load", "plan"]
