"""`espflock.api`, imported at its first use. It loads numpy, for which `--help` must not wait."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from espflock.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        return getattr(importlib.import_module("espflock.api"), name)
