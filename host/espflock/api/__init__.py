"""What the commands do, for a script or a notebook. Results are the documents that `--json` prints."""

from espflock.api.boards import deploy, discover, doctor, name, pull
from espflock.api.models import demo, demo_text, evaluate, export, federate, plan
from espflock.cluster.blinking import blink
from espflock.cluster.connection import virtual_boards
from espflock.cluster.flashing import flash
from espflock.cluster.monitor import monitor
from espflock.cluster.where import Where
from espflock.runs.results import report, runs
from espflock.tasks.chat import chat
from espflock.tasks.pretraining import import_classifier, pretrain
from espflock.tasks.writing import answer, generate, writer
from espflock.training.run import replay, resume, train
from espflock.training.sensors_demo import demo_sensors

__all__ = [
    "Where",
    "answer",
    "blink",
    "chat",
    "demo",
    "demo_sensors",
    "demo_text",
    "deploy",
    "discover",
    "doctor",
    "evaluate",
    "export",
    "federate",
    "flash",
    "generate",
    "import_classifier",
    "monitor",
    "name",
    "plan",
    "pretrain",
    "pull",
    "replay",
    "report",
    "resume",
    "runs",
    "train",
    "virtual_boards",
    "writer",
]
