"""Stands in for `espnow`, after ports/esp32/modespnow.c in MicroPython.

Arguments that the real module takes only by position have names that no caller would use.
"""

import io as _io
from errno import ENOENT as _ENOENT

from micropython import RingIO as _RingIO
from micropython import const
from micropython import schedule as _schedule

from .. import buffers as _buffers
from .. import events as _events
from .. import heap as _heap
from .. import outside as _outside
from .. import radio as _radio
from ..outside import registers as _registers
from .time import ticks_ms as _ticks_ms

if False:
    from typing import Any, Callable

MAX_DATA_LEN = _outside.settings["max_data_len"]
ADDR_LEN = 6
KEY_LEN = 16
MAX_TOTAL_PEER_NUM = 20
MAX_ENCRYPT_PEER_NUM = 6
RATE_1M, RATE_2M, RATE_5M, RATE_11M = range(4)
RATE_6M, RATE_12M, RATE_24M, RATE_54M, RATE_LORA_250K, RATE_LORA_500K = 11, 10, 9, 12, 41, 42

_OVERHEAD = const(14)  # ring bytes beside each payload
_RSSI = const(-40)
_SEND_PATIENCE_MS = const(2000)
_SEND_BYTES = const(4000)  # of the system's heap
_BUFFER_OVERHEAD = const(200)  # a guess
_MOST_QUEUED = const(16)  # frames
_ERRORS = ("NOT_INIT", "ARG", "NO_MEM", "FULL", "NOT_FOUND", "INTERNAL", "EXIST", "IF", "CHAN")

_entry = bytearray(_OVERHEAD - ADDR_LEN)
_sender = bytearray(ADDR_LEN)


def _error(name: str) -> OSError:
    return OSError(-12389 - _ERRORS.index(name), "ESP_ERR_ESPNOW_" + name)


def _has_buffer() -> bool:
    return _heap.left_for_wifi() >= _SEND_BYTES


def _exactly(data: bytes, length: int) -> bytes:
    if len(memoryview(data)) != length:
        raise ValueError("invalid buffer length")
    return bytes(memoryview(data))


def _changed(
    peer: "list[Any]",
    lmk: "bytes | None" = None,
    channel: "int | None" = None,
    ifidx: "int | None" = None,
    encrypt: "bool | None" = None,
) -> "list[Any]":
    if encrypt is None and lmk is not None:
        encrypt = bool(lmk)
    changes = (_exactly(lmk, KEY_LEN) if lmk else None, channel, ifidx, encrypt)
    return [peer[i] if value is None else value for i, value in enumerate(changes)]


