"""Each board holds the whole model, and the adapter for one subject. A router deals out the prompts."""

from espflock.modes.experts.planning import fits, plan
from espflock.modes.experts.running import Mesh as load

__all__ = ["fits", "load", "plan"]
