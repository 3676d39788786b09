"""The ways in which a chunk can go through a board's stages."""

FORWARD = 0
BACKWARD = 1
UPDATE = 2
