"""Runs the firmware's stages on CPython, and records their kernel calls."""

import contextlib

from tests.firmware import twins


@contextlib.contextmanager
def recorded_firmware(kernels):
    """Yields `flock.stages`, and a list that gains each call's name and a copy of its arguments."""
    calls = []

    def recorder(name):
        def call(*arguments):
            calls.append((name, copied(arguments)))
            return getattr(twins, name)(*arguments)

        return call

    with twins.firmware_with(by_module(kernels, recorder)):
        from flock import stages

        yield stages, calls


def by_module(kernels, function_named):
    modules = {}
    for name, (stem, _) in kernels.items():
        modules.setdefault(stem, {})[name] = function_named(name)
    return modules


def copied(arguments):
    """A buffer that is passed twice stays one buffer."""
    copies = {id(a): a if isinstance(a, int) else bytearray(a) for a in arguments}
    return tuple(copies[id(a)] for a in arguments)
