"""Passing on a message asks nothing of the heap: to receive, acknowledge, send on or relay it."""

import pytest

from espflock.bench.recording import BOARD_CODE
from tests.micropython import run_with_firmware

TOKEN, CHUNK = 8 + 130, 8 + 8 * 130  # messages of stories260K

# `mem_total` also counts what is given back at once, such as the locals of a large function.
# MicroPython 1.25 still allocates a slice that is assigned to, and 1.29, which boards need, does not.
# So the slices that lie between two fresh objects are taken off on the 32-bit interpreter, which is 1.25.
MEASURE = """
import micropython, struct, uctypes

def address(value):
    return struct.unpack("P", struct.pack("O", value))[0]

nodes = line_of(*%r)
pass_on(nodes, 100)
gc.collect()
gc.disable()
for _ in range(20_000):  # fills the gaps
    object()
first = object()
before = micropython.mem_total()
pass_on(nodes, 200)
total = micropython.mem_total() - before
last = object()
if sys.implementation.version < (1, 26):
    blocks = uctypes.bytes_at(address(first), address(last) - address(first))
    gc.enable()
    total -= 16 * sum(blocks[at : at + 4] == struct.pack("O", slice) for at in range(0, len(blocks), 16))
print(total)
"""


@pytest.mark.parametrize(("size", "roomy"), [(TOKEN, False), (CHUNK, False), (CHUNK, True)])
@pytest.mark.parametrize(("link", "boards"), [("radio", 2), ("wires", 2), ("wires", 3)])
def test_passing_on_a_message_allocates_nothing(micropython, tmp_path, link, boards, size, roomy):
    script = (BOARD_CODE / "hops.py").read_text("utf-8") + MEASURE % ((link, boards, size, roomy),)
    assert run_with_firmware(micropython, tmp_path, script) == "0\n"
