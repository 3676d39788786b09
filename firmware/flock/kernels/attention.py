"""RoPE, the cache, and the softmax, which the head also uses."""

import micropython


@micropython.viper
def rotate(x: ptr32, v: int, steps: ptr32, head_size: int, width: int):
    """Turns each head's pairs for position `v`, back if it is negative. The exponent rises by 1.

    `steps` gives each pair's angle a position, in 2**-30 turns.
    """
    position = v
    spare = int(uint(-1) >> 27) & 32
    pair = int(x)
    last = head_size * 4 + pair
    end = width * 4 + pair
    while pair ^ last:
        phase = steps[0] * position >> 13
        sine = 0
        both = 2
        while both:
            both -= 1
            cosine = sine
            v = (phase & 0x1FFFF) - 0x10000
            v = (v >> 31 | 1) * v - 0x8000  # Q15; the answer is sin(v * pi / 2) in Q14
            square = v * v >> 15
            sine = ((((square * 2355 >> 15) - 21041) * square >> 15) + 51455) * v + 32768 >> 16
            phase -= 0x8000
        x = ptr32(pair)
        while uint(x) < uint(end):
            a = x[0] << spare >> spare
            v = x[1] << spare >> spare
            a_low = a & 32767
            b_low = v & 32767
            a >>= 15
            v >>= 15
            x[0] = (a_low * cosine - b_low * sine >> 15) + a * cosine - v * sine
            x[1] = (a_low * sine + b_low * cosine >> 15) + a * sine + v * cosine
            x = ptr32(head_size * 4 + int(x))
        pair += 8
        steps = ptr32(int(steps) + 4)


@micropython.viper
def remember(i: int, v: int, source: ptr32, first: int, cache: ptr16, position: int):
    """Rounds `i` elements from `source[first]` on, by a shift `v` of 1 or more, into a row of the cache."""
    spare = int(uint(-1) >> 27) & 32
    if v > 32:
        v = 32
    down = v - 1 + spare
    source = ptr32(first * 4 + int(source))
    cache = ptr16(position * i * 2 + int(cache))
    while i:
        i -= 1
        v = (source[i] << spare >> down) + 65537 >> 1
        if v >> 16:
            v = v >> 31 ^ -1  # saturates at 0 or 65535
        cache[i] = v


@micropython.viper
def softmax(i: int, v: int, scores: ptr32, vectors: int, powers: ptr16, bits: int) -> int:
    """Turns runs of `i` base-2 scores, whose exponent is `v`, into probabilities of 2**bits.

    Returns the last run's sum of 2**(score - top score), in Q14.
    With no `bits`, a run becomes those powers in Q15, and it returns the sum of what they lack, in Q30.
    """
    count = i
    spare = int(uint(-1) >> 27) & 32
    v = -8 - v
    if v < 1:
        v = 1
    if v > 31:
        v = 31
    down = v + spare
    while vectors:
        vectors -= 1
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
            v >>= 15
            total += v
            scores[i] = v
        if not bits:
            return tail
        v = (tail >> 15) + total
        total = v
        drop = 29 - bits
        while v > 65536:
            v = v + 1 >> 1
            drop += 1
        v = 0x20000000 // v
        half = 1 << drop >> 1
        i = count
        while i:
            i -= 1
            scores[i] = scores[i] * v + half >> drop
        scores = ptr32(count * 4 + int(scores))
    return total >> 1


@micropython.viper
def softmax_backward(i: int, v: int, probabilities: ptr32, gradients: ptr32):
    """Turns `v` runs of `i` gradients of Q15 probabilities into those of base-2 scores, one exponent up."""
    count = i
    vectors = v
    spare = int(uint(-1) >> 27) & 32
    down = spare + 1
    while vectors:
        vectors -= 1
        mean = 0
        i = count
        while i:
            i -= 1
            probability = probabilities[i]
            v = gradients[i] << spare >> down
            mean = ((v & 32767) * probability >> 15) + mean + (v >> 15) * probability
        i = count
        while i:
            i -= 1
            probability = probabilities[i] * 22713 + 16384 >> 15  # ln 2
            v = (gradients[i] << spare >> down) - mean
            gradients[i] = ((v & 32767) * probability >> 15) + (v >> 15) * probability
        probabilities = ptr32(count * 4 + int(probabilities))
        gradients = ptr32(count * 4 + int(gradients))


@micropython.viper
def draw(i: int, v: int, probabilities: ptr32, mass: int, stream: int, position: int, limits: ptr32) -> int:
    """Picks one of `i` probabilities of `mass` by a hash of the seed `v`, stream and position; or else -1.

    `limits` are the mass before these, the least probability that counts, and how many of that size do.
    """
    salt = stream + 0x1E3779B9
    count = i
    i = 6
    while i:
        i -= 1
        v = (v >> 15 ^ v) * 0x2C1B3C6D + salt & 0x3FFFFFFF
        if i == 4:
            salt = position + 0x297A2D39
    high = v >> 15
    v = (
        (((v & 32767) >> 1) * (mass >> 15) >> 14)
        + ((mass & 32767) * high >> 15)
        + (mass >> 15) * high
        - limits[0]
    )
    least = limits[1]
    ties = limits[2]
    i = -1
    while v >= 0:
        i += 1
        if i == count:
            return -1  # rounding leaves the probabilities a little short of the whole
        probability = probabilities[i]
        if probability == least:
            ties -= 1
        if probability + (ties >> 31) >= least:
            v -= probability
    return i
