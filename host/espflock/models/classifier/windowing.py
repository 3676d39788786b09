"""Raw samples into integer features, with the same bits as the firmware's `flock.features`."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

STATISTICS = ("mean", "std", "min", "max")
MAX_LENGTH = 4096
MAX_SHIFT = 100
MAX_CENTRE = 1 << 27
MAX_COUNT = (1 << 14) - 1  # so the square of a difference of two fits a board's small integer

_HEADROOM = 4  # times the furthest sample in pretraining
_GLITCH = 8  # times the distance that 99.9% of samples keep; a sample beyond that costs the rest no bits
_SAMPLES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Windowing:
    """A sample `x`, in single precision, counts as `round(x * 2**shift) - centre`, within MAX_COUNT."""

    channels: tuple[str, ...]
    length: int
    hop: int
    shifts: tuple[int, ...]
    centres: tuple[int, ...]

    def __post_init__(self) -> None:
        if not (
            all(type(each) is int for each in (self.length, self.hop, *self.shifts, *self.centres))
            and all(type(each) is str for each in self.channels)
            and 2 <= self.length <= MAX_LENGTH
            and 1 <= self.hop <= MAX_LENGTH
            and len(self.channels) == len(self.shifts) == len(self.centres)
            and max(map(abs, self.shifts)) <= MAX_SHIFT
            and max(map(abs, self.centres)) <= MAX_CENTRE
        ):
            raise ValueError("the window is out of range")

    @classmethod
    def fitting(cls, channels: tuple[str, ...], length: int, hop: int, samples: ArrayLike) -> "Windowing":
        """With the finest counts that leave room around `samples`, of shape (samples, channels)."""
        shifts, centres = [], []
        for values in np.asarray(samples, np.float64).T:
            middle = float(values.mean() if len(values) < 3 else np.median(values))
            usual, furthest = np.quantile(np.abs(values - middle), (0.999, 1))
            reach = _HEADROOM * min(furthest, _GLITCH * usual or furthest) or abs(middle) or 1
            finest = min(MAX_COUNT / reach, MAX_CENTRE / (abs(middle) or reach))
            shifts.append(max(-MAX_SHIFT, math.floor(math.log2(min(finest, 2.0**MAX_SHIFT)))))
            # Coarse, so that it is no sample of the recordings.
            centres.append(
                int(np.clip(round(math.ldexp(middle, shifts[-1]) / 256) * 256, -MAX_CENTRE, MAX_CENTRE))
            )
        return cls(channels, length, hop, tuple(shifts), tuple(centres))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(f"{channel}_{statistic}" for statistic in STATISTICS for channel in self.channels)

    @property
    def spec(self) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        """What the firmware's `Features` takes. It may travel as JSON."""
        return self.length, self.hop, self.shifts, self.centres

    def rows(self, samples: ArrayLike) -> NDArray[np.int64]:
        """(windows, features), in counts, of one recording of shape (samples, channels)."""
        counts = self._counts(samples)
        if len(counts) < self.length:
            return np.empty((0, len(self.features)), np.int64)
        windows = sliding_window_view(counts, self.length, axis=0)[:: self.hop]  # (windows, channels, length)
        parts = np.array_split(windows, windows.size // _SAMPLES_AT_ONCE + 1)
        return np.concatenate([self._statistics(part) for part in parts])

    def saturated(self, samples: ArrayLike) -> NDArray[np.bool_]:
        """True of each value that a board cuts off."""
        cut: NDArray[np.bool_] = np.abs(self._counts(samples)) == MAX_COUNT
        return cut

    def _counts(self, samples: ArrayLike) -> NDArray[np.int64]:
        scaled = np.ldexp(np.asarray(samples, np.float32).astype(np.float64), self.shifts)
        rounded = np.copysign(np.floor(np.abs(scaled) + 0.5), scaled)
        counts: NDArray[np.int64] = np.clip(rounded - self.centres, -MAX_COUNT, MAX_COUNT).astype(np.int64)
        return counts

    def _statistics(self, windows: NDArray[np.int64]) -> NDArray[np.int64]:
        mean = (windows.sum(axis=2) + self.length // 2) // self.length
        variance = np.square(windows - mean[..., None]).sum(axis=2) // self.length
        return np.hstack([mean, np.sqrt(variance).astype(np.int64), windows.min(axis=2), windows.max(axis=2)])
