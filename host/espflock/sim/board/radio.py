"""The board's place on the shared medium, whose layout espflock.sim.medium describes.

A station's connection to the one access point follows ports/esp32/network_wlan.c. It is worked out whenever
the board uses its radio or asks about it.
"""

from array import array
from time import ticks_diff

import micropython
import uctypes
from micropython import const

from . import clock, heap, outside
from .outside import quirks, read, registers, settings, severed, write
from .rng import Rng

HEADER = const(16)  # length (2), channel, 0x99, destination (6), source (6)
_LONGEST = const(1470)
_STATIONS = const(256)
_LISTENER = const(255)
_HEARD = const(1)
_UNHEARD = const(2)
_SCAN_MS = const(1320)
_DWELL_MS = const(120)  # on each channel of a scan
_BEACON_MS = const(100)
_AWAKE_MS = const(10)  # of each beacon's period, with power saving on
_MEGABITS = {0: 1, 1: 2, 2: 5, 3: 11, 11: 6, 10: 12, 9: 24, 12: 54}  # by espnow's RATE_ constant
BROADCAST = b"\xff" * 6

inbox = settings["inbox_fd"]
_table = uctypes.bytearray_at(outside.shared(settings["stations_fd"], 8 * _STATIONS), 8 * _STATIONS)
_own = 8 * settings["station"]
_inboxes = array("i", [-1] * _STATIONS)
_rng = Rng(0)
_longest = settings["max_data_len"]
_brownout_above = quirks["brownout_above_dbm"] and int(4 * quirks["brownout_above_dbm"])
_unheard_above = quirks["unheard_above_dbm"] and int(4 * quirks["unheard_above_dbm"])
_highest_rate = quirks["highest_rate"] or 63
_reserve = settings["driver_reserve"]
_scan_began = clock.ticks_ms()

mac = bytes(_table[_own + 2 : _own + 8])
_outgoing = bytearray(b"\0\0\0\x99" + BROADCAST + mac + bytes(_LONGEST + 1))
destination = memoryview(_outgoing)[4:10]
payload_out = memoryview(_outgoing)[HEADER:]
_header = bytearray(HEADER)
source = memoryview(_header)[10:]
payload_in = bytearray(_LONGEST)


def drop_connection() -> None:
    """While a connection is wanted, MicroPython tries again for ever."""
    global _scan_began
    _scan_began = clock.ticks_ms()
    registers.wifi_connected = 0


def tune() -> bool:
    """Publishes the channel, and whether others hear this power. False while the radio sleeps."""
    if registers.wifi_connected and registers.channel != registers.access_point:
        drop_connection()
    if registers.wifi_wanted and not registers.wifi_connected:
        scanned = ticks_diff(clock.ticks_ms(), _scan_began)
        registers.channel = scanned // _DWELL_MS % 11 + 1
        if scanned >= _SCAN_MS and registers.access_point:
            registers.channel = registers.access_point
            registers.wifi_connected = registers.power_saving = 1
    saves = registers.wifi_connected and registers.power_saving and registers.wifi_interfaces == 1
    awake = not saves or clock.ticks_ms() % _BEACON_MS < _AWAKE_MS
    unheard = _unheard_above and registers.tx_power > _unheard_above
    _table[_own] = (_UNHEARD if unheard else _HEARD) | _highest_rate << 2
    _table[_own + 1] = registers.channel if registers.wifi_interfaces and awake else 0
    return awake


@micropython.viper
def _next_hearer(table: ptr8, start: int, frame: ptr8) -> int:
    """The offset of the next station that gets the frame, or -1."""
    at = start
    while at < 8 * _STATIONS and table[at]:
        if table[at + 1] == _LISTENER:
            return at
        if table[at + 1] == frame[2]:
            different = 0
            everyone = 255
            for i in range(6):
                different |= table[at + 2 + i] ^ frame[4 + i]
                everyone &= frame[4 + i]
            if different == 0 or everyone == 255:
                return at
        at += 8
    return -1


def _inbox_of(station: int) -> int:
    if _inboxes[station] < 0:
        _inboxes[station] = outside.open_file(f"{settings['medium']}/{station}", settings["inbox_flags"])
    return _inboxes[station]


def charge(length: int) -> None:
    """For a frame, at either end."""
    clock.charge("radio frame")
    clock.charge("long radio byte", max(length - 250, 0))


def transmit(length: int, wait: bool) -> bool:
    """Sends `payload_out` to `destination`. True if a radio acknowledged, whatever became of the frame."""
    if _brownout_above and registers.tx_power > _brownout_above:
        outside.reset("brownout")
    if registers.wifi_wanted:
        tune()
    registers.radio_frames_sent += 1
    registers.radio_bytes_sent += length
    acknowledged = destination == BROADCAST
    rate = _MEGABITS.get(registers.radio_rate, 1)
    charge(length)
    clock.occupy(clock.RADIO, length, rate, 0 if wait else -1)
    if acknowledged:
        rate = 0  # a broadcast reaches all
    if _table[_own] & _UNHEARD or rate > _highest_rate:
        return acknowledged
    _outgoing[0] = length & 255
    _outgoing[1] = length >> 8
    _outgoing[2] = registers.channel
    at = _next_hearer(_table, 0, _outgoing)
    while at >= 0:
        listens = _table[at + 1] == _LISTENER
        if at != _own and not severed[-1 - (at >> 3)] and (listens or rate <= _table[at] >> 2):
            if clock.by_courier:
                clock.deliver(-1 - (at >> 3), _outgoing, HEADER + length)
            else:
                write(_inbox_of(at >> 3), _outgoing, HEADER + length)
            # An acknowledgement is sent like any other frame.
            acknowledged = acknowledged or not (listens or _table[at] & _UNHEARD)
        at = _next_hearer(_table, at + 8, _outgoing)
    return acknowledged


def receive() -> int:
    """Fills `source` and `payload_in` with the next frame that is heard. Its length, or -1."""
    clock.catch_up()
    asleep = registers.wifi_wanted and not tune()
    while read(inbox, _header, HEADER) > 0:
        length = _header[0] | _header[1] << 8
        if _header[3] != 0x99 or length > _LONGEST or read(inbox, payload_in, length) != length:
            outside.discard(inbox, payload_in)  # Ctrl-C came in the middle of a frame
        elif asleep or length > _longest or heap.left_for_wifi() < _reserve:
            registers.radio_frames_dropped += 1
        elif not _rng.loses():
            _rng.damage(payload_in, 0, length)
            return length
    return -1
