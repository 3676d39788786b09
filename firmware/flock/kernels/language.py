"""The kernels that only a language model needs: norms, SwiGLU, attention, sampling and consolidation.

A deployed classifier never imports them, since machine code takes memory until a reset.
"""

import micropython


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
    """Rounds `i` elements from `source[first]` on, by a shift `v` of at least 1, into a row of the cache."""
    spare = int(uint(-1) >> 27) & 32
    if v > 32:
        v = 32
    if v < 1:
        v = 1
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
def spread(i: int, v: int, weights: ptr32, vectors: ptr32, count: int, group: int, sums: ptr16) -> int:
    """Adds a `group` of vectors of `i` elements, each times its `count` weights, to as many rows of `sums`.

    `v` is the exponent of those terms, and it returns that of the sums. Before the rows lie that exponent
    plus 32768, and 1 if a sum has reached 2**14. Zeros there begin new sums, as after a `count` of 1.
    """
    offered = v
    spare = int(uint(-1) >> 27) & 32
    width = i * 4
    stride = count * 4
    bound = 0
    w = weights
    x = vectors
    end = group * width + int(x)
    while end ^ int(x):
        peak = 0
        i = count
        while i:
            i -= 1
            v = w[i] << spare >> spare
            v = (v >> 31 | 1) * v
            if v > peak:
                peak = v
        own = 0
        i = width >> 2
        while i:
            i -= 1
            v = x[i] << spare >> spare
            v = (v >> 31 | 1) * v
            if v > own:
                own = v
        bound += peak * own
        w = ptr32(stride + int(w))
        x = ptr32(width + int(x))
    v = offered
    i = bound >> 13
    while i:
        i >>= 1
        v += 1
    if v < -16384:
        v = -16384
    own = sums[0] - 32768
    if v < sums[1] + own:
        v = sums[1] + own
    bound = v
    own = v - own
    if own > 30:
        own = 30
    v -= offered
    if v > 30:
        v = 30
    half = 1 << v >> 1
    down = v + spare
    offered = (1 << own >> 1) - 32768  # rounds a sum, and takes off its offset
    peak = 0
    row = ptr16(int(sums) + 4)
    last = stride + int(weights)
    while last ^ int(weights):
        at = int(vectors)
        end = at + width
        while at ^ end:
            w = weights
            x = ptr32(at)
            v = half
            i = group
            while i:
                i -= 1
                v = w[0] * x[0] + v
                w = ptr32(stride + int(w))
                x = ptr32(width + int(x))
            v = (v << spare >> down) + (row[0] + offered >> own)
            peak = v >> 31 ^ v | peak
            row[0] = v + 32768
            row = ptr16(int(row) + 2)
            at += 4
        weights = ptr32(int(weights) + 4)
    sums[1] = peak >> 14
    sums[0] = bound + 32768
    if count == 1:
        sums[0] = 0
    return bound


@micropython.viper
def recall(i: int, v: int, sums: ptr16, position: int, out: ptr32, first: int):
    """Puts a row of `i` sums of `spread`, times 2**(15 - v), at `out[first]`.

    If `v` is negative, that is 2**15, and the elements before are shifted down instead.
    """
    spare = int(uint(-1) >> 27) & 32
    sums = ptr16(position * i * 2 + 4 + int(sums))
    down = (v >> 31 | 1) * v
    if down > 31:
        down = 31
    row = ptr32(first * 4 + int(out))
    if v < 0:
        while first:
            first -= 1
            out[first] = out[first] << spare >> spare >> down
        down = 0
    while i:
        i -= 1
        row[i] = sums[i] - 32768 << 15 >> down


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


@micropython.viper
def consolidate(i: int, v: int, masters: ptr16, steps: ptr32, prior: ptr16, importance: ptr16):
    """Adds to each step a part of its master's way from the prior: importance times `v` / 2**22, to a half.

    With `v` below 0, adds the square of each step to its importance, and cancels the step.
    """
    pull = v
    spare = int(uint(-1) >> 27) & 32
    while i:
        i -= 1
        step = steps[i] << spare >> spare
        if pull < 0:
            v = step + 8192 >> 14
            v = (v * v + 32 >> 6) + importance[i]
            if v > 65280:
                v = 65280
            importance[i] = v
            step = 0
        v = (importance[i] - 32768) * pull >> 8
        if v > 8192:
            v = 8192
        if v > 0:
            step = (masters[i] - prior[i]) * v + step
        steps[i] = step
