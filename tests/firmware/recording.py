"""Records the kernel calls of the firmware's stages."""

import ast
import contextlib
from types import SimpleNamespace

from tests.firmware import twins
from tests.micropython import run_with_firmware

_PRINT_CALLS = """
from flock.kernels import products, vectors
def printing(name, kernel):
    def call(*arguments):
        print((name, [a if isinstance(a, (int, bool)) else bytes(a) for a in arguments]))
        return kernel(*arguments)
    return call
for module in (products, vectors):
    for name in dir(module):
        if type(getattr(module, name)).__name__ == "function":
            setattr(module, name, printing(name, getattr(module, name)))
"""


def calls_of(interpreter, folder, script):
    """Each call's name and arguments, from a real interpreter."""
    calls = map(ast.literal_eval, run_with_firmware(interpreter, folder, _PRINT_CALLS + script).splitlines())
    return [
        (name, [a if isinstance(a, int) else bytearray(a) for a in arguments]) for name, arguments in calls
    ]


@contextlib.contextmanager
def recorded_firmware(kernels):
    """Yields `flock.stages` on CPython, and a list that gains each call's name and copied arguments."""
    calls = []

    def recorder(name):
        def call(*arguments):
            calls.append((name, copied(arguments)))
            return getattr(twins, name)(*arguments)

        return call

    with twins.firmware_with(by_module(kernels, recorder)):
        from flock import stages

        yield stages, calls


def chunk_of(token, position, size, training, top_k=0):
    """The head scores it if it is for `training`, and otherwise samples."""
    from flock.stages import Chunk
    from flock.stages.sampling import limit

    chunk = Chunk(bytearray(token.to_bytes(size, "little")), training)
    chunk.positions[0], chunk.weight, chunk.settings = position, 256, (2621, 0, 0, 16, 0)
    if training:
        chunk.target = 1
    else:
        chunk.sampling = SimpleNamespace(
            temperature=4096, seed=0, number=0, top_k=top_k, top_p=0, limit=top_k and limit
        )
    return chunk


def all_steps(work, chunk):
    step = 0
    while step := work(chunk, step):
        pass


def by_module(kernels, function_named):
    modules = {}
    for name, (stem, _) in kernels.items():
        modules.setdefault(stem, {})[name] = function_named(name)
    return modules


def copied(arguments):
    """A buffer that is passed twice stays one buffer."""
    copies = {id(a): a if isinstance(a, int) else bytearray(a) for a in arguments}
    return tuple(copies[id(a)] for a in arguments)
