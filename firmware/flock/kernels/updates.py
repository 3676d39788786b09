"""From a summed gradient to new masters. Steps are Q14 fractions of a master's last bit."""

import micropython


@micropython.viper
def scale(i: int, v: int, gradient: ptr32, clip: int, down: int, out: ptr32):
    """Turns a gradient into steps: the rate `v` for each mean magnitude, and at most `clip` times that.

    `out[0]` becomes the sum of its squares, each shifted by `down`.
    """
    count = i
    rate = v
    spare = int(uint(-1) >> 27) & 32
    total = 0
    squares = 0
    while i:
        i -= 1
        v = gradient[i] << spare >> spare
        total = (v >> 31 | 1) * v + total
        squares = (v * v >> down) + squares
    out[0] = squares
    total = total // count + 1
    rate = (rate << 10) // total
    high = total * clip
    low = 0 - high
    i = count
    while i:
        i -= 1
        v = gradient[i] << spare >> spare
        if v > high:
            v = high
        if v < low:
            v = low
        gradient[i] = v * rate


@micropython.viper
def consolidate(i: int, v: int, masters: ptr16, steps: ptr32, prior: ptr16, importance: ptr16):
    """Adds to each step a part of its master's way from the prior: importance times `v` / 2**22, to a half.

    With `v` below 0, adds the square of each step to its importance, and cancels the step.
    """
    pull = v
    spare = int(uint(-1) >> 27) & 32
    while i:
        i -= 1
        step = steps[i] << spare >> spare
        if pull < 0:
            v = step + 8192 >> 14
            v = (v * v + 32 >> 6) + importance[i]
            if v > 65280:
                v = 65280
            importance[i] = v
            step = 0
        v = (importance[i] - 32768) * pull >> 8
        if v > 8192:
            v = 8192
        if v > 0:
            step = (masters[i] - prior[i]) * v + step
        steps[i] = step


@micropython.viper
def descend(i: int, v: int, masters: ptr16, steps: ptr32):
    """Takes from each master its step, and `v` / 2**20 of itself."""
    decay = v
    spare = int(uint(-1) >> 27) & 32
    while i:
        i -= 1
        v = ((masters[i] - 32768) * decay >> 6) + (steps[i] << spare >> spare)
        v = masters[i] - (v + 8192 >> 14)
        if v > 65280:
            v = 65280
        if v < 256:
            v = 256
        masters[i] = v
        steps[i] = 0
