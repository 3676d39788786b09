import random
import zlib

import numpy as np
import pytest

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule
from espflock.devices.firmware import sources
from tests.flockcore.checks import wrap
from tests.micropython import run_with_firmware

FRAMES = [random.Random(size).randbytes(size) for size in (*range(13, 21), 151, 234, 255, 256, 1455)]


def test_a_frame_is_wrapped_wherever_it_lies(micropython, tmp_path):
    script = f"""
from flock.links.wrapping import TABLE, wrap
for frame in {FRAMES}:
    for offset in (0, 1):
        target = bytearray(len(frame) + 9)
        wrap(len(frame), TABLE, memoryview(bytearray(offset) + frame)[offset:], target)
        print(target.hex())
"""
    found = list(map(bytes.fromhex, run_with_firmware(micropython, tmp_path, script).split()))
    assert found == [b"\0" + wrap(frame) + b"\0" for frame in FRAMES for _ in (0, 1)]


@pytest.mark.usefixtures("qemu")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_the_chips(architecture):
    module = EmulatedModule(sources()["flock/links/wrapping.py"], architecture)
    table = np.array([zlib.crc32(bytes([byte]), 2**32 - 1) ^ 2**32 - 1 for byte in range(256)], np.uint32)
    for frame in FRAMES:
        target = np.zeros(len(frame) + 9, np.uint8)
        module.call("wrap", len(frame), table, np.frombuffer(frame, np.uint8).copy(), target)
        assert target.tobytes() == b"\0" + wrap(frame) + b"\0"
