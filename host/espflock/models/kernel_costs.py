"""The instructions that each kernel executes, fitted under QEMU by tests/models/fit_kernel_costs.py."""

from typing import NamedTuple


class Call(NamedTuple):
    kernel: str  # or one of the names in `_OPTIONS`
    width: float
    rows: float  # of a matrix or a factor; panels for `transposed`; runs for a softmax; sums for `spread`
    runs: int = 1  # vectors that `dots` or `mix` takes through the rows


_Costs = tuple[float, float, float, float]
_COLUMNS = (("xtensawin", "viper"), ("xtensawin", "native"), ("rv32imc", "viper"), ("rv32imc", "native"))

# For each column: instructions a call; and in each run, a column, a row, and an element of a row.
_COSTS: dict[str, tuple[_Costs, ...]] = {
    "consolidate": ((62, 0, 0, 62), (106, 0, 0, 13), (74, 0, 0, 58), (115, 0, 0, 15)),
    "descend": ((52, 0, 0, 70), (78, 0, 0, 17), (64, 0, 0, 71), (89, 0, 0, 20)),
    "dots": ((113, 0, 36, 14.46), (129, 3.1, 2, 3.76), (127, 0, 37, 14.21), (128, 3.4, 3, 3.76)),
    "draw": ((376, 0, 0, 48.08), (227, 0, 0, 9.03), (376, 0, 0, 47.05), (227, 0, 0, 10.03)),
    "largest": ((59, 0, 0, 27.02), (58, 0, 0, 5.02), (68, 0, 0, 24.02), (67, 0, 0, 6.02)),
    "lookup": ((47, 0, 0, 24), (87, 0, 0, 9), (60, 0, 0, 25), (96, 0, 0, 11)),
    "mix": ((182, 0, 37, 15.2), (210, 5.1, 3, 3.79), (197, 0, 39, 14.19), (216, 4.9, 4, 4.07)),
    "multiply": ((66, 0, 0, 29), (91, 0, 0, 8), (82, 0, 0, 34), (98, 0, 0, 11)),
    "narrow": ((528, 0, 0, 75.93), (156, 0, 0, 22), (504, 0, 0, 69.93), (230, 0, 0, 27.99)),
    "normalise": ((576, 0, 0, 65.53), (248, 0, 0, 19.13), (539, 0, 0, 70.47), (250, 0, 0, 24.13)),
    "normalise_backward": ((130, 0, 0, 69), (126, 0, 0, 19), (137, 0, 0, 74), (126, 0, 0, 24)),
    "outer": ((56, 0, 25, 25), (87, 0, 11, 5.5), (70, 0, 28, 24), (96, 0, 13, 5.75)),
    "pack": ((200, 0, 0, 56.32), (111, 0, 0, 19), (202, 0, 0, 54.29), (134, 0, 0, 24.07)),
    "pack_sum": ((203, 0, 0, 96.23), (129, 0, 0, 31), (207, 0, 0, 92.14), (140, 0, 0, 37.26)),
    "prepare": ((172, 0, 0, 90.22), (121, 0, 0, 15.02), (181, 0, 0, 90.23), (131, 0, 0, 17.05)),
    "prepare_scaled": ((202, 0, 0, 108.14), (124, 0, 0, 21.01), (211, 0, 0, 106.14), (136, 0, 0, 23.03)),
    "product": ((112, 0, 50, 6.94), (121, 0, 15, 2.06), (123, 0, 49, 6.87), (147, 0, 7, 3.25)),
    "recall": ((108, 0, 0, 22), (115, 0, 0, 8), (117, 0, 0, 23), (125, 0, 0, 11)),
    "relu": ((42, 0, 0, 34), (77, 0, 0, 12), (55, 0, 0, 36), (86, 0, 0, 14)),
    "relu_gradient": ((42, 0, 0, 50), (77, 0, 0, 19), (55, 0, 0, 54), (86, 0, 0, 21)),
    "remember": ((101, 0, 0, 35), (116, 0, 0, 11), (108, 0, 0, 34), (121, 0, 0, 13)),
    "rescale": ((81, 0, 0, 37), (100, 0, 0, 11), (93, 0, 0, 36), (109, 0, 0, 12)),
    "rotate": ((731, 0, 0, 77.56), (325, 0, 0, 16.04), (714, 0, 0, 66.22), (334, 0, 0, 16.08)),
    "scale": ((132, 0, 0, 87), (122, 0, 0, 15), (143, 0, 0, 73), (129, 0, 0, 21)),
    "softmax": ((132, 0, 118, 121.25), (138, 0, 49, 32.06), (137, 0, 112, 114.22), (145, 0, 42, 36.07)),
    "softmax_backward": ((60, 0, 38, 108), (75, 0, 12, 30), (73, 0, 39, 101), (85, 0, 17, 34)),
    "softmax_fine": ((249, 0, 0, 138.11), (189, 0, 0, 38.02), (249, 0, 0, 132.1), (189, 0, 0, 42.03)),
    "spread": ((1317, 132, 70, 36.6), (337, 18, 23, 6.66), (1187, 100, 61, 33.96), (406, 50, 19, 9.05)),
    "swiglu": ((106, 0, 0, 121), (141, 0, 0, 36), (125, 0, 0, 115), (143, 0, 0, 34)),
    "swiglu_gradients": ((106, 0, 0, 164), (141, 0, 0, 49), (125, 0, 0, 155), (143, 0, 0, 47)),
    "tally": ((67, 0, 0, 34), (96, 0, 0, 8), (78, 0, 0, 29), (102, 0, 0, 9)),
    "transposed": ((0, 14.6, 0, 118.98), (0, 2.4, 48, 39.21), (0, 15, 0, 119.01), (0, 3.2, 18, 54.47)),
    "unpack": ((51, 0, 0, 20), (73, 0, 0, 6), (66, 0, 0, 22), (81, 0, 0, 9)),
}  # fmt: skip

