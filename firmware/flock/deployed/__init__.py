"""What `flock.sensor`, `flock.rounds` and `flock.writer` need in order to run in the owner's program.

Its modules are borrowed, since an ESP32-C3 has no heap to spare.
"""

from flock import borrow, densely

FOLDER = "/espflock/model/"
KERNELS = densely(borrow("flock.tier").choose, False)  # now, since Wi-Fi may take the memory that they need
