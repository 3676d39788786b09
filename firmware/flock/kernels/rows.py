"""Products with rows of 16-bit values: an adapter's masters, or cached keys and values."""

import micropython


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


@micropython.viper
def descend(i: int, v: int, masters: ptr16, gradient: ptr32):
    """Steps against the gradient, by the rate `v` for each mean magnitude of it, and clears it."""
    count = i
    rate = v
    spare = 65536
    spare = spare * spare >> 27
    total = 0
    while i:
        i -= 1
        v = gradient[i] << spare >> spare
        total = (v >> 31 | 1) * v + total
    mean = total // count + 1
    rate = (rate << 10) // mean
    high = mean * 16
    low = mean * -16
    i = count
    while i:
        i -= 1
        v = gradient[i] << spare >> spare
        gradient[i] = 0
        if v > high:
            v = high
        if v < low:
            v = low
        v = masters[i] - (v * rate + 8192 >> 14)
        if v > 65280:
            v = 65280
        if v < 256:
            v = 256
        masters[i] = v
