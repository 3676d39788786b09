"""Taking an adapter elsewhere."""


def export() -> None:
    raise NotImplementedError
