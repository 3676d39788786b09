"""Stands in for `micropython`, because the pool must know the interrupt character."""

from micropython import *  # noqa: F403

from ..outside import registers as _registers


def kbd_intr(character: int) -> None:  # type: ignore[no-redef]
    _registers.interrupt_char = character


def alloc_emergency_exception_buf(size: int) -> None:  # type: ignore[no-redef]
    """The interpreter has a fixed one."""
