"""Products with a base matrix, held as panels: 16 rows, column after column, each byte `w + 128`.

Inputs are made odd, so each has an inverse modulo 2**32. With `t[j] = x[j] / x[j + 1]`, the chain
`((w[0] * t[0] + w[1]) * t[1] + ...` telescopes to the dot product, at six instructions a term.
"""

import micropython


@micropython.viper
def prepare(i: int, v: int, source: ptr32, t: ptr32) -> int:
    """Turns `i` inputs into ratios of odd numbers of `v` bits, and returns the shift. It may work in place.

    After the ratios, padded to 16, come a zero and the start of the chain, which cancels the 128s.
    """
    count = i
    shift = 31 - v
    spare = 65536
    spare = spare * spare >> 27
    top = 31
    peak = 1
    while i:
        i -= 1
        v = source[i]
        peak = v + v ^ v | peak
    while not peak >> top & 1:
        top -= 1
        shift -= 1
    up = spare
    down = spare + shift
    if shift < 0:
        up = spare - shift
        down = spare
    end = count + 15 & -16
    total = end - count
    t[end] = 0
    i = end
    while i ^ count:
        i -= 1
        t[i] = 1
    v = -1  # minus the inverse of the next input
    while i:
        i -= 1
        # Ties go down at odd places, so that many zeros do not add up.
        x = (i & 1) * -1 + (source[i] << up) >> down | 1
        t[i] = x * v * -1
        total += x
        v = x * 3 ^ 28  # right in 5 bits; each of Newton's steps doubles that
        v = (x * v + 2) * v
        v = (x * v + 2) * v
        v = (x * v + 2) * v
    t[end + 1] = total * v << 7
    return shift


# fmt: off
@micropython.viper
def product(w: ptr8, t: ptr32, out: ptr32, scales: ptr8, row: int, last: int, columns: int):
    """Rows `row` up to `last`, which `w` holds, each times its scale / 256. `columns` includes padding."""
    ratios = t
    start = t[columns + 1]
    lane = w
    while row ^ last:
        w = lane
        t = ratios
        a = start
        while t[0]:
            a = ((((((((((((((((a + 0
                + w[0]) * t[0] + w[16]) * t[1] + w[32]) * t[2] + w[48]) * t[3]
                + w[64]) * t[4] + w[80]) * t[5] + w[96]) * t[6] + w[112]) * t[7]
                + w[128]) * t[8] + w[144]) * t[9] + w[160]) * t[10] + w[176]) * t[11]
                + w[192]) * t[12] + w[208]) * t[13] + w[224]) * t[14] + w[240]) * t[15]
            w = ptr8(int(w) + 256)
            t = ptr32(int(t) + 64)
        out[row] = ((a >> 8 & 0xFFFFFF ^ 0x800000) - 0x800000) * scales[row]
        row += 1
        lane = ptr8(int(lane) + 1)
        if not row & 15:
            lane = ptr8(int(w) - 15)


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
            a[0] = ((((((((((((((((a[0] + 0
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
def scale(i: int, source: ptr32, scales: ptr8, out: ptr32):
    """Multiplies each row's gradient by that row's scale / 256."""
    spare = 65536
    spare = spare * spare >> 27
    down = spare + 8
    while i:
        i -= 1
        out[i] = (source[i] << spare >> down) * scales[i]


@micropython.viper
def lookup(i: int, v: int, w: ptr8, start: int, out: ptr32):
    """The row that begins at `w[start]`, times its scale `v`."""
    while i:
        i -= 1
        out[i] = (w[i * 16 + start] - 128) * v
