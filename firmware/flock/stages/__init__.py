"""A board's stages. Those of espflock.models.reference take the same steps, under the same names."""

from flock import borrow

if False:
    from array import array
    from typing import Any

FOLDER = "/espflock/stages"

roomy = False  # with PSRAM, a matrix can lie in fewer pieces, and so takes fewer calls


def path_of(key: str) -> str:
    int(key, 16)  # raises for any name that could leave the folder
    return FOLDER + "/" + key


def load(*settings: object) -> "list[Any]":
    """As `flock.stages.loader.load`, which then leaves the heap."""
    stages: list[Any] = borrow("flock.stages.loader").load(*settings)
    return stages


class Scratch:
    """The working vectors that a board's stages share, and their workload. The loader fills it."""

    if False:
        context: int
        in_flight: int
        streams: int
        training: bool
        input: bytearray  # of the projection at hand
        exponent: int  # of `input`
        ratios: bytearray
        shift: int  # from `input` to the odd numbers behind `ratios`
        first: bytearray
        second: bytearray
        third: bytearray
        packed: bytearray
        scores: array[int]
        gradients: bytearray
        weights: bytearray
        embedding: Any  # its matrix, for a tied head
        powers: array[int]  # 2**(-i / 256) in Q15
