"""Everything that a run's adapter depends on: each option of `train`, with its default, range and meaning.

`run.json` keeps these. The command line is made from them, so this imports nothing heavy.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from espflock import defaults
from espflock.defaults import CLASSIFIER_ROUNDS, MAX_CLIP
from espflock.errors import UserError, check_range
from flockcore.formats import MAX_RANK

# Recorded in every mode of rounds, beside that mode's own options.
_OF_ROUNDS = ("mode", "more_data", "client_count", "aggregate", "learned_rows", "replay")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(default: object, meaning: str, *limits: float, **details: Any) -> Any:
    """`details` are its `choices`, or the `word` for its value in the help; and its default as `shown`."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "limits": limits, **details})


def _anchor(name: str, default: int, meaning: str) -> Any:
    shown = f"{default}, and {defaults.CLASSIFIER_ANCHORS[name]} for a classifier"
    return _option(default, meaning, 1, 10**4, shown=shown)


def _column(holds: str) -> Any:
    return _option(None, f"The column or key with the {holds}.", word="COLUMN", shown="by its name")


def _by_data(name: str, default: object, meaning: str, *limits: float) -> Any:
    """An option whose default `tasks/text.py` may change. The help shows the usual two."""
    usual = defaults.TEXT_IN_BATCHES.get(name, default), defaults.PAIRS[name]
    both = (",".join(each) if isinstance(each, tuple) else each for each in usual)
    return _option(default, meaning, *limits, shown="{}, and {} for pairs".format(*both))


