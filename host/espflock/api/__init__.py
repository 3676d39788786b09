"""What the commands do, for a script or a notebook. Results are the documents that `--json` prints."""

from espflock.api.boards import Where, discover, virtual_boards
from espflock.api.doctor import doctor
from espflock.api.flashing import flash
from espflock.api.inference import evaluate, generate
from espflock.api.monitor import monitor
from espflock.api.planning import plan
from espflock.api.tuning import demo, resume, runs, train

__all__ = [
    "Where",
    "demo",
    "discover",
    "doctor",
    "evaluate",
    "flash",
    "generate",
    "monitor",
    "plan",
    "resume",
    "runs",
    "train",
    "virtual_boards",
]
