"""A file on the PC as a board's flash."""

BLOCK = 4096
_ERASED = b"\xff" * BLOCK


class Image:
    def __init__(self, path: str) -> None:
        self._file = open(path, "r+b")  # noqa: SIM115
        self._blocks: int = self._file.seek(0, 2) // BLOCK

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        self._file.seek(block * BLOCK + offset)
        if self._file.readinto(buffer) != len(buffer):
            raise OSError(-0x104, "ESP_ERR_INVALID_SIZE")

    def writeblocks(self, block: int, data: bytes, offset: int = 0) -> None:
        self._file.seek(block * BLOCK + offset)
        self._file.write(data)

    def erase(self, block: int) -> None:
        Image.writeblocks(self, block, _ERASED)

    def ioctl(self, request: int, block: int) -> int:
        if request == 4:
            return self._blocks
        if request == 5:
            return BLOCK
        if request == 6:
            self.erase(block)
        return 0
