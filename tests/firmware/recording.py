"""Records the kernel calls of the firmware's stages."""

import ast
import contextlib
from types import SimpleNamespace

from tests.firmware import twins
from tests.micropython import run_with_firmware

_PRINT_CALLS = """
from flock.kernels import language, products, vectors
def printing(name, kernel):
    def call(*arguments):
        print((name, [a if isinstance(a, (int, bool)) else bytes(a) for a in arguments]))
        return kernel(*arguments)
    return call
for module in (language, products, vectors):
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


def chunk_of(stage, position, keep, top_k=0):
    """Of one token, for the board of that stage. The head scores it if it is kept, and otherwise samples."""
    from flock.stages import Chunk
    from flock.stages.sampling import limit

    (token,) = tokens = stage.scratch.tokens
    chunk = Chunk(bytearray(position.to_bytes(stage.out_bytes, "little")), tokens, keep)
    token.position, token.target = position, 1
    chunk.scored, chunk.weight, chunk.settings = tokens, 256, (2621, 0, 0, 16, 0)
    if not keep:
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
