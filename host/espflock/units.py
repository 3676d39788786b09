"""Sizes, rates, durations and commands for people."""

import os
import shlex
import subprocess


def command_text(*arguments: str) -> str:
    """Quoted for this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["espflock", *arguments])


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.{int(size < 1e5)}f} kB"


def rate_text(rate: float, decimals: int = 1) -> str:
    """A slow rate keeps two digits."""
    return f"{rate:.2g}" if 0 < rate < 10 ** (1 - decimals) else f"{rate:.{decimals}f}"


def duration_text(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
