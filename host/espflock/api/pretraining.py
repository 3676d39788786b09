"""Making a base classifier on the PC."""


def pretrain() -> None:
    raise NotImplementedError


def import_classifier() -> None:
    raise NotImplementedError
