"""Changes of width, and plain arithmetic on whole vectors."""

import micropython


@micropython.viper
def pack(i: int, v: int, source: ptr32, x: ptr16, add: int):
    """Rounds `source`, whose exponent is `v`, into `x`. With `add`, both first become their sum."""
    count = i
    exponent = v
    spare = 65536
    spare = spare * spare >> 27
    if add:
        own = (x[i] ^ 32768) - 32783
        exponent += 1
        if own > exponent:
            exponent = own
        down = exponent - v
        if down > 31:
            down = 31
        down += spare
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
    while not peak >> i & 1:
        i -= 1
    x[count] = exponent + i - 15
    up = spare
    down = spare + i - 16
    if i < 16:
        up = spare + 16 - i
        down = spare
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

    That is the smallest, from `v` up, which leaves each magnitude within 2**bits and their sum within 2**mass.
    """
    count = i
    shift = v
    source = ptr32(first * 4 + int(source))
    spare = 65536
    spare = spare * spare >> 27
    total = 1
    while i:
        i -= 1
        v = source[i]
        total = v + v ^ v | total
    i = 31
    while not total >> i & 1:
        i -= 1
    if i - bits > shift:
        shift = i - bits
    down = 0
    if i > 13:
        down = i - 13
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
    up = spare
    down = shift - 1
    if down > 31:
        down = 31
    if down < 0:
        up -= down
        down = 0
    down += spare
    i = count
    while i:
        i -= 1
        out[i] = (source[i] << up >> down) + 1 >> 1
    return shift


@micropython.viper
def largest(i: int, source: ptr32) -> int:
    """The index of the largest element, the lowest of equals."""
    spare = 65536
    spare = spare * spare >> 27
    best = i - 1
    top = source[best] << spare
    while i:
        i -= 1
        if source[i] << spare >= top:
            best = i
            top = source[i] << spare
    return best
