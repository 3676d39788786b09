"""Default settings, where the command line can show them without importing anything heavy."""

from typing import Any, NamedTuple

CONTEXT = 64
INT8 = 8  # bits of a weight, unless fewer are asked for
# For each narrower width, the least and the most perplexity over float in docs/reference/performance.md.
NARROW_RATIOS = {4: (1.04, 1.09), 5: (1.01, 1.04)}
MAX_SEED = 2**30 - 1  # a board's small integer
RANK = 2
PROJECTIONS = ("q", "o", "k", "v", "gate", "up", "down")  # that an adapter can have
TARGETS = ("q", "o", "gate", "up", "down")
RATE = 0.01
TRAINING_TOKENS = 8192
# The next two follow from the data, and never from the boards, so that any boards give one adapter.
# What plain text gets in a pipeline, where only the windows of one batch overlap.
TEXT_IN_BATCHES: dict[str, Any] = {"batch": 3, "rate": 0.024, "clip": 2}
# What pairs get. A clip of 1 evens out the steps, as Adam does, and needs no state.
PAIRS: dict[str, Any] = {
    "rank": 4,
    "targets": PROJECTIONS,
    "rate": 0.012,
    "batch": 4,
    "clip": 1,
    "patience": 5,
}
PAIRS_POSITIONS = 120_000  # tokens to train on, with those of the prompts
PAIRS_PASSES = 30  # at most
# A model of so many parameters learns a task in a pass or two, and each pass takes boards hours.
CAPABLE_PARAMETERS, CAPABLE_PASSES = 100_000_000, 3
SCHEDULES = ("linear", "constant", "cosine", "warmup", "adaptive")
MAX_CLIP = 16  # so that a step at the highest rate stays within 2**30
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
EVEN_CLIENTS = 4  # of data without groups, unless there are more boards
CLASSIFIER_RANK = 4
CLASSIFIER_ROUNDS = 60
# In longer rounds, each client learns its few rows by heart.
CLASSIFIER_ANCHORS = {"anchor": 5, "max_anchor": 10}
CLASSIFIER_RATES = {"local": 0.01, "federated": 0.02}
LOCAL_BATCHES = 60
MAX_BATCH = 256
BENCH_TOKENS = 768  # four batches of full windows; the first also opens the links
GENERATED_TOKENS = 64
CHAT_TOKENS = 256  # in one answer
CHAT_CONTEXT, PLAIN_CHAT_CONTEXT = 512, 128  # with a chat template, and without
DEPLOYED_CONTEXTS = (128, 96, 64, 48, 32)  # the longest that fits is taken
TEMPERATURE = 0.8
BAUD = 2_000_000
BAUDS = (9600, 5_000_000)  # the least and the most
RETRIES = 8
WAIT_S = 60.0
DEMO_MODEL = "fables"
DEMO_BOARDS = "6xesp32-s3"
SENSOR_BOARDS = "8xesp32-c3"


class Mode(NamedTuple):
    """A way to place work on boards."""

    generates: bool = False
    trains: bool = False
    splits: bool = False  # whole stages go to boards in their order, so --split can place them
    guesses: bool = False  # its rate depends on how often a draft is right
    slices: bool = False  # each board holds a slice of every matrix
    in_rounds: bool = False  # each board trains the whole model, on its clients' data
    alone: bool = False  # each client keeps an adapter of its own
    routed: bool = False  # a router chooses among those adapters
    options: tuple[str, ...] = ()  # of `train`: those that it takes, and some other mode does not

    @property
    def averages(self) -> bool:
        return self.in_rounds and not self.alone


_OF_CLIENTS = ("group", "clients", "checkpoint_board", "evaluation_board", "boards")
_OF_AVERAGING = ("rounds", "fraction", "cadence", "anchor", "max_anchor", "meta_controller", "aggregate")
MODES = {
    "pipeline": Mode(generates=True, trains=True, splits=True, options=("prompt",)),
    "speculative": Mode(generates=True, guesses=True),
    "tensor": Mode(generates=True, slices=True),
    "federated": Mode(trains=True, in_rounds=True, options=_OF_CLIENTS + _OF_AVERAGING),
    "local": Mode(trains=True, in_rounds=True, alone=True, options=_OF_CLIENTS),
    "experts": Mode(
        generates=True, trains=True, in_rounds=True, alone=True, routed=True, options=_OF_CLIENTS
    ),
}
MODE_OPTIONS = sorted({name for mode in MODES.values() for name in mode.options})
TRAINING_MODES = tuple(name for name, mode in MODES.items() if mode.trains)
# Those that write the same text, so that `auto` may take any.
GENERATING_MODES = tuple(name for name, mode in MODES.items() if mode.generates and not mode.routed)
GENERATING_CHOICES = ("auto", *(name for name, mode in MODES.items() if mode.generates))


def mode_named(name: object) -> Mode:
    """`auto` has no property, nor has whatever else a run's record may hold."""
    return MODES.get(str(name), Mode())


def width_cost(bits: int) -> str:
    least, most = (round(100 * (ratio - 1)) for ratio in NARROW_RATIOS[bits])
    return (
        f"Weights of {bits} bits take {bits + 0.5} each with their scales, and have cost the models measured "
        f"{least} to {most}% in perplexity."
    )
