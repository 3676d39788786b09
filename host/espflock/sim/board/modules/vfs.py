"""Stands in for `vfs`, so that a quirk of imports holds on every filesystem."""

from vfs import *  # noqa: F403

from ..imports import mount  # type: ignore[no-redef]  # noqa: F401
