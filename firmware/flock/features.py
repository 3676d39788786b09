"""Windows of raw samples into a classifier's features, with the same bits as the PC's `Windowing`.

No float is computed with: a sample is stored in single precision and its bits are read. So the result is
the same whatever the interpreter's floats are, and a sample leaves no garbage.
"""

from array import array
from struct import pack_into

from flockcore import const

if False:
    from collections.abc import Sequence

_MAX_COUNT = const(16383)  # so the square of a difference of two is a small integer
_FAR = const(1 << 28)  # beyond any centre and its counts


class Features:
    def __init__(self, spec: "tuple[int, int, Sequence[int], Sequence[int]]") -> None:
        self._length, self._hop, self._shifts, self._centres = spec
        channels = len(self._shifts)
        # One for each channel, and with no copy, since a small heap has few long stretches.
        self._rings = [array("h", range(self._length)) for _ in range(channels)]
        self._row = array("h", bytes(8 * channels))
        self._bits = bytearray(4 * channels)
        self.reset()

    def reset(self) -> None:
        """Call it after a pause, or when the activity changes, so that no window spans both."""
        self._at = 0
        self._due = self._length

    def add(self, sample: "Sequence[float]") -> "array[int] | None":
        """Every hop, all channels' means, deviations, minima and maxima. The next window reuses the row."""
        channels, bits = len(self._shifts), self._bits
        if len(sample) != channels:
            raise ValueError("a sample needs %d values" % channels)
        for channel in range(channels):
            pack_into("<f", bits, 4 * channel, sample[channel])
            if bits[4 * channel + 3] & 127 == 127 and bits[4 * channel + 2] > 127:
                raise ValueError("a sample is not finite")
        for channel in range(channels):
            count = _rounded(bits, 4 * channel, self._shifts[channel]) - self._centres[channel]
            self._rings[channel][self._at] = max(-_MAX_COUNT, min(count, _MAX_COUNT))
        self._at = (self._at + 1) % self._length
        self._due -= 1
        if self._due:
            return None
        self._due = self._hop
        for channel in range(channels):
            self._summarise(channel, channels)
        return self._row

    def _summarise(self, channel: int, channels: int) -> None:
        ring, row, length = self._rings[channel], self._row, self._length
        total, least, most = 0, _MAX_COUNT, -_MAX_COUNT
        for at in range(length):
            count = ring[at]
            total += count
            if count < least:
                least = count
            if count > most:
                most = count
        mean = (total + length // 2) // length
        variance = rest = 0  # apart, since the sum of the squares would not be a small integer
        for at in range(length):
            distance = abs(ring[at] - mean)
            square = distance * distance
            variance += square // length
            rest += square % length
        row[channel] = mean
        row[channels + channel] = _root(variance + rest // length)
        row[2 * channels + channel] = least
        row[3 * channels + channel] = most


def _rounded(bits: bytearray, at: int, shift: int) -> int:
    """The float at `at` times 2 ** shift, with halves rounded away from 0."""
    mantissa = 0x800000 | (bits[at + 2] & 127) << 16 | bits[at + 1] << 8 | bits[at]
    down = 150 - ((bits[at + 3] & 127) << 1 | bits[at + 2] >> 7) - shift
    if down > 24:  # also zero and subnormals, since no shift is above 100
        return 0
    if down > 0:
        size = ((mantissa >> (down - 1)) + 1) >> 1
    else:
        size = mantissa << -down if down > -5 else _FAR
    return -size if bits[at + 3] > 127 else size


def _root(value: int) -> int:
    root, bit = 0, 1 << 14
    while bit:
        if (root + bit) * (root + bit) <= value:
            root += bit
        bit >>= 1
    return root
