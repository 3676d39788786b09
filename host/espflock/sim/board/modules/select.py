"""Stands in for `select`. The interpreter's own sleeps 1 ms in each poll of a stream written in Python."""

from errno import ENOENT as _ENOENT
from select import POLLERR, POLLHUP, POLLIN, POLLOUT  # noqa: F401
from time import ticks_diff as _ticks_diff

from .. import events as _events
from ..clock import ticks_ms as _ticks_ms

if False:
    from typing import Any


class _Ready(list):  # type: ignore[type-arg]
    def __bool__(self) -> bool:
        return True  # like the iterator that a chip gives


_NOTHING = _Ready()


class poll:
    def __init__(self) -> None:
        self._entries: "list[list[Any]]" = []  # stream, the events wanted, [stream, the events found]
        self._ready = _Ready()
        self._all = _Ready()  # every stream: the answer when there is but one, and it is ready

    def register(self, stream: "Any", wanted: int = POLLIN | POLLOUT) -> None:
        self.unregister(stream)
        self._entries.append([stream, wanted, [stream, 0]])
        self._all.append(self._entries[-1][2])

    def unregister(self, stream: object) -> None:
        self._entries = [entry for entry in self._entries if entry[0] is not stream]
        self._all = _Ready([entry[2] for entry in self._entries])

    def modify(self, stream: object, wanted: int) -> None:
        for entry in self._entries:
            if entry[0] is stream:
                entry[1] = wanted
                return
        raise OSError(_ENOENT)

    def ipoll(self, timeout: "int | None" = -1, one_shot: int = 0) -> _Ready:
        if timeout != 0 or one_shot or len(self._entries) != 1:
            return self._wait(timeout, one_shot)
        entry = self._entries[0]  # a program looks like this before each byte of its console
        entry[2][1] = entry[0].ioctl(3, entry[1])
        return self._all if entry[2][1] else _NOTHING

    def _wait(self, timeout: "int | None", one_shot: int) -> _Ready:
        ready = self._ready
        ready.clear()
        start = _ticks_ms() if timeout else 0
        while True:
            left = 1000
            for entry in self._entries:
                found = entry[0].ioctl(3, entry[1])  # MP_STREAM_POLL
                if found:
                    entry[2][1] = found
                    ready.append(entry[2])
                    left = 0
                    if one_shot:
                        entry[1] = 0
            if timeout == 0:
                return ready
            if timeout is not None and timeout > 0:
                left = min(left, timeout - _ticks_diff(_ticks_ms(), start))
            if left <= 0:
                return ready
            _events.wait(left)

    def poll(self, timeout: "int | None" = -1) -> "list[tuple[Any, int]]":
        return [(stream, found) for stream, found in self.ipoll(timeout)]
