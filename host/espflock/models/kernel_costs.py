"""The instructions that each kernel executes, fitted under QEMU by tests/models/fit_kernel_costs.py."""

from typing import NamedTuple


class Call(NamedTuple):
    kernel: str  # or one of the names in `_OPTIONS`
    width: float
    rows: float  # of a matrix or a factor; panels for `transposed`; runs for a softmax; sums for `spread`
    runs: int = 1  # vectors that `dots` or `mix` takes through the rows


CACHE_BYTES = 16384  # half of what a chip has for PSRAM; other data takes the rest
CALLS_A_RUN = 128  # of kernels, that the sequencer makes for one call from Python

_Costs = tuple[float, float, float, float]
_COLUMNS = (("xtensawin", "viper"), ("xtensawin", "native"), ("rv32imc", "viper"), ("rv32imc", "native"))

# For each column: instructions a call; and in each run, a column, a row, and an element of a row.
_COSTS: dict[str, tuple[_Costs, ...]] = {
    "consolidate": ((62, 0, 0, 62), (110, 0, 0, 14), (74, 0, 0, 58), (121, 0, 0, 14)),
    "copy": ((38, 0, 0, 32), (60, 0, 0, 8), (50, 0, 0, 33), (68, 0, 0, 11)),
    "decode": ((52, 0, 0, 122.5), (66, 0, 0, 36), (68, 0, 0, 102.69), (71, 0, 0, 33.94)),
    "decode_5": ((52, 0, 0, 241.63), (66, 0, 0, 83.31), (68, 0, 0, 192.62), (71, 0, 0, 70.13)),
    "descend": ((52, 0, 0, 70), (81, 0, 0, 16), (64, 0, 0, 71), (93, 0, 0, 17)),
    "dots": ((110, 0, 36, 14.48), (133, 3, 2, 3.77), (124, 0, 37, 14.23), (130, 3.4, 3, 3.76)),
    "draw": ((373, 0, 0, 48.1), (226, 0, 0, 9.03), (374, 0, 0, 47.06), (226, 0, 0, 10.03)),
    "largest": ((67, 0, 0, 27), (68, 0, 0, 5), (76, 0, 0, 24), (75, 0, 0, 6)),
    "lookup": ((47, 0, 0, 24), (89, 0, 0, 9), (60, 0, 0, 25), (96, 0, 0, 11)),
    "mix": ((135, 0, 36, 15.38), (208, 5, 3, 3.84), (150, 0, 38, 14.38), (209, 4.9, 4, 4.12)),
    "multiply": ((66, 0, 0, 29), (94, 0, 0, 7), (82, 0, 0, 34), (101, 0, 0, 8)),
    "narrow": ((527, 0, 0, 75.95), (162, 0, 0, 19), (502, 0, 0, 69.96), (236, 0, 0, 22)),
    "normalise": ((599, 0, 0, 65.27), (256, 0, 0, 17.07), (558, 0, 0, 70.25), (260, 0, 0, 19.07)),
    "normalise_backward": ((130, 0, 0, 69), (129, 0, 0, 17), (137, 0, 0, 74), (132, 0, 0, 19)),
    "outer": ((56, 0, 25, 25), (87, 0, 11, 5.5), (70, 0, 28, 24), (96, 0, 13, 5.75)),
    "pack": ((177, 0, 0, 56.4), (113, 0, 0, 17), (181, 0, 0, 54.37), (135, 0, 0, 19.09)),
    "pack_sum": ((203, 0, 0, 96.05), (133, 0, 0, 28), (207, 0, 0, 91.97), (148, 0, 0, 29.22)),
    "prepare": ((184, 0, 0, 90.15), (119, 0, 0, 15.02), (191, 0, 0, 90.16), (133, 0, 0, 17.03)),
    "prepare_scaled": ((193, 0, 0, 108.15), (125, 0, 0, 21.01), (202, 0, 0, 106.15), (139, 0, 0, 23.03)),
    "product": ((112, 0, 50, 6.94), (121, 0, 15, 2.06), (123, 0, 49, 6.88), (147, 0, 7, 3.16)),
    "recall": ((108, 0, 0, 22), (118, 0, 0, 7), (117, 0, 0, 23), (130, 0, 0, 8)),
    "relu": ((42, 0, 0, 34), (81, 0, 0, 12), (55, 0, 0, 36), (91, 0, 0, 12)),
    "relu_gradient": ((42, 0, 0, 50), (81, 0, 0, 18), (55, 0, 0, 54), (91, 0, 0, 18)),
    "remember": ((101, 0, 0, 35), (119, 0, 0, 10), (108, 0, 0, 34), (125, 0, 0, 10)),
    "rescale": ((81, 0, 0, 37), (98, 0, 0, 11), (93, 0, 0, 36), (108, 0, 0, 12)),
    "rotate": ((596, 0, 0, 78.58), (271, 0, 0, 16.53), (582, 0, 0, 67.25), (279, 0, 0, 16.58)),
    "scale": ((132, 0, 0, 87), (124, 0, 0, 13), (143, 0, 0, 73), (131, 0, 0, 17)),
    "softmax": ((84, 0, 140, 121.33), (127, 0, 56, 29.07), (95, 0, 132, 114.29), (129, 0, 55, 30.1)),
    "softmax_backward": ((60, 0, 38, 108), (74, 0, 16, 28), (73, 0, 39, 101), (84, 0, 21, 30)),
    "softmax_fine": ((280, 0, 0, 138.04), (199, 0, 0, 35.01), (276, 0, 0, 132.04), (209, 0, 0, 36.01)),
    "spread": ((0, 693, 90, 28.53), (0, 152, 27, 5.25), (0, 602, 78, 26.78), (0, 204, 23, 7.26)),
    "swiglu": ((106, 0, 0, 121), (139, 0, 0, 32), (125, 0, 0, 115), (141, 0, 0, 31)),
    "swiglu_gradients": ((106, 0, 0, 164), (139, 0, 0, 45), (125, 0, 0, 155), (141, 0, 0, 44)),
    "tally": ((67, 0, 0, 34), (96, 0, 0, 7), (78, 0, 0, 29), (104, 0, 0, 7)),
    "transposed": ((0, 11.3, 0, 119.71), (0, 2, 40, 39.35), (0, 11.9, 0, 119.77), (0, 2.7, 7, 54.66)),
    "unpack": ((51, 0, 0, 20), (76, 0, 0, 5), (66, 0, 0, 22), (84, 0, 0, 6)),
}  # fmt: skip

