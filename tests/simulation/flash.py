"""A board's files. Harsher than littlefs: a power cut leaves half of a write."""

import errno
import io


class PowerCut(BaseException):
    pass


class Flash:
    """`touch` hears of each access, and may raise PowerCut."""

    def __init__(self, touch):
        self.files = {}
        self.touch = touch

    def read(self, path):
        if path not in self.files:
            raise OSError(errno.ENOENT)
        return self.files[path]

    def open(self, path, mode):
        if mode in ("wb", "ab"):
            self.files[path] = self.files.get(path, b"") if mode == "ab" else b""
            return _Writer(self, path)
        if "checkpoint" in path:
            self.touch("copy")
        return io.BytesIO(self.read(path))

    def list(self, folder):
        start = len(folder) + 1
        return [(path[start:], len(data)) for path, data in self.files.items() if path.startswith(folder)]

    def remove(self, path):
        self.read(path)
        del self.files[path]

    def rename(self, old, new):
        self.files[new] = self.read(old)
        del self.files[old]


class _Writer(io.RawIOBase):
    def __init__(self, flash, path):
        self.flash, self.path = flash, path

    def seek(self, offset, whence):
        return len(self.flash.files[self.path])

    def write(self, data):
        half = len(data) // 2
        self.flash.files[self.path] += data[:half]
        self.flash.touch("checkpoint" if "checkpoint" in self.path else "upload")
        self.flash.files[self.path] += data[half:]
