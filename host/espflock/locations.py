"""Where shipped files, caches and keys are."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """`firmware` or `boards`: inside the package in a wheel, at the root in a checkout."""
    packaged = _PACKAGE / name
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / name


def cache_dir() -> Path:
    """Holds what can be downloaded or built again."""
    home = os.environ.get("ESPFLOCK_HOME")
    return Path(home) / "cache" if home else platformdirs.user_cache_path("espflock")


def state_dir() -> Path:
    """Holds what cannot be made again."""
    return Path(os.environ.get("ESPFLOCK_HOME") or platformdirs.user_data_path("espflock"))
