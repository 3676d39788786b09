"""The kernels beside the products that every model needs: changes of width, ReLU, softmax and updates."""

import micropython


@micropython.viper
def pack(i: int, v: int, source: ptr32, x: ptr16, add: int):
    """Rounds `source`, whose exponent is `v`, into `x`. With `add`, both first become their sum."""
    count = i
    exponent = v
    spare = int(uint(-1) >> 27) & 32
    if add:
        own = (x[i] ^ 32768) - 32783
        exponent += 1
        if own > exponent:
            exponent = own
        v = exponent - v
        if v > 31:
            v = 31
        down = v + spare
        own = exponent - own
        if own > 31:
            own = 31
        while i:
            i -= 1
            v = (x[i] ^ 32768) - 32768 << 15 >> own
            source[i] = (source[i] << spare >> down) + v
        i = count
    peak = 1
    while i:
        i -= 1
        v = source[i]
        peak = v + v ^ v | peak
    i = 31
    v = peak << spare
    while v > 0:
        v += v
        i -= 1
    x[count] = i + exponent - 15
    up = spare + 31 - i
    down = spare + 15
    i = count
    while i:
        i -= 1
        v = (source[i] << up >> down) + 1 >> 1
        x[i] = (v + 32768 >> 16) * -1 + v  # rounding may reach 32768


@micropython.viper
def unpack(i: int, x: ptr16, out: ptr32) -> int:
    """Returns the exponent of `out`."""
    exponent = (x[i] ^ 32768) - 32783
    while i:
        i -= 1
        out[i] = (x[i] ^ 32768) - 32768 << 15
    return exponent


@micropython.viper
def copy(i: int, source: ptr16, out: ptr16):
    """With 0 for the `source`, `out` becomes zeros."""
    while i:
        i -= 1
        out[i] = 0
        if int(source):
            out[i] = source[i]


@micropython.viper
def multiply(i: int, a: ptr16, b: ptr16, out: ptr32) -> int:
    """Element by element. Returns the exponent of `out`."""
    exponent = (a[i] ^ 32768) + (b[i] ^ 32768) - 65536
    while i:
        i -= 1
        out[i] = ((a[i] ^ 32768) - 32768) * ((b[i] ^ 32768) - 32768)
    return exponent


@micropython.viper
def narrow(i: int, v: int, source: ptr32, first: int, out: ptr32, bits: int, mass: int) -> int:
    """Rounds `i` elements from `source[first]` on, and returns the shift.

    That is the smallest, from `v` up, that keeps each magnitude within 2**bits and their sum within 2**mass.
    """
    count = i
    shift = v
    source = ptr32(first * 4 + int(source))
    spare = int(uint(-1) >> 27) & 32
    peak = 1
    while i:
        i -= 1
        v = source[i]
        peak = v + v ^ v | peak
    i = 31
    v = peak << spare
    while v > 0:
        v += v
        i -= 1
    up = spare + 31 - i
    v = i - bits
    if v > shift:
        shift = v
    down = i - 13
    if down < 0:
        down = 0
    mass = down - mass
    down += spare
    i = count
    total = i
    while i:
        i -= 1
        v = source[i] << spare >> down
        total = (v >> 31 ^ v) + total
    v = total
    while v:
        v >>= 1
        mass += 1
    if mass > shift:
        shift = mass
    down = shift - 1 + up
    v = spare + 31
    if down > v:
        down = v
    i = count
    while i:
        i -= 1
        out[i] = (source[i] << up >> down) + 1 >> 1
    return shift


@micropython.viper
def largest(i: int, source: ptr32) -> int:
    """The index of the largest element, the lowest of equals."""
    spare = int(uint(-1) >> 27) & 32
    best = 0
    top = source[0] << spare
    while i:
        i -= 1
        v = source[i] << spare
        if v >= top:
            best = i
            top = v
    return best


@micropython.viper
def relu(i: int, x: ptr16, gradient: ptr16, out: ptr32):
    """`out` becomes max(x, 0), with an exponent 14 below that of `x`.

    Unless the packed `gradient` is 0, it is halved, and cleared where `x` is negative.
    """
    while i:
        i -= 1
        passes = (x[i] >> 15) - 1
        out[i] = (x[i] & passes) << 14
        if int(gradient):
            gradient[i] = (gradient[i] ^ 32768) - 32767 >> 1 & passes


@micropython.viper
def softmax(i: int, v: int, scores: ptr32, vectors: int, powers: ptr16, bits: int, fine: int) -> int:
    """Turns runs of `i` base-2 scores, whose exponent is `v`, into probabilities of 2**bits.

    Returns the last run's sum of 2**(score - top score), in Q14. `fine` ones count powers below 2**-15.
    With no `bits`, a run becomes those powers in Q15, and it returns the sum of what they lack, in Q30.
    With no `powers`, a run holds them already, and `v` is the sum in Q15 of which they are a part.
    """
    count = i
    total = v
    spare = int(uint(-1) >> 27) & 32
    v = -8 - v
    if v < 1:
        v = 1
    if v > 31:
        v = 31
    down = v + spare
    coarse = 15 - fine * 15
    while vectors:
        vectors -= 1
        if int(powers):
            top = scores[0] << spare
            i = count
            while i:
                i -= 1
                v = scores[i] << spare
                if top < v:
                    top = v
            top = (1 << down - 1) + top
            total = 0
            tail = 0  # what lies below 2**-15 matters in a large vocabulary
            i = count
            while i:
                i -= 1
                v = int(uint(top - (scores[i] << spare)) >> down)
                if v > 8191:
                    v = 8191
                v = powers[v & 255] << 15 >> (v >> 8)
                tail = (v & 32767) + tail
                total = (v >> 15) + total
                scores[i] = v >> coarse
            if not bits:
                return tail
            total = (tail >> 15) + total
        v = total
        drop = 29 - bits
        while v > 65536:
            v = v + 1 >> 1
            drop += 1
        v = 0x20000000 // v
        half = 1 << drop >> 1
        i = count
        if fine:
            while i:
                i -= 1
                scores[i] = ((scores[i] & 32767) * v >> 15) + (scores[i] >> 15) * v + half >> drop
        while i:
            i -= 1
            scores[i] = scores[i] * v + half >> drop
        scores = ptr32(count * 4 + int(scores))
    return total >> 1


# From a summed gradient to new masters. Steps are Q14 fractions of a master's last bit.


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