class _Driver:
    """The state that every ESPNow object shares."""

    def __init__(self) -> None:
        self.ring: "Any" = None
        self.ring_size = 0
        self.rxbuf = 2 * (_OVERHEAD + MAX_DATA_LEN)
        self.timeout_ms = 300_000
        self.peers: "dict[bytes, list[Any]]" = {}  # by MAC: [key, channel, interface, encrypted]
        self.heard: "dict[bytes, list[int]]" = {}  # by MAC: [RSSI, time]
        self.callback: "Any" = None
        self.callback_argument: object = None
        self.sent = self.failed = self.received = self.dropped = 0

    def require_active(self) -> None:
        if self.ring is None:
            raise _error("NOT_INIT")

    def collect(self) -> int:
        """The bytes in the ring. Only reading makes room, so filling it late drops the same frames."""
        ring = self.ring
        while (length := _radio.receive()) >= 0:
            if _OVERHEAD + length >= self.ring_size - 1 - ring.any():
                self.dropped += 1
                _registers.radio_frames_dropped += 1
                continue
            _entry[0] = length & 255
            _entry[1] = length >> 8
            ring.write(_entry)
            ring.write(_radio.source)
            ring.write(_radio.payload_in, length)
            self.received += 1
            _registers.radio_frames_received += 1
            if self.callback:
                try:
                    _schedule(self.callback, self.callback_argument)
                except RuntimeError:  # a full queue loses the call
                    pass
        return int(ring.any())

    def note_sender(self) -> bytes:
        for mac in self.heard:
            if mac == _sender:
                break
        else:
            mac = bytes(_sender)
            self.heard[mac] = [_RSSI, 0]
        self.heard[mac][1] = _ticks_ms()
        return mac

    def transmit(self, length: int, wait: bool) -> bool:
        for mac in self.peers:
            if _radio.destination == mac:
                break
        else:
            raise _error("NOT_FOUND")
        peer = self.peers[mac]
        if not _registers.wifi_interfaces >> peer[2] & 1:
            raise _error("IF")
        if peer[1] and peer[1] != _registers.channel:
            raise _error("CHAN")
        if not (_has_buffer() or _events.wait_for(_has_buffer, _SEND_PATIENCE_MS)):
            raise _error("NO_MEM")
        acknowledged = _radio.transmit(length, wait)
        self.sent += 1
        self.failed += not acknowledged
        return acknowledged

    def peer(self, mac: bytes) -> "list[Any]":
        self.require_active()
        if _exactly(mac, ADDR_LEN) not in self.peers:
            raise _error("NOT_FOUND")
        return self.peers[bytes(mac)]

    def store_peer(self, mac: bytes, peer: "list[Any]") -> None:
        if peer[3] and mac == _radio.BROADCAST:
            raise _error("ARG")
        others = [other for address, other in self.peers.items() if address != mac]
        encrypted = sum(other[3] for other in others) + peer[3]
        if len(others) == MAX_TOTAL_PEER_NUM or encrypted > MAX_ENCRYPT_PEER_NUM:
            raise _error("FULL")
        self.peers[mac] = peer


_driver = _Driver()
_collect = _driver.collect


