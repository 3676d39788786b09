"""The models and data that the demo ships. CREDITS.md says where they come from."""

from pathlib import Path

_FOLDER = Path(__file__).parent

FABLES = _FOLDER / "fables.bin"
FABLES_MINI = _FOLDER / "fables-mini.bin"
FABLES_TOKENIZER = _FOLDER / "fables-tokenizer.bin"
COMMANDS = _FOLDER / "commands" / "train.csv"
COMMANDS_HELD_OUT = _FOLDER / "commands" / "held-out.csv"
SHIP_LOG = _FOLDER / "ship-log" / "train.txt"
SHIP_LOG_HELD_OUT = _FOLDER / "ship-log" / "held-out.txt"
WATCH_EXERCISES = _FOLDER / "watch-exercises" / "features.csv.gz"
