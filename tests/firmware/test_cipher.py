import random

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from espflock.bench.emulator import ARCHITECTURES, EmulatedModule
from espflock.devices.firmware import sources
from tests.micropython import run_with_firmware

KEY = bytes(range(16))
MAC = b"\x24\x0a\xc4\x01\x02\x03"
COUNTER = 2**56 - 100  # wraps during the test
PRELUDE = f"""
from flock.links.cipher import Cipher, passes_check
cipher = Cipher({KEY}, {MAC}, {COUNTER.to_bytes(7, "little")})
"""


def test_packets_are_standard_ccm(micropython, tmp_path):
    frames = [random.Random(size).randbytes(size) for size in range(1, 235)]
    script = f"""{PRELUDE}
assert passes_check()
for frame in {frames}:
    packet = bytes(cipher.seal(frame))
    assert bytes(cipher.open({MAC}, packet)) == frame
    print(packet.hex())
"""
    packets = map(bytes.fromhex, run_with_firmware(micropython, tmp_path, script).split())
    for number, (frame, packet) in enumerate(zip(frames, packets, strict=True), 1):
        counter = ((COUNTER + number) % 2**56).to_bytes(7, "little")
        sealed = AESCCM(KEY, 8).encrypt(MAC + counter, frame, None)
        assert packet == counter + sealed[-8:] + sealed[:-8]


def test_nothing_altered_opens(micropython, tmp_path):
    script = f"""{PRELUDE}
packet = bytes(cipher.seal(b"a frame of some length"))
bad = [packet[:size] for size in range(len(packet))] + [packet + b"\\0", packet + bytes(1400)]
for bit in range(8 * len(packet)):
    bad.append(bytearray(packet))
    bad[-1][bit >> 3] ^= 1 << (bit & 7)
print(sum(cipher.open({MAC}, each) is not None for each in bad))
print(cipher.open(b"othmac", packet), Cipher(bytes(16), {MAC}, bytes(7)).open({MAC}, packet))
print(bytes(cipher.open({MAC}, packet)))
"""
    output = run_with_firmware(micropython, tmp_path, script)
    assert output.splitlines() == ["0", "None None", "b'a frame of some length'"]


@pytest.mark.usefixtures("qemu")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_on_the_chips(architecture):
    module = EmulatedModule(sources()["flock/links/cipher.py"], architecture)
    assert set(module.names) == {"xor_words", "count_blocks"}
    for first in (np.random.default_rng(0).integers(0, 256, 16, np.uint8), np.full(16, 255, np.uint8)):
        blocks = np.zeros((16, 16), np.uint8)
        module.call("count_blocks", blocks, first, 16)
        assert blocks.tolist() == [[1, *first[1:14], 0, index] for index in range(16)]
        target = np.arange(256, dtype=np.uint8)
        module.call("xor_words", target, blocks, 64)
        assert np.array_equal(target, np.arange(256) ^ blocks.ravel())
