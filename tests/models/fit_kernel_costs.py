"""Prints the tables of `kernel_costs`, fitted under QEMU. Run `python -m tests.models.fit_kernel_costs`."""

import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from espflock.bench.program import Call, Pointer
from espflock.bench.replay import Replayer
from espflock.models import kernel_costs
from espflock.models.adapter import Adapter
from espflock.models.quantise import quantise
from flockcore.adapters import ADAPTER_START
from tests.firmware import kernel_cases, twins
from tests.firmware.recording import all_steps, chunk_of, recorded_firmware
from tests.firmware.stage_runs import STORIES, write_files
from tests.tiny import random_llama, tiny_shape

# Shape, rank, and whether the pieces are large.
MODELS = [
    (STORIES, 2, False),
    (STORIES, 4, True),
    (tiny_shape(dim=96, hidden=256, heads=6, kv_heads=2, vocabulary=320), 2, False),
    (tiny_shape(dim=96, hidden=128, heads=3, kv_heads=1, vocabulary=272), 2, True),
]
POSITIONS = (7, 31, 47)
SAMPLES = 3  # of each kernel at each size


def is_masters(name, arguments, buffer):
    """On a board they are not aligned. Unlike keys and values, they fill their buffer."""
    if name not in ("dots", "mix") or buffer is not arguments[0]:
        return False
    call = call_of(name, arguments)
    return len(buffer) == 2 * call.rows * call.width


def count_calls(program, calls):
    """Each recorded call works on its own copies. No native count depends on what `t` holds."""
    memory, places = bytearray(), {}
    for name, arguments in calls:
        for buffer in (each for each in arguments if not isinstance(each, int)):
            memory += bytes(-len(memory) % 16 + ADAPTER_START * is_masters(name, arguments, buffer))
            places[id(buffer)] = Pointer(len(memory))
            memory += buffer
    placed = [
        Call(name, tuple(places.get(id(each), each) for each in arguments)) for name, arguments in calls
    ]
    counts = program.run(placed, np.frombuffer(memory, np.uint8))[2] if calls else []
    return [count.charged for count in counts]


def real_calls():
    for shape, rank, roomy in MODELS:
        model = quantise(random_llama(shape))
        with (
            recorded_firmware(twins.emulated_kernels("rv32imc")) as (stages, calls),
            tempfile.TemporaryDirectory() as folder,
        ):
            adapter = Adapter.fresh(model, rank, 0)
            files = write_files(Path(folder), model, adapter.with_prior(adapter), [0, 3, 4, -1])
            loaded = stages.load(files, 64, 1, 1, True, bool, roomy)
            for length in (2, max(POSITIONS) + 1):  # the first window leaves no factor at zero
                for keep in (False, True):
                    for position in range(length)[:: -1 if keep else 1]:
                        chunk = chunk_of(loaded[0], position, keep, 40)
                        for stage in loaded:
                            all_steps(stage.forward, chunk)
                        for stage in reversed(loaded) if keep else ():
                            all_steps(stage.backward, chunk)
                        yield from calls if position in POSITIONS else ()
                        calls.clear()
                for stage in loaded:
                    stage.update(chunk)
                yield from calls
        x, sums, out = (bytearray(kernel_cases.room(shape.dim)) for _ in range(3))
        yield "prepare", (shape.dim, 0, sums, x, out)  # of tensor mode
        yield from (("relu", (shape.dim, x, gradient, out)) for gradient in (0, sums))  # of a classifier
    for bits, tiles in itertools.product((4, 5), (2, 8, 36)):
        stored = bytearray(kernel_cases.narrow_tiles(bits, tiles, "noise"))
        yield "decode", (stored, bytearray(256 * tiles), tiles, bits)


def call_of(kernel, arguments):
    parameters, *sizes = kernel_costs._SIZES[kernel]
    values = dict(zip(parameters.split(", "), arguments, strict=True))
    names = [name for name, test in kernel_costs._OPTIONS.get(kernel, {}).items() if eval(test, values)]
    width, rows, runs = [*(eval(size, values) for size in sizes), 1, 1][:3]
    if kernel == "draw":
        width = twins.draw(*arguments)
    return kernel_costs.Call([kernel, *names][-1], width, rows, runs)


def fit(calls, counts):
    """Least squares, with no term that the sizes cannot tell apart, and none below zero."""
    terms = np.array(
        [[1, c.runs * c.width, c.runs * c.rows, c.runs * c.rows * c.width] for c in calls], float
    )
    weights = np.array(counts) ** -0.75  # between relative and absolute error
    used = [3]
    for term in (0, 2, 1):
        if np.linalg.matrix_rank(terms[:, [*used, term]]) > len(used):
            used.append(term)
    while True:
        costs = np.zeros(4)
        costs[used] = np.linalg.lstsq(terms[:, used] * weights[:, None], counts * weights)[0]
        if costs.min() >= 0:
            # A formula holds 128ths, which matters to a cost below 1.
            an_element = round(costs[3], 2) if costs[3] > 1 else round(round(costs[3] * 128) / 128, 3)
            return (
                f"({costs[0]:.0f}, {round(costs[1], int(costs[1] < 15)):g}, {costs[2]:.0f}, {an_element:g})"
            )
        used.remove(costs.argmin())


def fit_vector(program, chosen):
    """To the widths' whole vectors. The native costs, as they stand in the table, cover the rest."""
    chosen = [(call, each) for call, each in chosen if call.width >= kernel_costs._lanes(call.kernel)]
    sizes, counts = [], []
    for (call, _), count in zip(chosen, count_calls(program, [each for _, each in chosen]), strict=True):
        whole = call._replace(width=call.width - call.width % kernel_costs._lanes(call.kernel))
        native = [kernel_costs.instructions(each, "xtensawin", "native") for each in (call, whole)]
        sizes.append(whole)
        counts.append(count - native[0] + native[1])
    return fit(sizes, counts)


def main():
    samples = defaultdict(list)
    for kernel, arguments in real_calls():
        samples[call_of(kernel, arguments)].append((kernel, arguments))
    programs = [Replayer(*column) for column in kernel_costs._COLUMNS]
    vector, vector_lines = Replayer("xtensawin", "vector"), []
    for name in sys.argv[1:] or sorted({call.kernel for call in samples}):
        chosen = [
            (call, each)
            for call, found in samples.items()
            if call.kernel == name and not (name == "product" and call.rows % 16)
            for each in found[:: -(-len(found) // SAMPLES)]
        ]
        sizes, calls = zip(*chosen, strict=True)
        fits = [fit(sizes, count_calls(program, calls)) for program in programs]
        print(f'    "{name}": ({", ".join(fits)}),')
        if name in kernel_costs._VECTOR_COSTS:
            vector_lines.append(f'    "{name}": {fit_vector(vector, chosen)},')
    print("", *vector_lines, sep="\n")


if __name__ == "__main__":
    main()
