"""Element by element: changes of width, RMSNorm, SwiGLU and ReLU."""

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
    total = 1
    while i:
        i -= 1
        v = source[i]
        total = v + v ^ v | total
    i = 31
    while not total >> i & 1:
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
def tally(i: int, v: int, source: ptr32, least: int, by_mass: int) -> int:
    """Of the magnitudes, shifted down by `v`, that reach `least`: their sum, or their number."""
    spare = int(uint(-1) >> 27) & 32
    down = v + spare
    total = 0
    while i:
        i -= 1
        v = source[i] << spare >> down
        v = v >> 31 ^ v
        if v >= least:
            total = (v - 1) * by_mass + 1 + total
    return total


@micropython.viper
def normalise(i: int, v: int, x: ptr16, gain: ptr16, unit: ptr16, out: ptr32) -> int:
    """`unit` becomes `x` over its length, times `v` / 2**29, and `out` that times the gain.

    Returns the exponent of `out`. The packed gain is followed by epsilon, epsilon's exponent and the shift
    of each square. The packed `unit` is followed by the factor that made it, and that factor's exponent.
    """
    numerator = v
    count = i
    settings = ptr16(i * 2 + int(gain))
    exponent = (x[i] ^ 32768) - 32768
    down = settings[3]
    total = 0
    while i:
        i -= 1
        v = (x[i] ^ 32768) - 32768
        total = (v * v >> down) + total
    # Each step of `lift` makes the unit of `total` four times as large.
    i = exponent * 2 + 32768 - (settings[2] ^ 32768)
    v = total
    lift = 1
    while i < 0:
        i += 2
        v >>= 2
        lift += 1
    if i < 31:
        v = (settings[1] << 15 >> i) + v
    v = v >> 2 | 1
    while not v >> 28:
        v <<= 2
        lift -= 1
    root = 0
    i = 16384
    while i:
        root += i
        if root * root > v:
            root -= i
        i >>= 1
    inverse = numerator // root
    i = count
    notes = ptr16(i * 2 + int(unit))
    notes[0] = -14 - lift
    notes[1] = inverse
    notes[2] = -29 - lift - exponent
    while i:
        i -= 1
        v = ((x[i] ^ 32768) - 32768) * inverse + 16384 >> 15
        unit[i] = v
        out[i] = ((gain[i] ^ 32768) - 32768) * v
    return (settings[0] ^ 32768) - 32782 - lift


@micropython.viper
def normalise_backward(i: int, v: int, gradient: ptr16, unit: ptr16, out: ptr32) -> int:
    """From the gradient of `unit` to that of `x`, whose exponent it returns. `v` is each square's shift."""
    count = i
    down = v
    notes = ptr16(i * 2 + int(unit))
    coarse = v + 3 >> 1
    inverse = notes[1] >> coarse
    exponent = (gradient[i] ^ 32768) + (notes[2] ^ 32768) + coarse - 65536
    v = 0
    while i:
        i -= 1
        v = (((gradient[i] ^ 32768) - 32768) * ((unit[i] ^ 32768) - 32768) >> down) + v
    down = 65536 - notes[0]  # the exponent of `unit` is always negative
    if down > 31:
        down = 31
    v >>= down
    i = count
    while i:
        i -= 1
        out[i] = ((gradient[i] ^ 32768) - 32768 - (((unit[i] ^ 32768) - 32768) * v >> down)) * inverse
    return exponent


@micropython.viper
def swiglu(i: int, v: int, gate: ptr16, up: ptr16, out: ptr32, sigmoids: ptr16) -> int:
    """`out` becomes silu(gate) * up; returns its exponent.

    If `v` is 1, `gate` becomes the gradient of `out` by `up`, and `up` becomes its gradient by `gate`.
    """
    gradients = v
    v = 32773 - (gate[i] ^ 32768)  # to Q10, after a shift up by 15
    exponent = (up[i] ^ 32768) - 32763 - v
    up[i] = up[i] + gradients
    if v < 0:
        v = 0
    if v > 31:
        v = 31
    down = v
    while i:
        i -= 1
        g = (gate[i] ^ 32768) - 32768
        u = (up[i] ^ 32768) - 32768
        sign = g >> 31 | 1
        v = g * sign << 15 >> down
        if v > 16383:
            v = 16383
        z = v
        near = ptr16((v >> 7 << 1) + int(sigmoids))
        low = near[0]
        v = (((v & 127) * (near[1] - low) >> 7) + low) * sign + 16384  # the sigmoid, in Q15
        g = g * v + 16384 >> 15
        out[i] = g * u
        if gradients:
            gate[i] = g
            up[i] = (((z * sign * v >> 15) * (32768 - v) >> 11) + (v >> 1)) * u + 16384 >> 15
    return exponent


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
