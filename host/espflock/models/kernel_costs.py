"""The instructions that each viper kernel executes, fitted to counts under QEMU."""

from typing import NamedTuple


class Call(NamedTuple):
    kernel: str  # `pack_sum`, `prepare_scaled` and `swiglu_slopes` are kernels with their option set
    width: float
    rows: float  # of a matrix or a factor; panels for `transposed`; runs for a softmax; otherwise 1


_ARCHITECTURES = ("xtensawin", "rv32imc")

# For each architecture: instructions a call, a row, and an element of a row.
_COSTS: dict[str, tuple[tuple[float, float, float], ...]] = {
    "descend": ((118, 0, 106.0), (130, 0, 96.0)),
    "dots": ((98, 36, 14.5), (112, 37, 14.3)),
    "draw": ((242, 0, 29.0), (264, 0, 28.0)),
    "largest": ((183, 0, 22.0), (170, 0, 19.0)),
    "lookup": ((47, 0, 24.0), (60, 0, 25.0)),
    "mix": ((101, 36, 15.3), (117, 38, 14.3)),
    "multiply": ((66, 0, 29.0), (82, 0, 34.0)),
    "narrow": ((518, 0, 75.9), (494, 0, 70.0)),
    "normalise": ((623, 0, 64.8), (576, 0, 69.9)),
    "normalise_backward": ((130, 0, 71.0), (137, 0, 76.0)),
    "outer": ((56, 25, 25.0), (70, 28, 24.0)),
    "pack": ((370, 0, 55.4), (361, 0, 53.4)),
    "pack_sum": ((325, 0, 94.6), (321, 0, 90.7)),
    "prepare": ((215, 0, 90.2), (219, 0, 90.2)),
    "prepare_scaled": ((194, 0, 108.4), (200, 0, 106.4)),
    "product": ((135, 50, 6.9), (144, 49, 6.9)),
    "remember": ((99, 0, 35.0), (106, 0, 34.0)),
    "rotate": ((527, 0, 76.8), (519, 0, 65.5)),
    "softmax": ((86, 153, 117.2), (95, 141, 113.2)),
    "softmax_backward": ((65, 38, 108.0), (77, 39, 101.0)),
    "swiglu": ((108, 0, 121.0), (124, 0, 115.0)),
    "swiglu_slopes": ((129, 0, 164.0), (142, 0, 155.0)),
    "transposed": ((0, 0, 122.8), (0, 0, 123.1)),
    "unpack": ((51, 0, 20.0), (66, 0, 22.0)),
}


# Each kernel's parameters, and its `Call`'s width and rows in terms of them.
_SIZES = {
    "descend": ("i, v, masters, gradient", "i", "1"),
    "dots": ("row, x, out, count, width, vectors", "width", "count * vectors"),
    "draw": ("i, v, shares, stream, position, otherwise", "(i >> 1)", "1"),  # it stops halfway, on average
    "largest": ("i, source", "i", "1"),
    "lookup": ("i, v, w, start, out", "i", "1"),
    "mix": ("row, out, first, weights, count, width, vectors, add", "width", "count * vectors"),
    "multiply": ("i, a, b, out", "i", "1"),
    "narrow": ("i, v, source, first, out, bits, mass", "i", "1"),
    "normalise": ("i, v, x, gain, unit, out", "i", "1"),
    "normalise_backward": ("i, v, slope, unit, out", "i", "1"),
    "outer": ("total, x, weights, count, width", "width", "count"),
    "pack": ("i, v, source, x, add", "i", "1"),
    "prepare": ("i, v, source, scales, t", "i", "1"),
    "product": ("w, t, out, scales, row, last, columns", "columns", "(last - row)"),
    "remember": ("i, v, source, first, cache, position", "i", "1"),
    "rotate": ("x, v, steps, head_size, width", "width", "1"),
    "softmax": ("i, v, scores, vectors, powers, bits", "i", "vectors"),
    "softmax_backward": ("i, v, shares, slopes", "i", "v"),
    "swiglu": ("i, v, gate, up, out, sigmoids", "i", "1"),
    "transposed": ("w, t, out, row, last, columns", "columns", "(last - row + 15 >> 4)"),
    "unpack": ("i, x, out", "i", "1"),
}

# A kernel with an option: the name that it then goes by, and the test for the option.
_OPTIONS = {
    "pack": ("pack_sum", "add"),
    "prepare": ("prepare_scaled", "not isinstance(scales, int)"),
    "swiglu": ("swiglu_slopes", "v"),
}


def _costs(kernel: str, architecture: str, tier: str) -> tuple[float, float, float]:
    return _COSTS[kernel][_ARCHITECTURES.index(architecture)]


def instructions(call: Call, architecture: str, tier: str = "viper") -> float:
    fixed, a_row, an_element = _costs(call.kernel, architecture, tier)
    return fixed + call.rows * (a_row + call.width * an_element)


def formulas(architecture: str, tier: str) -> dict[str, str]:
    """For each kernel, the source of a lambda that takes its arguments and gives its instructions.

    They use only integers, so that MicroPython evaluates them without making garbage.
    """

    def formula(name: str, width: str, rows: str) -> str:
        fixed, a_row, an_element = _costs(name, architecture, tier)
        return f"{round(fixed)} + ({rows} * ({round(a_row * 32)} + {width} * {round(an_element * 32)}) >> 5)"

    lambdas = {}
    for kernel, (parameters, width, rows) in _SIZES.items():
        body = formula(kernel, width, rows)
        if kernel in _OPTIONS:
            name, test = _OPTIONS[kernel]
            body = f"{formula(name, width, rows)} if {test} else {body}"
        lambdas[kernel] = f"lambda {parameters}: {body}"
    return lambdas
