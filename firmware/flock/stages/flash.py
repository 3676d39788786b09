"""A matrix's store whose last pieces stay on flash. The loader has verified their file."""

if False:
    from collections.abc import Sequence
    from typing import Any


class Store:
    def __init__(self, held: "Sequence[bytearray]", scratch: "Any", file: "Any", *places: int) -> None:
        self.held = held  # the first pieces
        self.scratch = scratch
        self.file = file
        self.start, self.size, self.end = places  # of the matrix in the file, and of a whole piece

    def __getitem__(self, piece: int) -> "Any":
        if piece < len(self.held):
            return self.held[piece]
        start = piece * self.size + self.start
        self.file.seek(start)
        self.file.readinto(self.scratch.piece, min(self.size, self.end - start))
        return self.scratch.piece
