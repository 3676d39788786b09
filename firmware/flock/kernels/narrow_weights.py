"""Turns weights of 4 or 5 bits into the panels that products read. Only a plan with such weights imports it.

A tile is 16 columns of a panel. It has a byte for each column, with a step and a centre; then 16 bytes for
each pair of columns, with a code's highest four bits in each half; and for 5 bits, 16 bytes for each eight
columns, with the lowest bits. A weight is `code * step + centre`. One word works on four rows at once.
"""

import micropython


@micropython.viper
def decode(w: ptr32, out: ptr32, tiles: int, bits: int):
    """Codes are signed. With their signs flipped they are not, and so no byte borrows from the next."""
    low = 0x0F0F0F0F
    ones = 0x01010101
    signs = ones * 0x88
    while tiles:
        grids = ptr8(w)
        w = ptr32(int(w) + 16)
        end = int(w) + 128
        if bits == 4:
            while end ^ int(w):
                grid = grids[0] ^ 128
                step = (grid & 15) + 1
                least = ((grid >> 2) + 96 - step * 8) * ones
                grid = grids[1] ^ 128
                odd_step = (grid & 15) + 1
                odd_least = ((grid >> 2) + 96 - odd_step * 8) * ones
                x = w[0] ^ signs
                out[0] = (x & low) * step + least
                out[4] = (x >> 4 & low) * odd_step + odd_least
                x = w[1] ^ signs
                out[1] = (x & low) * step + least
                out[5] = (x >> 4 & low) * odd_step + odd_least
                x = w[2] ^ signs
                out[2] = (x & low) * step + least
                out[6] = (x >> 4 & low) * odd_step + odd_least
                x = w[3] ^ signs
                out[3] = (x & low) * step + least
                out[7] = (x >> 4 & low) * odd_step + odd_least
                grids = ptr8(int(grids) + 2)
                w = ptr32(int(w) + 16)
                out = ptr32(int(out) + 32)
        else:
            column = 0
            while column < 16:
                grid = grids[column] ^ 128
                step = (grid & 7) + 1
                least = ((grid >> 2) + 96 - step * 16) * ones
                lowest = ptr32((column & 8) * 2 + end)
                x = (column & 1) * 4
                bit = column & 7
                out[0] = (((w[0] ^ signs) >> x & low) * 2 + (lowest[0] >> bit & ones)) * step + least
                out[1] = (((w[1] ^ signs) >> x & low) * 2 + (lowest[1] >> bit & ones)) * step + least
                out[2] = (((w[2] ^ signs) >> x & low) * 2 + (lowest[2] >> bit & ones)) * step + least
                out[3] = (((w[3] ^ signs) >> x & low) * 2 + (lowest[3] >> bit & ones)) * step + least
                w = ptr32(x * 4 + int(w))
                out = ptr32(int(out) + 16)
                column += 1
            w = ptr32(end + 32)
        tiles -= 1