def _role(work: str) -> Any:
    return _option(None, f"The board that {work}: a name, MAC or number.", word="BOARD", shown="the fastest")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = ""
    data: str | None = None  # None: the rows that `learn` gave deployed boards
    more_data: Sequence[str] = ()  # further texts, each a group like the first
    val: str | None = _option(None, "Held-out data.", word="FILE", shown="a part of DATA")
    prompt_column: str | None = _column("questions")
    answer_column: str | None = _column("answers")
    adapter: str | None = _option(None, "Start from this adapter, checkpoint or run.", word="FILE")
    tokenizer: str | None = None
    trust_tokenizer: bool = False
    bits: int | None = _option(
        None,
        "Bits a weight: 4, 5 or 8. Fewer make a smaller base model, which predicts a little worse.",
        shown=f"{defaults.INT8}, or an adapter's own",
    )
    context: int | None = None
    prompt: str = _option("", "The prompt of the samples before and after training.", shown=None)
    mode: str = _option(
        "pipeline",
        "pipeline splits the model. The others train on each client's data: federated averages the "
        "adapters, local keeps them apart, and experts adds a router.",
        choices=defaults.TRAINING_MODES,
        shown="pipeline, and local for a classifier",
    )
    preset: str | None = _option(None, "A ready-made set of training options.", choices=defaults.PRESETS)

    tokens: int | None = _option(
        defaults.TRAINING_TOKENS,
        "How many tokens to train on, without those of prompts.",
        1,
        10**9,
        shown=f"{defaults.TRAINING_TOKENS}, and by the data for pairs",
    )
    epochs: float | None = _option(None, "Passes over the text, in place of --tokens.", 0.001, 10**6)
    seed: int = _option(0, "The same seed gives the same result everywhere.", 0, defaults.MAX_SEED)
    rank: int = _by_data("rank", defaults.RANK, "The adapter's rank.", 1, MAX_RANK)
    targets: tuple[str, ...] = _by_data("targets", defaults.TARGETS, "The projections to adapt.")
    rate: float = _by_data("rate", defaults.RATE, "The highest learning rate.", 0.0001, 0.25)
    schedule: str = _option("linear", "How the rate changes.", choices=defaults.SCHEDULES)
    batch: int = _by_data("batch", 1, "Windows in one update.", 1, defaults.MAX_BATCH)
    weight_decay: float = _option(0, "Each update shrinks the adapter by this times the rate.", 0, 5)
    clip: int = _by_data(
        "clip", MAX_CLIP, "The largest gradient, as a multiple of its tensor's mean.", 1, MAX_CLIP
    )
    ewc: float = _option(0, "How firmly to keep what --adapter has learned.", 0, 100)
    val_every: int | None = _option(
        None, "Tokens between validations, each of which keeps a checkpoint.", 1, 10**9
    )
    patience: int = _by_data(
        "patience", 3, "Stop after so many validations without gain; 0 for never.", 0, 1000
    )
    even_batches: bool = True  # as `training/schedule.py` makes them; older runs took windows as they came
    held_out_pairs: int = 100  # at most, without --val: more would make validations slow, or rare

    group: str | None = _option(None, "The column or key that names each example's client.", word="COLUMN")
    client_count: int | None = None  # --clients, for data without groups; and once the run has begun, theirs
    learned_rows: Mapping[str, Sequence[int]] | None = None  # of each deployed board, when the run began
    boards: str | None = _option(
        None, "The boards that --reference stands for.", word="BOARDS", shown="all alike"
    )
    checkpoint_board: str | None = _role("sends the mean to the PC")
    evaluation_board: str | None = _role("scores held-out data")
    rounds: int | None = _option(
        None, "Rounds, in place of --tokens.", 1, 10**6, shown=f"{CLASSIFIER_ROUNDS} for a classifier"
    )
    fraction: float = _option(1.0, "The share of clients in each round.", 0.001, 1, shown=1)
    cadence: str = _option(
        "profile",
        "Faster boards do more batches, by their profiles or their timings; or all do as many.",
        choices=("profile", "measured", "equal"),
    )
    anchor: int = _anchor("anchor", 10, "The slowest board's batches in the first round.")
    max_anchor: int = _anchor("max_anchor", 30, "The most that --anchor grows to.")
    meta_controller: bool = _option(
        True, "Shorten rounds when the rate drops or the clients drift apart.", shown="on"
    )
    aggregate: str | None = _option(
        None, "Combine updates on the PC, with your own rule.", word="FILE:FUNCTION"
    )
    replay: str | None = None  # the run whose rounds are repeated

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            if (value := getattr(self, each.name)) is None:
                continue
            if limits := each.metadata.get("limits"):
                check_range(flag(each.name), value, *limits)
            if (choices := each.metadata.get("choices")) and value not in choices:
                raise UserError(f"{flag(each.name)} is '{value}'. Choose from {', '.join(choices)}.")
        mode = defaults.MODES[self.mode]
        if mode.alone and self.schedule not in ("linear", "constant"):
            raise UserError(f"In --mode {self.mode}, --schedule is linear or constant.")
        if self.ewc and mode.in_rounds:
            raise UserError(f"EWC is not available in --mode {self.mode}. Use --mode pipeline.")
        if self.ewc and not self.adapter:
            raise UserError(
                "EWC (--ewc, --preset continual) protects what an earlier adapter has learned. "
                "Give --adapter."
            )

    @classmethod
    def chosen(cls, given: Mapping[str, Any], usual: Mapping[str, Any], kept: Mapping[str, Any]) -> Self:
        """What is `given` overrides the preset, and that the `usual`. An earlier adapter's are `kept`."""
        preset = defaults.PRESETS.get(given.get("preset", ""), {})
        length = {"tokens": None} if "epochs" in given else {}
        settings = cls(**{**usual, **preset, **kept, **length, **given})
        if any(getattr(settings, name) != value for name, value in kept.items()):
            held = (
                f" on {','.join(kept['targets'])}, and keeps them" if "targets" in kept else ", and keeps it"
            )
            flags = " and ".join(map(flag, kept))
            raise UserError(f"The earlier adapter has rank {kept['rank']}{held}. Leave out {flags}.")
        return settings

    @classmethod
    def recorded(cls, mode: defaults.Mode) -> list[str]:
        """The fields that a run in that mode keeps."""
        of_some = {*defaults.MODE_OPTIONS, *_OF_ROUNDS}
        own = (*mode.options, *_OF_ROUNDS) if mode.in_rounds else mode.options
        return [each.name for each in dataclasses.fields(cls) if each.name in own or each.name not in of_some]

    def budget(self, an_epoch: int) -> int:
        return self.tokens or max(round((self.epochs or 1) * an_epoch), 1)
