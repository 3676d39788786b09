"""What `flock.sensor`, `flock.rounds` and `flock.writer` need in order to run in the owner's program."""

from flock import borrow

FOLDER = "/espflock/model/"

try:
    KERNELS = borrow("flock.tier").choose()
except MemoryError:
    raise MemoryError("no room for the kernels: import flock before Wi-Fi starts, and press RESET") from None
