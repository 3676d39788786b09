"""Records the kernel calls of the firmware's stages."""

import ast
import contextlib
import sys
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

        sys.modules["flock.stages.records"] = _RECORDS
        sys.modules["uctypes"] = SimpleNamespace(addressof=lambda _: 0)
        from flock.stages import finishing, linker

        finishing.read_code = list

        # So the steps run as the plain Python in which they are written.
        sequencer = SimpleNamespace(value=list, names={}, words=[], objects=[])
        linker.link = lambda limits: vars(limits).update(
            sequencer=sequencer, new=lambda kind: kind(), add=list
        )
        yield stages, calls


class _Record:
    def __getattr__(self, name):
        return 0


def _elements(kind):
    return lambda buffer: memoryview(buffer).cast("B").cast(kind)


_RECORDS = SimpleNamespace(
    Record=_Record,
    Sequencer=None,
    compiled=lambda function: function,
    uint8=_elements("B"),
    int16=_elements("h"),
    int32=_elements("i"),
)


def chunk_of(stage, position, keep, top_k=0, is_scored=True):
    """Of one token, for the board of that stage. The head scores it if it is kept, and otherwise samples."""
    chunk, head = stage.chunk, stage
    while head.following:
        head = head.following
    (token,) = chunk.tokens = list(chunk.pool)
    token.x[:] = position.to_bytes(len(token.x), "little")
    chunk.position, chunk.keep, chunk.rate, chunk.clip = position, keep, 2621, 16
    token.position, token.place, token.target = position, position * bool(chunk.kept), 1
    head.unscored, head.weight, head.draws, head.temperature, head.top_k = (
        not is_scored,
        256,
        not keep,
        4096,
        top_k,
    )
    return chunk


def all_steps(work, chunk):
    work(chunk)


def by_module(kernels, function_named):
    modules = {}
    for name, (stem, _) in kernels.items():
        modules.setdefault(stem, {})[name] = function_named(name)
    return modules


def copied(arguments):
    """A buffer that is passed twice stays one buffer."""
    copies = {id(a): a if isinstance(a, int) else bytearray(a) for a in arguments}
    return tuple(copies[id(a)] for a in arguments)
