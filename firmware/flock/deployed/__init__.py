"""What `flock.sensor`, `flock.rounds` and `flock.writer` need in order to run in the owner's program.

Its modules are borrowed, since an ESP32-C3 has no heap to spare.
"""

import gc

from flock import borrow, densely

if False:
    from typing import Any

FOLDER = "/espflock/model/"


def choose() -> "dict[str, Any]":
    gc.threshold(1024)  # denser still, since a model may fill a C3
    return borrow("flock.tier").choose(False)  # type: ignore[no-any-return]


KERNELS = densely(choose)  # now, since Wi-Fi may take the memory that they need
del choose
