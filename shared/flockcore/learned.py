"""The files that hold what a deployed classifier has learned. The board and the host both write them."""

# The magic, a spare word, and the rows given by its last tuning. The blobs in use follow, and then those
# that tuning starts from.
ADAPTER_LAYOUT = "<4sii"
ADAPTER_MAGIC = b"FLT\x01"

ROWS_LAYOUT = "<4sI"  # the magic, and the rows ever given. A class's latest rows follow.
ROWS_MAGIC = b"FLL\x01"

JOURNAL = "/espflock/learned/journal"  # after the magic, a line renames a file or removes one
JOURNAL_MAGIC = b"FLJ1\n"

BLOCK = 4096
MOST_BLOCKS = 64  # of flash, for all copies in the folder `past`
