"""The instructions that each kernel executes, fitted under QEMU by tests/models/fit_kernel_costs.py."""

from typing import NamedTuple


class Call(NamedTuple):
    kernel: str  # or one of the names in `_OPTIONS`
    width: float
    rows: float  # of a matrix or a factor; panels for `transposed`; runs for a softmax; sums for `spread`
    runs: int = 1  # vectors that `dots` or `mix` takes through the rows


_COLUMNS = (("xtensawin", "viper"), ("xtensawin", "native"), ("rv32imc", "viper"), ("rv32imc", "native"))

# For each column: instructions a call; and in each run, a column, a row, and an element of a row.
_COSTS: dict[str, tuple[tuple[float, float, float, float], ...]] = {
    "consolidate": ((67, 0, 0, 62), (51, 0, 0, 13), (78, 0, 0, 58), (58, 0, 0, 15)),
    "descend": ((57, 0, 0, 70), (40, 0, 0, 17), (68, 0, 0, 71), (48, 0, 0, 20)),
    "dots": ((113, 0, 36, 14.46), (68, 3.1, 2, 3.8), (127, 0, 37, 14.21), (76, 3.4, 3, 3.79)),
    "draw": ((322, 0, 0, 29), (145, 0, 0, 6), (338, 0, 0, 28), (144, 0, 0, 7)),
    "largest": ((114, 0, 0, 22.06), (41, 0, 0, 5.01), (113, 0, 0, 19.05), (49, 0, 0, 6.01)),
    "lookup": ((47, 0, 0, 24), (39, 0, 0, 9), (60, 0, 0, 25), (47, 0, 0, 11)),
    "mix": ((176, 0, 37, 15.1), (115, 5.3, 3, 3.8), (191, 0, 39, 14.1), (128, 5, 4, 4.07)),
    "multiply": ((66, 0, 0, 29), (52, 0, 0, 8), (82, 0, 0, 34), (57, 0, 0, 11)),
    "narrow": ((509, 0, 0, 75.99), (195, 0, 0, 21.91), (487, 0, 0, 70), (182, 0, 0, 27.93)),
    "normalise": ((597, 0, 0, 65.33), (196, 0, 0, 19.09), (556, 0, 0, 70.31), (196, 0, 0, 24.09)),
    "normalise_backward": ((130, 0, 0, 71), (77, 0, 0, 19), (137, 0, 0, 76), (77, 0, 0, 24)),
    "outer": ((56, 0, 25, 25), (38, 0, 12, 5.5), (70, 0, 28, 24), (47, 0, 13, 5.75)),
    "pack": ((374, 0, 0, 55.38), (123, 0, 0, 18.86), (363, 0, 0, 53.42), (125, 0, 0, 23.86)),
    "pack_sum": ((309, 0, 0, 94.87), (137, 0, 0, 30.95), (306, 0, 0, 90.89), (128, 0, 0, 36.96)),
    "prepare": ((183, 0, 0, 90.18), (79, 0, 0, 15.03), (191, 0, 0, 90.19), (84, 0, 0, 17.04)),
    "prepare_scaled": ((201, 0, 0, 108.12), (83, 0, 0, 21.02), (210, 0, 0, 106.12), (87, 0, 0, 23.02)),
    "product": ((112, 0, 50, 6.94), (55, 0, 15, 2.06), (123, 0, 49, 6.87), (82, 0, 7, 3.25)),
    "recall": ((108, 0, 0, 22), (60, 0, 0, 8), (117, 0, 0, 23), (68, 0, 0, 11)),
    "relu": ((42, 0, 0, 34), (38, 0, 0, 12), (55, 0, 0, 36), (45, 0, 0, 14)),
    "relu_gradient": ((42, 0, 0, 50), (38, 0, 0, 19), (55, 0, 0, 54), (45, 0, 0, 21)),
    "remember": ((101, 0, 0, 35), (58, 0, 0, 11), (108, 0, 0, 34), (64, 0, 0, 13)),
    "rescale": ((81, 0, 0, 37), (53, 0, 0, 11), (93, 0, 0, 36), (61, 0, 0, 12)),
    "rotate": ((774, 0, 0, 74.04), (296, 0, 0, 15.23), (751, 0, 0, 62.97), (292, 0, 0, 15.06)),
    "scale": ((137, 0, 0, 87), (66, 0, 0, 17), (147, 0, 0, 73), (72, 0, 0, 21)),
    "softmax": ((124, 0, 119, 121.36), (69, 0, 48, 32.08), (130, 0, 114, 114.32), (75, 0, 43, 36.11)),
    "softmax_backward": ((65, 0, 38, 108), (35, 0, 15, 30), (77, 0, 39, 101), (44, 0, 17, 34)),
    "softmax_fine": ((300, 0, 0, 138), (130, 0, 0, 38), (294, 0, 0, 132), (139, 0, 0, 42)),
    "spread": ((0, 590.9, 89, 29.66), (0, 153, 27, 5.47), (0, 517, 77, 27.78), (0, 175, 23, 7.53)),
    "swiglu": ((106, 0, 0, 121), (80, 0, 0, 36), (125, 0, 0, 115), (88, 0, 0, 34)),
    "swiglu_gradients": ((106, 0, 0, 164), (80, 0, 0, 49), (125, 0, 0, 155), (88, 0, 0, 47)),
    "tally": ((72, 0, 0, 34), (46, 0, 0, 8), (82, 0, 0, 29), (53, 0, 0, 9)),
    "transposed": ((0, 14.9, 0, 119.49), (0, 1.8, 27, 39.49), (0, 15.8, 0, 119.52), (0, 2.7, 5, 54.68)),
    "unpack": ((51, 0, 0, 20), (42, 0, 0, 6), (66, 0, 0, 22), (49, 0, 0, 9)),
}  # fmt: skip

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
    """RV32's native product works on all 16 rows of a panel at once."""
    return (kernel, architecture, tier) == ("product", "rv32imc", "native")


def instructions(call: Call, architecture: str, tier: str) -> float:
    fixed, a_column, a_row, an_element = _COSTS[call.kernel][_COLUMNS.index((architecture, tier))]
    rows = call.rows + -call.rows % 16 * _pads_rows(call.kernel, architecture, tier)
    return fixed + call.runs * (call.width * a_column + rows * (a_row + call.width * an_element))


def formulas(architecture: str, tier: str) -> dict[str, str]:
    """For each kernel, the source of a lambda that takes its arguments and gives its instructions.

    They use only integers, so that MicroPython evaluates them without making garbage.
    """

    def formula(name: str, width: str, rows: str = "1", runs: str = "1") -> str:
        fixed, *rest = _COSTS[name][_COLUMNS.index((architecture, tier))]
        a_column, a_row, an_element = (round(cost * 128) for cost in rest)
        if _pads_rows(name, architecture, tier):
            rows = f"({rows} + 15 & -16)"
        a_run = f"{width} * {a_column} + {rows} * ({a_row} + {width} * {an_element}) >> 7"
        return f"{round(fixed)} + {runs} * ({a_run})"

    lambdas = {}
    for kernel, (parameters, *sizes) in _SIZES.items():
        body = formula(kernel, *sizes)
        for name, test in _OPTIONS.get(kernel, {}).items():
            body = f"{formula(name, *sizes)} if {test} else {body}"
        lambdas[kernel] = f"lambda {parameters}: {body}"
    return lambdas
