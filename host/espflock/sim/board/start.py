"""What the interpreter runs at each boot: puts the stand-ins in place, then boots as a chip does.

Everything in this folder is MicroPython.
"""

import sys


def main() -> None:
    import gc

    gc.threshold(32768)  # or the compiler's garbage would scatter the stand-ins over twice the room
    sys.path[0] = __file__.rsplit("/", 2)[0]
    from board import console, flash, heap, imports, metering, repl

    names = ["esp", "esp32", "espnow", "flashbdev", "gc", "machine", "micropython", "neopixel", "network"]
    names += ["os", "select", "sys", "time", "vfs"]
    stand_ins = __import__("board.modules", None, None, ("",))
    for name in names:
        __import__("board.modules." + name)
    flash.mount()
    console.replace_builtins()
    metering.install()

    # Only now, because the stand-ins themselves import the real modules.
    sys.modules.clear()
    for name in names:
        sys.modules[name] = getattr(stand_ins, name)
    for name in ("machine", "os", "select", "sys", "time"):
        sys.modules["u" + name] = sys.modules[name]
    imports.install()
    sys.path[:] = ["", ".frozen", "/lib"]
    sys.argv.clear()

    namespace = globals()
    namespace.clear()
    namespace["__name__"] = "__main__"
    gc.threshold(-1)
    heap.lay_out()
    repl.serve(namespace)


main()
