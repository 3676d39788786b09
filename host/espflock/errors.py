"""The two failures that reach a user as a message, with no traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure. Exit code 2."""


class RunError(Exception):
    """A run that began and failed. Exit code 1."""


def check_range(option: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise UserError(f"{option} is {value}. Give a value from {lowest:,} to {highest:,}.")