# Where the vector tier differs from the native one: the ordinary instructions that take as long.
_VECTOR_COSTS: dict[str, _Costs] = {
    "dots": (103, 2.1, 9, 0.523),
    "mix": (210, 6.2, 4, 0.594),
    "narrow": (214, 0, 0, 4.88),
    "pack": (170, 0, 0, 2.89),
    "pack_sum": (229, 0, 0, 7.55),
    "prepare": (181, 0, 0, 2.79),
    "prepare_scaled": (161, 0, 0, 12.85),
    "product": (149, 0, 11, 0.328),
    "spread": (510, 2.2, 5, 1.67),
    "transposed": (118, 16, 7, 6.15),
}

# Each kernel's parameters, and its `Call`'s width, rows and runs in terms of them.
_SIZES: dict[str, tuple[str, ...]] = {
    "consolidate": ("i, v, masters, steps, prior, importance", "i"),
    "descend": ("i, v, masters, steps", "i"),
    "dots": ("row, x, out, count, width, vectors", "width", "count", "vectors"),
    "draw": (
        "i, v, probabilities, mass, stream, position, limits",
        "(i >> 1)",
    ),  # it stops halfway, on average
    "largest": ("i, source", "i"),
    "lookup": ("i, v, w, start, out", "i"),
    "mix": ("row, out, first, weights, count, width, vectors, add", "width", "count", "vectors"),
    "multiply": ("i, a, b, out", "i"),
    "narrow": ("i, v, source, first, out, bits, mass", "i"),
    "normalise": ("i, v, x, gain, unit, out", "i"),
    "normalise_backward": ("i, v, gradient, unit, out", "i"),
    "outer": ("total, x, weights, count, width", "width", "count"),
    "pack": ("i, v, source, x, add", "i"),
    "prepare": ("i, v, source, scales, t", "i"),
    "product": ("w, t, out, scales, row, last, columns", "columns", "(last - row)"),
    "recall": ("i, v, sums, position, out, first", "i"),
    "relu": ("i, x, gradient, out", "i"),
    "remember": ("i, v, source, first, cache, position", "i"),
    "rotate": ("x, v, steps, head_size, width", "width"),
    "scale": ("i, v, gradient, clip, down, out", "i"),
    "softmax": ("i, v, scores, vectors, powers, bits, fine", "i", "vectors"),
    "softmax_backward": ("i, v, probabilities, gradients", "i", "v"),
    "spread": ("i, v, weights, vectors, count, group, sums", "group", "(count * i)"),
    "swiglu": ("i, v, gate, up, out, sigmoids", "i"),
    "tally": ("i, v, source, least, by_mass", "i"),
    "transposed": ("w, t, out, row, last, columns", "columns", "(last - row + 15 >> 4)"),
    "unpack": ("i, x, out", "i"),
}

