"""Products with a base matrix, and with rows of 16-bit values: an adapter's masters, keys and values.

A base matrix is held as panels: 16 rows, column after column, each byte `w + 128`. Its inputs are made odd,
so each has an inverse modulo 2**32. With `t[j] = x[j] / x[j + 1]`, the chain
`((w[0] * t[0] + w[1]) * t[1] + ...` telescopes to the dot product, at six instructions a term.
"""

import micropython


@micropython.viper
def prepare(i: int, v: int, source: ptr32, scales: ptr8, t: ptr32) -> int:
    """Turns `i` inputs into ratios of odd numbers of `v` bits, and returns the shift. It may work in place.

    Unless `scales` is 0, each input is first multiplied by its scale / 256. With no bits, that is all.
    After the ratios, padded to 16, come a zero and the start of the chain, which cancels the 128s.
    """
    count = i
    shift = 31 - v
    spare = int(uint(-1) >> 27) & 32
    peak = 1
    if int(scales):
        down = spare + 8
        while i:
            i -= 1
            v = (source[i] << spare >> down) * scales[i]
            t[i] = v
            peak = v + v ^ v | peak
        if shift == 31:
            return 0
        source = t
    while i:
        i -= 1
        v = source[i]
        peak = v + v ^ v | peak
    v = peak << spare
    while v > 0:
        v += v
        shift -= 1
    up = spare
    down = spare + shift
    if shift < 0:
        up = spare - shift
        down = spare
    i = count + 15 & -16
    end = i
    total = i - count
    t[i] = 0
    while i ^ count:
        i -= 1
        t[i] = 1
    inverse = 1  # of the next input
    while i:
        i -= 1
        # Ties go down at odd places, so that many zeros do not add up.
        v = (source[i] << up) - (i & 1) >> down | 1
        t[i] = inverse * v
        total += v
        x = v
        v = v * 3 ^ 28  # -1 / x, right in 5 bits; each of Newton's steps doubles that
        v = (x * v + 2) * v
        v = (x * v + 2) * v
        inverse = (-2 - x * v) * v
    t[end + 1] = total * -128 * inverse
    return shift


# fmt: off
@micropython.viper
def product(w: ptr8, t: ptr32, out: ptr32, scales: ptr8, row: int, last: int, columns: int):
    """Rows `row` up to `last`, which `w` holds, each times its scale / 256. `columns` includes padding."""
    ratios = t
    start = (t[columns + 1] + 0x3FFFFFFF) + 1  # so that no sum is negative
    back = columns * 16 - 1
    out = ptr32(row * 4 + int(out))
    last += int(scales)
    scales = ptr8(row + int(scales))
    while last ^ int(scales):
        stop = int(scales) + 16
        if uint(last) < uint(stop):
            stop = last
        while stop ^ int(scales):
            t = ratios
            a = start
            while t[0]:
                a = ((((((((((((((((a
                    + w[0]) * t[0] + w[16]) * t[1] + w[32]) * t[2] + w[48]) * t[3]
                    + w[64]) * t[4] + w[80]) * t[5] + w[96]) * t[6] + w[112]) * t[7]
                    + w[128]) * t[8] + w[144]) * t[9] + w[160]) * t[10] + w[176]) * t[11]
                    + w[192]) * t[12] + w[208]) * t[13] + w[224]) * t[14] + w[240]) * t[15]
                w = ptr8(int(w) + 256)
                t = ptr32(int(t) + 64)
            out[0] = ((a >> 8 & 0x7FFFFF) - 0x400000) * scales[0]
            out = ptr32(int(out) + 4)
            scales = ptr8(int(scales) + 1)
            w = ptr8(int(w) - back)
        w = ptr8(back - 15 + int(w))


