"""Each kernel's twin: the same arguments and effects, computed by the numpy reference.

With these in place of the viper modules, the firmware's Python runs on CPython.
"""

import contextlib
import functools
import importlib
import sys
import types
from unittest import mock

import numpy as np

from espflock.bench.emulator import EmulatedModule
from espflock.locations import shipped
from espflock.models.reference import arithmetic as ar
from espflock.models.reference.arithmetic import Vector
from espflock.models.stages.matrix import Matrix
from espflock.models.stages.norm import Norm

WORD = 1 << 32


@functools.cache
def emulated_kernels(architecture, tier="viper"):
    """Every viper function in the folder, by name, with its module's name and its machine code."""
    files = sorted((shipped("firmware") / "flock" / "kernels").glob("*.py"))
    files = [file for file in files if file.stem != "sequencer"]  # which calls them, and has its own tests
    modules = {file.stem: EmulatedModule(file, architecture, tier) for file in files}
    return {name: (stem, module) for stem, module in modules.items() for name in module.names}


@contextlib.contextmanager
def firmware_with(kernels):
    """Makes `flock` importable, with `kernels[module name][kernel name]` as its kernels."""
    package = types.ModuleType("flock.kernels")
    with mock.patch.dict(sys.modules):
        sys.modules["flock"] = flock = types.ModuleType("flock")  # whose own code opens a board's archive
        flock.__path__, flock.borrow = [str(shipped("firmware") / "flock")], importlib.import_module
        flock.forget = None
        flock.densely = lambda work, *arguments: work(*arguments)
        sys.modules["flock.kernels"], sys.modules["micropython"] = package, mock.Mock()
        for stem, functions in kernels.items():
            sys.modules[f"flock.kernels.{stem}"] = module = types.ModuleType(stem)
            vars(module).update(functions)
            setattr(package, stem, module)
        yield