# Where the vector tier differs from the native one: the ordinary instructions that take as long.
_VECTOR_COSTS: dict[str, _Costs] = {
    "decode": (100, 0, 0, 11.66),
    "decode_5": (98, 0, 0, 16.77),
    "dots": (143, 1.9, 9, 0.492),
    "mix": (235, 5.9, 3, 0.633),
    "narrow": (213, 0, 0, 4.9),
    "pack": (172, 0, 0, 2.89),
    "pack_sum": (231, 0, 0, 7.55),
    "prepare": (179, 0, 0, 2.79),
    "prepare_scaled": (185, 0, 0, 10.78),
    "product": (149, 0, 11, 0.328),
    "spread": (0, 208, 8, 0),
    "transposed": (115, 16, 7, 6.17),
}

# Each kernel's parameters, and its `Call`'s width, rows and runs in terms of them.
_SIZES: dict[str, tuple[str, ...]] = {
    "consolidate": ("i, v, masters, steps, prior, importance", "i"),
    "copy": ("i, source, out", "i"),
    "decode": ("w, out, tiles, bits", "(tiles * 16)"),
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
    "decode": {"decode_5": "bits == 5"},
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


def sequencing(architecture: str, tier: str) -> int:
    """What the sequencer adds to each kernel call, on average. `bench kernels` counts it."""
    return 2750 if tier == "viper" else {"xtensawin": 340, "rv32imc": 420}[architecture]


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
