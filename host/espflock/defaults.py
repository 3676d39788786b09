"""Default settings, where the command line can show them without importing anything heavy."""

from typing import Any

CONTEXT = 64
MAX_SEED = 2**30 - 1  # a board's small integer
RANK = 2
TARGETS = ("q", "o", "gate", "up", "down")
RATE = 0.01
TRAINING_TOKENS = 8192
SCHEDULES = ("linear", "constant", "cosine", "warmup", "adaptive")
PATIENCE = 3
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"tokens": 2048, "schedule": "constant"},
    "deep": {
        "tokens": 32768,
        "schedule": "warmup",
        "rank": 4,
        "batch": 2,
        "weight_decay": 0.1,
        "patience": 5,
    },
    "continual": {"ewc": 3},
    "federated": {"rate": 0.005},
}
MODES = ("pipeline", "federated", "local", "experts")
MODES_ALONE = ("local", "experts")  # in which each client keeps an adapter of its own
CADENCES = ("profile", "measured", "equal")
ANCHOR = 10
MAX_ANCHOR = 30
EVEN_CLIENTS = 4  # of data without groups, unless there are more boards
CLASSIFIER_RANK = 4
CLASSIFIER_ROUNDS = 60
CLASSIFIER_ANCHORS = {
    "anchor": 5,
    "max_anchor": 10,
}  # in longer rounds, each client learns its few rows by heart
CLASSIFIER_RATES = {"local": 0.01, "federated": 0.02}
LOCAL_BATCHES = 60
BENCH_TOKENS = 256
GENERATED_TOKENS = 64
TEMPERATURE = 0.8
GENERATING_MODES = ("pipeline", "speculative", "tensor")  # which all write the same text
BAUD = 2_000_000
BAUDS = (9600, 5_000_000)  # the least and the most
RETRIES = 8
WAIT_S = 60.0
DEMO_MODEL = "fables"
DEMO_BOARDS = "6xesp32-s3"
SENSOR_BOARDS = "8xesp32-c3"
