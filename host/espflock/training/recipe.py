"""Everything about training that the adapter depends on, beside the model and the text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from espflock import defaults
from espflock.errors import UserError, check_range
from espflock.models.adapter import MAX_RANK, Adapter, check_targets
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
}


@dataclass(frozen=True)
class Recipe:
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

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(f"--{name.replace('_', '-')}", value, *limits)
        if self.schedule not in defaults.SCHEDULES:
            raise UserError(f"--schedule is '{self.schedule}'. Choose from {', '.join(defaults.SCHEDULES)}.")
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", check_targets(names))

    def budget(self, an_epoch: int) -> int:
        return self.tokens or max(round((self.epochs or 1) * an_epoch), 1)


def choose_recipe(preset: str | None, options: Mapping[str, Any], earlier: Adapter | None) -> Recipe:
    """An option that is not None overrides the preset. An earlier adapter fixes the rank and the targets."""
    if preset is not None and preset not in defaults.PRESETS:
        raise UserError(f"--preset is '{preset}'. Choose from {', '.join(defaults.PRESETS)}.")
    given = {name: value for name, value in options.items() if value is not None}
    if "epochs" in given and given.setdefault("tokens", None):
        raise UserError("Both --epochs and --tokens say how long to train. Give one of them.")
    fixed: dict[str, Any] = {"rank": earlier.rank, "targets": earlier.targets} if earlier else {}
    recipe = Recipe(**defaults.PRESETS.get(preset or "", {}) | fixed | given)
    if earlier and (recipe.rank, recipe.targets) != (earlier.rank, earlier.targets):
        raise UserError(
            f"The earlier adapter has rank {earlier.rank} on {','.join(earlier.targets)}, and keeps them. "
            "Leave out --rank and --targets."
        )
    if recipe.ewc and not earlier:
        raise UserError(
            "EWC (--ewc, --preset continual) protects what an earlier adapter has learned. Give --adapter."
        )
    return recipe
