import pytest

from tests.micropython import run_with_firmware

HEAP, USED = 56_000, 42_000


@pytest.mark.parametrize(
    ("system", "room"),
    [
        ([0, 4, 105_000], 56_000),  # a second step would leave Wi-Fi nothing
        ([35_000], 0),
        ([12_000, 40_000, 8_000], 39_062),
        ([30_000, 2_000_000], 1_953_125),
        ([19_000], 0),  # frames on their way have taken a little of the reserve
        ([11_000, 2_000_000], -9000 - (HEAP - USED)),  # Wi-Fi cannot use PSRAM
    ],
)
def test_only_what_the_heap_can_take_without_the_radios_reserve_is_free(micropython, tmp_path, system, room):
    script = f"""
import sys
class Chip:
    HEAP_DATA = 4
    idf_heap_info = lambda _: [(size, size, size, size) for size in {system}]
    mem_free = lambda: {HEAP - USED + max(system)}
    mem_alloc = lambda: {USED}
sys.modules["esp32"] = Chip
from flock import memory
memory.gc = Chip
print(memory.free_bytes())
"""
    assert int(run_with_firmware(micropython, tmp_path, script)) == HEAP - USED + room