class ESPNow(_io.IOBase):
    peers_table = _driver.heard
    _data: "Any" = None  # `imports` makes it

    def active(self, _on: "bool | None" = None) -> bool:
        if _on and _driver.ring is None:
            if not _registers.wifi_loaded:
                raise _error("INTERNAL")
            _driver.ring_size = max(2, _driver.rxbuf & 0xFFFF)
            _driver.ring = _RingIO(bytearray(_driver.ring_size))
            _outside.discard(_radio.inbox, _radio.payload_in)
            _events.watch(_radio.inbox, _collect)
        elif _on is not None and not _on and _driver.ring is not None:
            _events.unwatch(_radio.inbox)
            _driver.ring = _driver.callback = None
            _driver.peers.clear()
        return _driver.ring is not None

    def config(
        self, _name: "str | None" = None, *, rxbuf: int = -1, timeout_ms: "int | None" = None, rate: int = -1
    ) -> "int | None":
        if rxbuf >= 0:
            _driver.rxbuf = rxbuf
        if timeout_ms is not None:
            _driver.timeout_ms = timeout_ms
        if rate >= 0:
            if not _registers.wifi_interfaces:
                raise OSError(_ENOENT)
            uses_wifi_6 = _outside.settings["wifi_6"] and not 0 < _registers.wifi_protocols < 8
            if _outside.quirks["rate_fails"] or uses_wifi_6:
                raise OSError(1, "ESP_FAIL")
            _registers.radio_rate = rate
        if _name not in (None, "rxbuf", "timeout_ms"):
            raise ValueError("unknown config param")
        return getattr(_driver, _name) if _name else None

    def stats(self) -> "tuple[int, int, int, int, int]":
        if _driver.ring is not None:
            _collect()
        return _driver.sent, _driver.sent, _driver.failed, _driver.received, _driver.dropped

    def send(self, _mac: "bytes | None", _message: "Any" = None, _sync: bool = True) -> bool:
        _driver.require_active()
        if _message is None:
            _mac, _message = None, _mac
        if _mac is not None and _buffers.copy(_radio.destination, _mac) != ADDR_LEN:
            raise ValueError("invalid buffer length")
        length = _buffers.copy(_radio.payload_out, _message)
        if not 0 < length <= MAX_DATA_LEN:
            raise _error("ARG")
        wait = bool(_sync or _sync is None)
        acknowledged = self._send_to_peers(length, wait) if _mac is None else _driver.transmit(length, wait)
        most = max(_MOST_QUEUED * (max(length, 250) + _BUFFER_OVERHEAD), _heap.queued)
        _heap.queued = 0 if wait else min(_heap.queued + length + _BUFFER_OVERHEAD, most)
        return acknowledged or not wait

    def _send_to_peers(self, length: int, wait: bool) -> bool:
        failed, peers = _driver.failed, self.get_peers()
        if not peers:
            raise _error("NOT_FOUND")
        for peer in peers:
            _buffers.copy(_radio.destination, peer[0])
            _driver.transmit(length, wait)
        return _driver.failed == failed

    def any(self) -> bool:
        _driver.require_active()
        _heap.queued = 0  # they are taken to be in the air by now
        return _collect() > 0

    def recvinto(self, _into: "list[Any]", _timeout_ms: "int | None" = None) -> int:
        _driver.require_active()
        buffer = _into[1]
        room = _buffers.resize(buffer, -1)
        if not _collect() and (
            _timeout_ms == 0
            or not _events.wait_for(_collect, _driver.timeout_ms if _timeout_ms is None else _timeout_ms)
        ):
            return 0
        ring = _driver.ring
        ring.readinto(_entry)
        length = _entry[0] | _entry[1] << 8
        _radio.charge(length)
        if length > room:
            while ring.readinto(_radio.payload_in):
                pass
            raise ValueError("ESPNow.recv(): buffer error")
        ring.readinto(_sender)
        ring.readinto(buffer, length)
        _buffers.resize(buffer, length)
        _into[0] = _driver.note_sender()
        if len(_into) >= 4:
            _into[2], _into[3] = _driver.heard[_into[0]]
        return length

    def irecv(self, timeout_ms: "int | None" = None) -> "Any":
        return self._data if self.recvinto(self._data, timeout_ms) else (None, None)

    def recv(self, timeout_ms: "int | None" = None) -> "Any":
        return [bytes(x) for x in self._data] if self.recvinto(self._data, timeout_ms) else (None, None)

    def __iter__(self) -> "ESPNow":
        return self

    def __next__(self) -> "Any":
        return self.irecv()

    def irq(self, callback: "Callable[[ESPNow], None] | None") -> None:
        if callback is not None and not callable(callback):
            raise ValueError("invalid handler")
        _driver.callback, _driver.callback_argument = callback, self

    def set_pmk(self, _key: bytes) -> None:
        _exactly(_key, KEY_LEN)
        _driver.require_active()

    def add_peer(self, _mac: bytes, *values: "Any", **options: "Any") -> None:
        mac = _exactly(_mac, ADDR_LEN)
        _driver.require_active()
        if mac in _driver.peers:
            raise _error("EXIST")
        _driver.store_peer(mac, _changed([bytes(KEY_LEN), 0, 0, False], *values, **options))

    def mod_peer(self, _mac: bytes, *values: "Any", **options: "Any") -> None:
        _driver.store_peer(bytes(_mac), _changed(_driver.peer(_mac), *values, **options))

    def del_peer(self, _mac: bytes) -> None:
        _driver.peer(_mac)
        del _driver.peers[bytes(_mac)]

    def get_peer(self, _mac: bytes) -> "tuple[Any, ...]":
        return (bytes(_mac),) + tuple(_driver.peer(_mac))

    def get_peers(self) -> "tuple[Any, ...]":
        _driver.require_active()
        return tuple(self.get_peer(mac) for mac in _driver.peers if mac != _radio.BROADCAST)

    def peer_count(self) -> "tuple[int, int]":
        _driver.require_active()
        return len(_driver.peers), sum(peer[3] for peer in _driver.peers.values())

    def ioctl(self, request: int, flags: int) -> int:
        if request != 3:  # MP_STREAM_POLL
            return -22
        _events.take_interrupt()
        if _driver.ring is None:
            return 0
        return flags if _collect() else flags ^ 1
