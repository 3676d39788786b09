"""Stands in for `neopixel`, which stock firmware has frozen in."""

from ..pins import bitstream as _bitstream

if False:
    from ..pins import Pin


class NeoPixel:
    ORDER = (1, 0, 2, 3)  # where red, green, blue and white lie in a pixel's bytes

    def __init__(self, pin: "Pin", n: int, bpp: int = 3, timing: "int | tuple[int, ...]" = 1) -> None:
        pin.init(pin.OUT)
        self.pin, self.n, self.bpp, self.buf = pin, n, bpp, bytearray(n * bpp)
        if isinstance(timing, int):
            timing = (400, 850, 800, 450) if timing else (800, 1700, 1600, 900)
        self.timing = timing

    def __len__(self) -> int:
        return self.n

    def __setitem__(self, index: int, colour: "tuple[int, ...]") -> None:
        for part in range(self.bpp):
            self.buf[index * self.bpp + self.ORDER[part]] = colour[part]

    def __getitem__(self, index: int) -> "tuple[int, ...]":
        return tuple(self.buf[index * self.bpp + place] for place in self.ORDER[: self.bpp])

    def fill(self, colour: "tuple[int, ...]") -> None:
        for index in range(self.n):
            self[index] = colour

    def write(self) -> None:
        _bitstream(self.pin, 0, self.timing, self.buf)
