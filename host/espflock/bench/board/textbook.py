"""The baseline: a matrix product as one would first write it in viper, whose loads have no sign."""

import micropython


@micropython.viper
def product(weights: ptr8, x: ptr16, out: ptr32, rows: int, columns: int):
    for row in range(rows):
        total = 0
        for column in range(columns):
            weight = weights[row * columns + column]
            if weight > 127:
                weight -= 256
            value = x[column]
            if value > 32767:
                value -= 65536
            total += weight * value
        out[row] = total
