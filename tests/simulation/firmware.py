"""The firmware's own source on CPython. The modules that it gets from the chip act on the running board."""

import builtins
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace

from tests.flockcore.checks import wrap

SOURCE = Path(__file__).parents[2] / "firmware"
TICKS = 1 << 30


class Rest(BaseException):
    """Leaves `Node.run`, which keeps nothing between turns, so that another board can run."""


class Reset(BaseException):
    pass


def _rest():
    raise Rest


def _reset():
    raise Reset


def _wrap(size, table, frame, target):
    data = wrap(frame)
    target[1 : 1 + len(data)] = data


class _Pin:
    IN = PULL_UP = None

    def __init__(self, *_):
        pass


def _print_exception(error, file=None):
    if file:
        place = traceback.extract_tb(error.__traceback__, -1)[0]
        file.write(f"Traceback: {place.name}\n{type(error).__name__}: {error}\n".encode())


class Firmware:
    def __init__(self):
        self.board = None  # the one that runs
        self._builtins = vars(builtins) | {
            "__import__": self._import,
            "open": lambda path, mode: self.board.flash.open(path, mode),
        }
        self._modules = {
            "flock": SimpleNamespace(
                borrow=lambda name, collect=True: self._import(name),
                densely=lambda work, name, *_: self._import(name),
                forget=None,
            ),
            "flock.links.wrapping": SimpleNamespace(TABLE=None, wrap=_wrap),
            "flock.memory": SimpleNamespace(free_bytes=lambda: self.board.free_bytes(), is_starved=None),
            "gc": SimpleNamespace(collect=lambda: None, threshold=lambda _: None),
            "machine": SimpleNamespace(
                idle=_rest,
                reset=_reset,
                Pin=_Pin,
                UART=lambda number, baud, **_: self.board.uarts[number].start(baud),
            ),
            "os": SimpleNamespace(
                urandom=lambda count: self.board.world.random.randbytes(count),
                mkdir=lambda _: None,
                statvfs=lambda _: (4096, 4096, 500, 400),
                ilistdir=lambda folder: self.board.flash.list(folder),
                remove=lambda path: self.board.flash.remove(path),
                rename=lambda old, new: self.board.flash.rename(old, new),
            ),
            "sys": SimpleNamespace(print_exception=_print_exception, modules={}),
            "time": SimpleNamespace(
                ticks_ms=lambda: (self.board.clock + self.board.epoch) % TICKS,
                ticks_us=lambda: 1000 * (self.board.clock + self.board.epoch) % TICKS,
                ticks_diff=lambda late, early: (late - early + TICKS // 2) % TICKS - TICKS // 2,
            ),
        }
        stages = self._modules["flock"].stages = self._import("flock.stages")
        stages.load = lambda *settings: self.board.load(*settings)
        self.CALLS = self._import("flock.calls").CALLS
        self.Node = self._import("flock.node").Node
        self.Wires = self._import("flock.links.wires").Wires

    def _import(self, name, *details):
        if name not in self._modules:
            if not name.startswith("flock."):
                return __import__(name, *details)
            path = SOURCE / name.replace(".", "/")
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            module = self._modules[name] = ModuleType(name)
            module.__builtins__ = self._builtins
            exec(compile(path.read_text("utf-8"), path, "exec"), vars(module))
        return self._modules[name]
