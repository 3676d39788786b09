"""Tuning with one group of the data to a board."""


def federate() -> None:
    raise NotImplementedError
