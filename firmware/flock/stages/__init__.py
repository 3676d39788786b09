"""A board's stages, with one module for each kind. Those of espflock.models.stages take the same steps.

A kind's module has a class `Stage`, and `needs(header, limits)`. That gives the scratch that the stage
needs: the number of working vectors, their width, and the elements of `scores` and of `gradients`.
The loader drops `needs` and the constructor once they have run.
"""

from flock import borrow

if False:
    from typing import Any

FOLDER = "/espflock/stages"


def path_of(key: str) -> str:
    int(key, 16)  # raises for any name that could leave the folder
    return FOLDER + "/" + key


def load(*settings: object) -> "list[Any]":
    """As `flock.stages.loader.load`, which then leaves the heap."""
    stages: list[Any] = borrow("flock.stages.loader").load(*settings)
    return stages
