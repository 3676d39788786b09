"""The steps of which `bench/vector_model.py` composes the S3's vector instructions. They run under QEMU.

Each takes the addresses of the registers that it uses, and returns 0 or one of the faults.
"""

import micropython
from micropython import const

MISALIGNED = const(2)
SATURATED = const(3)
OUTSIDE = const(4)
TOO_FAR = const(5)

_GUARD = const(0xA5A5)  # what lies between buffers under emulation


@micropython.viper
def load(target: ptr16, address: ptr32, size: int, filled: int) -> int:
    """Repeats `size` bytes until it has `filled` so many."""
    if address[0] & size - 1:
        return MISALIGNED
    source = ptr16(address[0])
    other = size - 16
    while filled:
        filled -= 2
        half = source[(filled & size - 1) >> 1]
        target[filled >> 1] = half
        other |= half ^ _GUARD
    if not other:
        return OUTSIDE
    return 0


@micropython.viper
def load_byte(target: ptr8, address: ptr32) -> int:
    lane = 16
    while lane:
        lane -= 1
        target[lane] = ptr8(address[0])[0]
    return 0


@micropython.viper
def store(source: ptr32, address: ptr32, size: int) -> int:
    if address[0] & size - 1:
        return MISALIGNED
    target = ptr32(address[0])
    while size:
        size -= 4
        target[size >> 2] = source[size >> 2]
    return 0


@micropython.viper
def advance(address: ptr32, step: ptr32) -> int:
    address[0] += step[0]
    return 0


@micropython.viper
def logic(target: ptr32, x: ptr32, y: ptr32, both: int, one: int, words: int) -> int:
    """Keeps the bits of the mask `both` that both have, and those of `one` that only one has."""
    while words:
        words -= 1
        target[words] = x[words] & y[words] & both | (x[words] ^ y[words]) & one
    return 0


@micropython.viper
def add_8(target: ptr8, x: ptr8, y: ptr8) -> int:
    lane = 16
    while lane:
        lane -= 1
        total = (x[lane] ^ 128) + (y[lane] ^ 128) - 256
        if total + 128 >> 8:
            return SATURATED
        target[lane] = total
    return 0


@micropython.viper
def add_16(target: ptr16, x: ptr16, y: ptr16) -> int:
    lane = 8
    while lane:
        lane -= 1
        total = (x[lane] ^ 32768) + (y[lane] ^ 32768) - 65536
        if total + 32768 >> 16:
            return SATURATED
        target[lane] = total
    return 0


@micropython.viper
def add_32(target: ptr32, x: ptr32, y: ptr32) -> int:
    lane = 4
    while lane:
        lane -= 1
        total = x[lane] + y[lane]
        if (total ^ x[lane]) & (total ^ y[lane]) < 0:
            return SATURATED
        target[lane] = total
    return 0


@micropython.viper
def less_16(target: ptr16, x: ptr16, y: ptr16) -> int:
    lane = 8
    while lane:
        lane -= 1
        target[lane] = (x[lane] ^ 32768) - (y[lane] ^ 32768) >> 16
    return 0


@micropython.viper
def extreme(target: ptr32, x: ptr32, y: ptr32, flip: int) -> int:
    """The larger of each pair, or with a `flip` of -1 the smaller."""
    lane = 4
    while lane:
        lane -= 1
        best = x[lane] ^ flip
        other = y[lane] ^ flip
        if best < other:
            best = other
        target[lane] = best ^ flip
    return 0


@micropython.viper
def shift(target: ptr32, x: ptr32, amount: ptr32, up: int) -> int:
    """A chip saturates on the way up. What it shifts in from above is not known, so here that is noise."""
    bits = amount[0]
    if bits > 31:
        return TOO_FAR
    lane = 4
    while lane:
        lane -= 1
        value = x[lane] >> bits ^ 0x2AAAAAAB << 31 - bits << 1
        if up:
            value = x[lane] << bits
            if value >> bits != x[lane]:
                return SATURATED
        target[lane] = value
    return 0


@micropython.viper
def times_8(target: ptr8, x: ptr8, y: ptr8, amount: ptr32) -> int:
    """Emulators agree that it would wrap. It is refused all the same."""
    if amount[0] > 15:
        return TOO_FAR
    lane = 16
    while lane:
        lane -= 1
        value = ((x[lane] ^ 128) - 128) * ((y[lane] ^ 128) - 128) >> amount[0]
        if value + 128 >> 8:
            return SATURATED
        target[lane] = value
    return 0


@micropython.viper
def times_unsigned_16(target: ptr16, x: ptr16, y: ptr16, amount: ptr32) -> int:
    """It drops the bits that do not fit."""
    if amount[0] > 15:
        return TOO_FAR
    lane = 8
    while lane:
        lane -= 1
        target[lane] = x[lane] * y[lane] >> amount[0]
    return 0


@micropython.viper
def interleave(x: ptr8, y: ptr8, pair: ptr8, size: int, undo: int) -> int:
    """`pair` holds a copy of both. Their elements, of `size` bytes, take turns; or else they stop that."""
    place = 32
    while place:
        place -= 1
        apart = (place & size) // size * 16 + (place >> 1 & -size) + (place & size - 1)
        source = apart
        target = place
        if undo:
            source = place
            target = apart
        if target < 16:
            x[target] = pair[source]
        else:
            y[target - 16] = pair[source]
    return 0


@micropython.viper
def funnel(target: ptr8, pair: ptr8, start: ptr32) -> int:
    place = 16
    while place:
        place -= 1
        target[place] = pair[start[0] + place]
    return 0


@micropython.viper
def multiply(sums: ptr8, step: int, x: ptr16, y: ptr16, y_step: int) -> int:
    """Adds eight products to sums of 5 bytes, which lie `step` bytes apart."""
    lane = 8
    while lane:
        lane -= 1
        own = ptr8(lane * step + int(sums))
        low = ((x[lane] ^ 32768) - 32768) * ((y[lane * y_step] ^ 32768) - 32768) + own[0]
        high = (low >> 8) + own[1] + (own[2] << 8) + (own[3] << 16)
        top = (high >> 24) + (own[4] ^ 128) - 128
        if top + 128 >> 8:
            return SATURATED
        own[0] = low
        own[1] = high
        own[2] = high >> 8
        own[3] = high >> 16
        own[4] = top
    return 0


@micropython.viper
def take(target: ptr16, sums: ptr8, amount: ptr32) -> int:
    """Each sum, shifted down, as 16 bits."""
    bits = amount[0]
    if uint(bits) > uint(39):
        return TOO_FAR
    lane = 8
    while lane:
        lane -= 1
        own = ptr8(lane * 5 + int(sums))
        value = own[1] | own[2] << 8 | own[3] << 16 | own[4] << 24
        if bits >= 8:
            value >>= bits - 8
        elif not value + 32768 >> 16:
            value = (value << 8 | own[0]) >> bits
        if value + 32768 >> 16:
            return SATURATED
        target[lane] = value
    return 0
