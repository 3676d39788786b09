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


def instructions(call: Call, architecture: str) -> float:
    fixed, a_row, an_element = _COSTS[call.kernel][_ARCHITECTURES.index(architecture)]
    return fixed + call.rows * (a_row + call.width * an_element)