def view(buffer, kind):
    raw = memoryview(buffer).cast("B")
    return np.frombuffer(raw, kind, len(raw) // np.dtype(kind).itemsize)


def read(buffer, count, first=0, kind="<i4"):
    values = view(buffer, kind)[first : first + count].astype(np.int64)
    assert len(values) == count, "reads past the buffer"
    return values


def write(buffer, values, first=0, kind="<i4"):
    values = np.ravel(values)
    assert np.array_equal(values.astype(kind), values), "does not fit"
    view(buffer, kind)[first : first + len(values)] = values


def wide(buffer, count, exponent=0):
    return Vector(read(buffer, count), np.array([exponent]))


def packed(buffer, count, first=0):
    return Vector(read(buffer, count, first, "<i2"), read(buffer, 1, first + count, "<i2"))


def write_packed(buffer, *vectors):
    write(buffer, np.concatenate([part for vector in vectors for part in vector]), kind="<i2")


def give(out, vector):
    write(out, vector.values)
    return vector.exponent.item()


def rows_of(buffer, count, width):
    return read(buffer, count * width, kind="<u2").reshape(count, width) - 32768


def weights_of(panels, rows, columns):
    tiles = read(panels, (rows + 15 & -16) * columns, kind="u1").reshape(-1, columns, 16)
    return tiles.swapaxes(1, 2).reshape(-1, columns) - 128


def inputs_of(t):
    """The odd numbers that `prepare` turned into these ratios."""
    ratios, odd = view(t, "<u4").tolist(), [1]
    for ratio in reversed(ratios[: ratios.index(0)]):
        odd.append(ratio * odd[-1] % WORD)
    return np.array(odd[:0:-1], np.uint32).view(np.int32).astype(np.int64)


def prepare(count, bits, source, scales, t):
    values = read(source, count)
    if not isinstance(scales, int):
        values = (values >> 8) * read(scales, count, kind="u1")
    if not bits:
        return write(t, values)
    odd = ar.prepare(Vector(values, 0), bits)
    x = odd.values.tolist() + [1] * (-count % 16)
    ratios = [a * pow(b, -1, WORD) % WORD for a, b in zip(x, [*x[1:], 1], strict=True)]
    write(t, [*ratios, 0, -128 * sum(x) * pow(x[0], -1, WORD) % WORD], kind="<u4")
    return odd.exponent.item()


def product(w, t, out, scales, row, last, columns):
    matrix = Matrix(weights_of(w, last - row, columns)[: last - row], read(scales, last - row, row, "u1"), 0)
    write(out, matrix.product(Vector(inputs_of(t), 0)).values, row)


def transposed(w, t, out, row, last, columns):
    """Between pieces, `out` holds the sum so far, less the 128s to come, over the next input."""
    x, weights = [*inputs_of(t).tolist(), 1], weights_of(w, last - row, columns)
    end = row + len(weights)
    sums = np.array(x[row:end]) @ weights
    if row:
        sums += read(out, columns) * x[row] + 128 * sum(x[row:-1])
    inverse = pow(x[end], -1, WORD)
    write(out, [(total - 128 * sum(x[end:-1])) * inverse % WORD for total in sums.tolist()], kind="<u4")


def lookup(count, factor, w, start, out):
    write(out, (view(w, "u1")[start::16][:count].astype(np.int64) - 128) * factor)


def pack(count, exponent, source, x, add):
    vector = wide(source, count, exponent)
    if add:
        write(source, ar.add(vector, packed(x, count)).values)
    write_packed(x, ar.pack(vector, packed(x, count) if add else None))


def unpack(count, x, out):
    return give(out, ar.unpack(packed(x, count)))


def copy(count, source, out):
    write(out, [0] * count if isinstance(source, int) else read(source, count, kind="<u2"), kind="<u2")


def multiply(count, a, b, out):
    return give(out, ar.multiply(packed(a, count), packed(b, count)))


def narrow(count, least, source, first, out, bits, mass):
    values = read(source, count, first)
    shift = max(ar.narrowing(values, bits, mass).item(), least)
    write(out, ar.rounded(values, shift))
    return shift


def largest(count, source):
    return int(read(source, count).argmax())


def dots(rows, x, out, count, width, vectors):
    write(out, read(x, vectors * width).reshape(vectors, width) @ rows_of(rows, count, width).T)


def mix(rows, out, first, weights, count, width, vectors, add):
    sums = (read(weights, vectors * count).reshape(vectors, count) @ rows_of(rows, count, width)).ravel()
    write(out, sums + read(out, len(sums), first) * bool(add), first)


def outer(total, x, weights, count, width):
    write(total, read(total, count * width) + np.outer(read(weights, count), read(x, width)).ravel())


def scale(count, rate, gradient, clip, down, out):
    values = read(gradient, count)
    write(out, ar.total(values**2 >> down))
    write(gradient, ar.scale(values, rate, clip))


def consolidate(count, pull, masters, steps, prior, importance):
    now, then, weights = (rows_of(buffer, 1, count)[0] for buffer in (masters, prior, importance))
    if pull < 0:
        write(importance, ar.gain_importance(weights, read(steps, count)) + 32768, kind="<u2")
    write(steps, ar.pull_back(read(steps, count), now - then, weights, pull) * (pull >= 0))


def descend(count, decay, masters, steps):
    write(masters, ar.descend(rows_of(masters, 1, count), read(steps, count), decay) + 32768, kind="<u2")
    write(steps, [0] * count)


def rotate(x, position, steps, head_size, width):
    vector = Vector(read(x, width)[None], 0)
    write(x, ar.rotate(vector, read(steps, head_size // 2), np.array([[position]])).values)


def remember(count, shift, source, first, cache, position):
    values = ar.remember(Vector(read(source, count, first), np.array([0])), shift)
    write(cache, values + 32768, position * count, "<u2")


def softmax(count, exponent, scores, vectors, powers, bits, fine):
    with mock.patch.object(ar, "POWERS", read(powers, 256, kind="<u2")):
        if not bits:
            whole = ar.powers_of(Vector(read(scores, count), exponent))
            write(scores, whole >> 15)
            return (whole & 32767).sum().item()
        probabilities, mass = ar.softmax(
            Vector(read(scores, vectors * count).reshape(-1, count), exponent), bits, fine=fine
        )
    write(scores, probabilities)
    return mass[-1].item()


def softmax_backward(count, vectors, probabilities, gradients):
    runs = [read(buffer, vectors * count).reshape(-1, count) for buffer in (probabilities, gradients)]
    write(gradients, ar.softmax_backward(runs[0], Vector(runs[1], 0)).values)


def spread(size, offered, weights, vectors, count, group, sums):
    by_head = (
        read(weights, group * count).reshape(1, group, count),
        read(vectors, group * size).reshape(1, group, -1),
    )
    (exponent, crowded), rows = read(sums, 2, kind="<u2"), read(sums, count * size, 2, "<u2") - 32768
    needed = ar.spread_exponent(*by_head, np.array([[[offered]]]))
    before = Vector(rows.reshape(1, count, size), np.array([[[exponent - 32768]]]))
    terms = Vector(by_head[0].swapaxes(1, 2) @ by_head[1], offered)
    after, crowded = ar.add_terms(before, crowded, terms, needed)
    exponent = after.exponent.item()
    write(
        sums, [(exponent + 32768) * (count > 1), crowded.item(), *(after.values.ravel() + 32768)], kind="<u2"
    )
    return exponent


def recall(size, shift, sums, position, out, first):
    write(out, ar.down(read(out, first), max(-shift, 0)))
    write(out, ar.down(read(sums, size, 2 + position * size, "<u2") - 32768 << 15, max(shift, 0)), first)


def tally(count, shift, source, least, by_mass):
    sizes = ar.magnitude(read(source, count)) >> shift
    return int(ar.total(np.where(sizes >= least, sizes if by_mass else 1, 0)).item())


def draw(count, seed, probabilities, mass, stream, position, limits):
    values, (before, least, ties) = read(probabilities, count), read(limits, 3)
    counted = (values > least) | (values == least) & (np.cumsum(values == least) <= ties)
    return ar.draw(np.append(before, values * counted), mass, seed, stream, position, 0) - 1


def normalise(count, factor, x, gain, unit, out):
    norm = Norm(read(gain, count, kind="<i2"), *read(gain, 3, count, "<i2").tolist())
    vector, inverse = ar.normalise(packed(x, count), norm, factor)
    write_packed(unit, vector, inverse)
    return give(out, ar.multiply(vector, norm.vector))


def normalise_backward(count, shift, gradient, unit, out):
    assert shift == (count - 1).bit_length()
    return give(
        out, ar.normalise_backward(packed(gradient, count), packed(unit, count), packed(unit, 1, count + 1))
    )


def swiglu(count, gradients, gate, up, out, sigmoids):
    with mock.patch.object(ar, "SIGMOIDS", read(sigmoids, 129, kind="<u2")):
        hidden, by_up, by_gate = ar.swiglu(packed(gate, count), packed(up, count))
    if gradients:
        write_packed(gate, by_up)
        write_packed(up, by_gate)
    return give(out, hidden)


def decode(w, out, tiles, bits):
    """By the words of docs/reference/formats.md."""
    stored = read(w, tiles * (16 + 32 * bits), kind="u1").reshape(tiles, -1, 16)
    grids = (stored[:, 0, :, None] ^ 128) - 128
    codes = np.stack([stored[:, 1 + column // 2] >> column % 2 * 4 & 15 for column in range(16)], axis=1)
    codes = (codes ^ 8) - 8
    if bits == 5:
        codes = 2 * codes + np.stack([stored[:, 9 + at // 8] >> at % 8 & 1 for at in range(16)], axis=1)
    write(out, codes * (grids % (256 >> bits) + 1) + grids // 4 + 128, kind="u1")


def relu(count, x, gradient, out):
    values = read(x, count, kind="<i2")
    write(out, np.maximum(values, 0) << 14)
    if not isinstance(gradient, int):
        write(gradient, np.where(values < 0, 0, read(gradient, count, kind="<i2") + 1 >> 1), kind="<i2")