# A kernel with options: the name that it goes by with each, and the test for it. The last that holds counts.
_OPTIONS = {
    "pack": {"pack_sum": "add"},
    "prepare": {"prepare_scaled": "not isinstance(scales, int)", "rescale": "not v"},
    "relu": {"relu_gradient": "not isinstance(gradient, int)"},
    "softmax": {"softmax_fine": "fine"},
    "swiglu": {"swiglu_gradients": "v"},
}


def _pads_rows(kernel: str, architecture: str, tier: str) -> bool:
    """RV32's native product works on all 16 rows of a panel at once, and so does the vector unit's."""
    return kernel == "product" and (architecture, tier) in (("rv32imc", "native"), ("xtensawin", "vector"))


def _costs(name: str, architecture: str, tier: str) -> tuple[_Costs, _Costs | None]:
    """Those of the tier's ordinary code, and of the vector unit's if it has some."""
    if tier == "vector":
        return _costs(name, architecture, "native")[0], _VECTOR_COSTS.get(name)
    return _COSTS[name][_COLUMNS.index((architecture, tier))], None


def instructions(call: Call, architecture: str, tier: str) -> float:
    rows = call.rows + -call.rows % 16 * _pads_rows(call.kernel, architecture, tier)

    def total(costs: _Costs, width: float) -> float:
        fixed, a_column, a_row, an_element = costs
        return fixed + call.runs * (width * a_column + rows * (a_row + width * an_element))

    ordinary, vector = _costs(call.kernel, architecture, tier)
    rest = call.width % _lanes(call.kernel)
    if not vector or rest == call.width:
        return total(ordinary, call.width)
    return total(vector, call.width - rest) + total(ordinary, rest) - total(ordinary, 0)


def _lanes(kernel: str) -> int:
    """The vector unit leaves the rest of a width to ordinary code. That of `spread` is no vector's length."""
    return 1 if kernel == "spread" else 8


def formulas(architecture: str, tier: str) -> dict[str, str]:
    """For each kernel, the source of a lambda that takes its arguments and gives its instructions.

    They use only integers, so that MicroPython evaluates them without making garbage.
    """

    def formula(name: str, width: str, rows: str = "1", runs: str = "1") -> str:
        if _pads_rows(name, architecture, tier):
            rows = f"({rows} + 15 & -16)"

        def total(costs: _Costs, width: str) -> str:
            a_column, a_row, an_element = (round(cost * 128) for cost in costs[1:])
            a_run = f"{width} * {a_column} + {rows} * ({a_row} + {width} * {an_element}) + 64 >> 7"
            return f"{round(costs[0])} + {runs} * ({a_run})"

        (ordinary, vector), lanes = _costs(name, architecture, tier), _lanes(name)
        if not vector:
            return total(ordinary, width)
        rest = total((0, ordinary[1], 0, ordinary[3]), f"({width} % {lanes})")
        both = f"{total(vector, f'({width} & -{lanes})')} + {rest}"
        return f"({total(ordinary, width)} if {width} < {lanes} else {both})"

    lambdas = {}
    for kernel, (parameters, *sizes) in _SIZES.items():
        body = formula(kernel, *sizes)
        for name, test in _OPTIONS.get(kernel, {}).items():
            body = f"{formula(name, *sizes)} if {test} else {body}"
        lambdas[kernel] = f"lambda {parameters}: {body}"
    return lambdas
