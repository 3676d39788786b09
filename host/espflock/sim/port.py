"""A board's serial port: a pty that notices when a program opens it."""

import asyncio
import os
import tty
from collections.abc import Callable
from pathlib import Path

from espflock.sim.timeline import Alarm

_LOOK_FOR_HOST_S = 0.02
_PATIENCE_S = 0.5  # output that the host leaves unread for this long is lost


class Port:
    """`on_ready` is called when a blocked port can take more output."""

    def __init__(
        self, on_input: Callable[[bytes], None], on_open: Callable[[], None], on_ready: Callable[[], None]
    ) -> None:
        self.name: str | None = None
        self.link: Path | None = None  # a name that stays the same, as a real port's does
        self._on_input, self._on_open, self._on_ready = on_input, on_open, on_ready
        self._loop = asyncio.get_running_loop()
        self._last_name = ""
        self._master = -1
        self._is_open = self._paused = self._host_gave_up = False
        self._unsent = bytearray()
        self._next_look, self._deadline = Alarm(self._loop), Alarm(self._loop)

    @property
    def blocked(self) -> bool:
        return bool(self._unsent)

    def plug(self) -> None:
        if self.name:
            return
        ptys = [os.openpty()]
        if os.ttyname(ptys[0][1]) == self._last_name:
            ptys.append(os.openpty())
            for descriptor in ptys.pop(0):
                os.close(descriptor)
        self._master, slave = ptys[0]
        self.name = self._last_name = os.ttyname(slave)
        tty.setraw(slave)
        if self.link:
            self.link.unlink(missing_ok=True)  # one that a crash of the PC left
            self.link.symlink_to(self.name)
        os.close(slave)  # so that reading fails while no program has the port open
        os.set_blocking(self._master, False)
        self._read()

    def unplug(self) -> None:
        if self.name:
            self.name = None
            if self.link:
                self.link.unlink(missing_ok=True)
            self._lose_host()
            os.close(self._master)

    def pause_input(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._watch()

    def _watch(self) -> None:
        if self._is_open and not self._paused:
            self._loop.add_reader(self._master, self._read)
        elif self.name:
            self._loop.remove_reader(self._master)

    def _lose_host(self) -> None:
        self._next_look.cancel()
        self._is_open = False
        self._loop.remove_reader(self._master)
        self._drop_output()

    def _read(self) -> bool:
        """Whether there was input."""
        try:
            data: bytes | None = os.read(self._master, 4096)
        except BlockingIOError:
            data = None
        except OSError:
            data = b""
        if data == b"":
            self._lose_host()
            self._next_look.set(_LOOK_FOR_HOST_S, self._read)
            return False
        if not self._is_open:
            self._next_look.cancel()
            self._is_open, self._host_gave_up = True, False
            self._watch()
            self._loop.call_soon(self._on_open)
        if data:
            self._loop.call_soon(self._on_input, data)
        return bool(data)

    def look(self) -> None:
        """Takes at once all that the host has written, which a pty may give in parts."""
        while self.name and not self._paused and self._read():
            pass

    def write(self, data: bytes) -> int:
        """Returns the bytes that a program will get."""
        if self.name and not self._is_open:
            self._read()
        if not (self._is_open and data):
            return 0
        self._unsent += data
        self._flush()
        return len(data)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._master, self._unsent)]
        except OSError:
            if self._host_gave_up:
                self._unsent.clear()
        else:
            self._host_gave_up = False
            self._stop_waiting()
        if self._unsent and not self._deadline.call:
            self._deadline.set(_PATIENCE_S, self._drop_output)
            self._loop.add_writer(self._master, self._flush)

    def _drop_output(self) -> None:
        if self._unsent:
            self._unsent.clear()
            self._host_gave_up = True
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._deadline.call:
            self._deadline.cancel()
            self._loop.remove_writer(self._master)
            self._loop.call_soon(self._on_ready)
