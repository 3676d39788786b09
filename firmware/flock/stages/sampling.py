"""Top-k and top-p. Few texts ask for them, so a job imports this only then."""

from flock.kernels.language import tally

if False:
    from typing import Any


def limit(head: "Any", probabilities: "Any", top_k: int, top_p: int) -> int:
    """Sets `head.bounds` for `draw`, and gives the sum of the probabilities that are left."""
    mass = _keep(head, probabilities, top_k, False) if top_k else 0x20000000
    if top_p:
        mass = _keep(head, probabilities, (mass >> 15) * top_p + ((mass & 32767) * top_p >> 15) + 1, True)
    return mass


def _keep(head: "Any", probabilities: "Any", wanted: int, by_mass: bool) -> int:
    """The largest probabilities, the first of equals, up to the `wanted` number or sum."""
    rows, least = head.table.rows, 0
    for bit in range(29, -1, -1):
        if tally(rows, 0, probabilities, least | 1 << bit, by_mass) >= wanted:
            least |= 1 << bit
    ties = wanted - tally(rows, 0, probabilities, least + 1, by_mass)
    head.bounds[1] = least
    head.bounds[2] = ties = (ties - 1) // (least if by_mass and least else 1) + 1
    return int(tally(rows, 0, probabilities, least + 1, True) + ties * least)
