"""Everything that a run's adapter depends on. `run.json` keeps it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from espflock import defaults
from espflock.errors import UserError, check_range
from espflock.models.adapter import MAX_RANK, check_targets
from espflock.models.reference.fixed import MAX_CLIP

_RANGES = {
    "tokens": (1, 10**9),
    "epochs": (0.001, 10**6),
    "seed": (0, defaults.MAX_SEED),
    "rank": (1, MAX_RANK),
    "rate": (0.0001, 0.25),
    "batch": (1, 256),
    "weight_decay": (0, 5),
    "clip": (1, MAX_CLIP),
    "ewc": (0, 100),
    "val_every": (1, 10**9),
    "patience": (0, 1000),
    "rounds": (1, 10**6),
    "fraction": (0.001, 1),
    "anchor": (1, 10**4),
    "max_anchor": (1, 10**4),
}
_CHOICES = {
    "mode": defaults.TRAINING_MODES,
    "preset": defaults.PRESETS,
    "schedule": defaults.SCHEDULES,
    "cadence": defaults.CADENCES,
}
# Recorded in every mode of rounds, beside that mode's own options.
_OF_ROUNDS = ("mode", "more_data", "client_count", "aggregate", "learned_rows", "replay")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = ""
    data: str | None = None  # None: the rows that `learn` gave deployed boards
    more_data: Sequence[str] = ()  # further texts, each a group like the first
    val: str | None = None
    adapter: str | None = None
    tokenizer: str | None = None
    trust_tokenizer: bool = False
    context: int | None = None
    prompt: str = ""
    mode: str = defaults.TRAINING_MODES[0]
    preset: str | None = None

    tokens: int | None = defaults.TRAINING_TOKENS
    epochs: float | None = None  # in place of `tokens`
    seed: int = 0
    rank: int = defaults.RANK
    targets: tuple[str, ...] = defaults.TARGETS
    rate: float = defaults.RATE
    schedule: str = defaults.SCHEDULES[0]
    batch: int = 1
    weight_decay: float = 0
    clip: int = MAX_CLIP
    ewc: float = 0
    val_every: int | None = None
    patience: int = defaults.PATIENCE

    group: str | None = None
    client_count: int | None = None  # for data without groups
    learned_rows: Mapping[str, Sequence[int]] | None = None  # of each deployed board, when the run began
    boards: str | None = None  # that --reference stands for
    checkpoint_board: str | None = None
    evaluation_board: str | None = None
    rounds: int | None = None  # in place of a number of tokens or epochs
    fraction: float = 1.0
    cadence: str = defaults.CADENCES[0]
    anchor: int = defaults.ANCHOR
    max_anchor: int = defaults.MAX_ANCHOR
    meta_controller: bool = True
    aggregate: str | None = None
    replay: str | None = None  # the run whose rounds are repeated

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(flag(name), value, *limits)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise UserError(f"{flag(name)} is '{value}'. Choose from {', '.join(choices)}.")
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", check_targets(names))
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
