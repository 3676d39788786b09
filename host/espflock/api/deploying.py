"""Leaving a model on boards, and fetching what they learn."""


def deploy() -> None:
    raise NotImplementedError


def pull() -> None:
    raise NotImplementedError
