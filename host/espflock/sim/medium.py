"""The air that virtual radios share.

A medium is a folder. Each station has a named pipe there, its inbox, and 8 bytes in the file `stations`:
in use (2 while nobody hears it) plus 4 times its highest rate in Mbit/s, channel, MAC. A sender writes a
frame straight into the inboxes of those that hear it. Pipes serve better than datagram sockets, of which
Linux may queue only ten: fewer than a ring holds.
"""

import contextlib
import mmap
import os
import select
import struct
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from espflock.errors import UserError

BROADCAST = b"\xff" * 6
_STATIONS = 256
_OFF, _LISTENER = 0, 255  # in place of a channel
_HEADER = struct.Struct("<HBB6s6s")  # length, channel, 0x99, destination, source
_LONGEST = 1470


@dataclass(frozen=True)
class Frame:
    source: bytes
    destination: bytes
    payload: bytes
    channel: int = 1


class Medium:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stations_fd = os.open(folder / "stations", os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.stations_fd, 8 * _STATIONS)
        self._table = mmap.mmap(self.stations_fd, 8 * _STATIONS)

    def close(self) -> None:
        self._table.close()
        os.close(self.stations_fd)

    def join(self, mac: bytes) -> int:
        """A new station, with its radio off."""
        for station in range(_STATIONS):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(self.folder / str(station), 0o600)
                self._table[8 * station : 8 * station + 8] = bytes([1, _OFF]) + mac
                return station
        raise UserError(f"A medium serves {_STATIONS} boards and listeners in its life. Make a new one.")

    def open_inbox(self, station: int) -> int:
        return os.open(self.folder / str(station), os.O_RDWR | os.O_NONBLOCK)

    def switch_off(self, station: int) -> None:
        self._table[8 * station + 1] = _OFF

    def inject(self, frame: Frame) -> None:
        """Boards hear the frame as they would any other. Listeners do not."""
        if not 0 < len(frame.payload) <= _LONGEST or not _OFF < frame.channel < _LISTENER:
            raise ValueError(f"a frame needs a channel and 1 to {_LONGEST} bytes")
        header = _HEADER.pack(len(frame.payload), frame.channel, 0x99, frame.destination, frame.source)
        for station, (channel, mac) in enumerate(struct.iter_unpack("xB6s", self._table[:])):
            if channel == frame.channel and frame.destination in (mac, BROADCAST):
                with open(self.open_inbox(station), "wb", buffering=0) as inbox:
                    inbox.write(header + frame.payload)

    @contextlib.contextmanager
    def listen(self) -> Iterator[list[Frame]]:
        """A list that grows by every frame that a board sends, on any channel."""
        station = self.join(bytes(6))
        inbox = self.open_inbox(station)
        frames: list[Frame] = []
        stop = threading.Event()
        thread = threading.Thread(target=_record, args=(inbox, frames, stop), daemon=True)
        thread.start()
        self._table[8 * station + 1] = _LISTENER
        try:
            yield frames
        finally:
            self.switch_off(station)
            stop.set()
            thread.join()
            os.close(inbox)


def _record(inbox: int, frames: list[Frame], stop: threading.Event) -> None:
    while (waiting := select.select([inbox], [], [], 0.02)[0]) or not stop.is_set():
        if waiting:
            length, channel, _, destination, source = _HEADER.unpack(os.read(inbox, _HEADER.size))
            frames.append(Frame(source, destination, os.read(inbox, length), channel))


@contextlib.contextmanager
def shared_medium() -> Iterator[Medium]:
    """For several clusters in one room, and for listening and injecting before any board starts."""
    with (
        tempfile.TemporaryDirectory(prefix="espflock-air-") as folder,
        contextlib.closing(Medium(Path(folder))) as medium,
    ):
        yield medium
