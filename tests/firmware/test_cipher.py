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
cipher = Cipher({KEY}, {MAC}, {COUNTER.to_bytes(7, "little")}, b"", %d)
"""


@pytest.mark.parametrize("sizes", [range(1, 235), [*range(235, 300), *range(1430, 1456)]])
def test_packets_are_standard_ccm(micropython, tmp_path, sizes):
    frames = [random.Random(size).randbytes(size) for size in sizes]
    script = f"""{PRELUDE.replace("%d", str(max(sizes)))}
assert passes_check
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
    script = f"""{PRELUDE.replace("%d", "234")}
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
    assert set(module.names) == {"xor_words", "count_blocks", "begin"}
    for nonce in (np.random.default_rng(0).integers(0, 256, 13), np.full(13, 255)):
        first, blocks = np.array([0x19, *nonce, 0, 0], np.uint8), np.zeros((93, 16), np.uint8)
        module.call("count_blocks", blocks, first, 1455)
        assert blocks.tolist() == [[1, *nonce, 0, index] for index in range(92)] + [[0] * 16]
        text, stream = np.arange(320).astype(np.uint8), blocks.ravel()
        expected = text ^ np.concatenate([[0] * 8, stream[:8], stream[16:316], [0] * 4])
        module.call("xor_words", text, blocks, 299)
        assert np.array_equal(text, expected)
        chain = np.arange(100, 116, dtype=np.uint8)
        module.call("begin", text, first, chain, 299)
        expected[:16], expected[315:] = np.array([0x19, *nonce, 1, 43]) ^ chain, 0
        assert np.array_equal(text, expected)
