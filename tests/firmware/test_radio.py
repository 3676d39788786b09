from tests.micropython import run_with_firmware

# On 32 bits, `id` drops the top bit of an address, so that one in the C6's RAM (0x408xxxxx) is negative.
STRANGER = """
import struct, sys, uctypes
class Driver:
    _data = [b"others", bytearray(1470)]
    peers_table = {_data[0]: [-50, 0]}
    any = lambda: True
    recvinto = lambda into, timeout: 1470
    config = lambda name: bytes(6)
word = struct.calcsize("P")
uctypes.bytearray_at(struct.unpack("P", struct.pack("O", Driver.peers_table))[0] + word, 1)[0] |= 2
sys.modules.update(espnow=Driver, esp32=object)
from flock.links import radio
radio.id = lambda value: 0x40812340 - 2**31
%s
link = radio.Radio(Driver, Driver, bytes(16))
print(link.receive(), link.damaged, Driver.peers_table)
"""


def test_a_stranger_is_forgotten_wherever_the_heap_lies(micropython, tmp_path):
    assert run_with_firmware(micropython, tmp_path, STRANGER % "") == "None 1 {}\n"


def test_a_later_interpreters_memory_is_left_alone(micropython64, tmp_path):
    later = "class Sys:\n class implementation:\n  version = (1, 30, 0, '')\nradio.sys = Sys"
    assert run_with_firmware(micropython64, tmp_path, STRANGER % later) == "None 1 {b'others': [-50, 0]}\n"