@micropython.viper
def transposed(w: ptr8, t: ptr32, out: ptr32, row: int, last: int, columns: int):
    """Takes each column's chain in `out` on through rows `row` up to `last`. Row 0 begins the chains."""
    if not row:
        end = 0
        while t[end]:
            end += 16
        start = t[end + 1]
        end = columns
        while end:
            end -= 1
            out[end] = start
    t = ptr32(row * 4 + int(t))
    while row < last:
        a = out
        end = columns * 16 + int(w)
        while end ^ int(w):
            a[0] = ((((((((((((((((a[0]
                + w[0]) * t[0] + w[1]) * t[1] + w[2]) * t[2] + w[3]) * t[3]
                + w[4]) * t[4] + w[5]) * t[5] + w[6]) * t[6] + w[7]) * t[7]
                + w[8]) * t[8] + w[9]) * t[9] + w[10]) * t[10] + w[11]) * t[11]
                + w[12]) * t[12] + w[13]) * t[13] + w[14]) * t[14] + w[15]) * t[15]
            a = ptr32(int(a) + 4)
            w = ptr8(int(w) + 16)
        t = ptr32(int(t) + 64)
        row += 16
# fmt: on


@micropython.viper
def lookup(i: int, v: int, w: ptr8, start: int, out: ptr32):
    """The row that begins at `w[start]`, times its scale `v`."""
    while i:
        i -= 1
        out[i] = (w[i * 16 + start] - 128) * v


# fmt: off
@micropython.viper
def dots(row: ptr16, x: ptr32, out: ptr32, count: int, width: int, vectors: int):
    """For each of `vectors` vectors in `x`, its product with each of `count` rows."""
    rows = row
    while vectors:
        vectors -= 1
        row = rows
        vector = x
        end = width * 4 + int(x)
        fours = (width & -4) * 4 + int(x)
        last = count * 4 + int(out)
        while int(out) ^ last:
            x = vector
            total = 0
            while fours ^ int(x):
                total = (
                    (row[0] - 32768) * x[0] + total + (row[1] - 32768) * x[1]
                    + (row[2] - 32768) * x[2] + (row[3] - 32768) * x[3]
                )
                row = ptr16(int(row) + 8)
                x = ptr32(int(x) + 16)
            while end ^ int(x):
                total = (row[0] - 32768) * x[0] + total
                row = ptr16(int(row) + 2)
                x = ptr32(int(x) + 4)
            out[0] = total
            out = ptr32(int(out) + 4)
# fmt: on


@micropython.viper
def mix(row: ptr16, out: ptr32, first: int, weights: ptr32, count: int, width: int, vectors: int, add: int):
    """For each of `vectors` runs of `count` weights, the weighted sum of the rows, from `out[first]` on."""
    rows = row
    out = ptr32(first * 4 + int(out))
    while vectors:
        vectors -= 1
        row = rows
        vector = out
        end = width * 4 + int(out)
        fours = (width & -4) * 4 + int(out)
        if not add:
            while end ^ int(out):
                out[0] = 0
                out = ptr32(int(out) + 4)
        last = count * 4 + int(weights)
        while int(weights) ^ last:
            out = vector
            weight = weights[0]
            weights = ptr32(int(weights) + 4)
            while fours ^ int(out):
                out[0] = (row[0] - 32768) * weight + out[0]
                out[1] = (row[1] - 32768) * weight + out[1]
                out[2] = (row[2] - 32768) * weight + out[2]
                out[3] = (row[3] - 32768) * weight + out[3]
                row = ptr16(int(row) + 8)
                out = ptr32(int(out) + 16)
            while end ^ int(out):
                out[0] = (row[0] - 32768) * weight + out[0]
                row = ptr16(int(row) + 2)
                out = ptr32(int(out) + 4)


@micropython.viper
def outer(total: ptr32, x: ptr32, weights: ptr32, count: int, width: int):
    """Adds `x`, times each of `count` weights, to that row of `total`."""
    vector = x
    end = width * 4 + int(x)
    while count:
        count -= 1
        x = vector
        weight = weights[0]
        weights = ptr32(int(weights) + 4)
        while end ^ int(x):
            total[0] = (x[0] | 0) * weight + total[0]
            total = ptr32(int(total) + 4)
            x = ptr32(int(x) + 4)
