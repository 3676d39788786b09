"""Every stage divided among the boards, which all work on the same token."""

from espflock.modes.tensor.planning import fits, plan
from espflock.modes.tensor.running import InStep as load

__all__ = ["fits", "load", "plan"]
