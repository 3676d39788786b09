"""Prints the table of `kernel_costs`, fitted under QEMU. Run `python -m tests.models.fit_kernel_costs`."""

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
from tests.firmware import kernel_cases, twins
from tests.firmware.recording import all_steps, chunk_of, recorded_firmware
from tests.firmware.stage_runs import STORIES, write_files
from tests.tiny import random_llama, tiny_shape

# Shape, rank, and whether the pieces are large.
MODELS = [
    (STORIES, 2, False),
    (STORIES, 4, True),
    (tiny_shape(dim=96, hidden=256, heads=6, kv_heads=2, vocabulary=320), 2, False),
]
POSITIONS = (7, 31, 47)
SAMPLES = 3  # of each kernel at each size


def count_calls(program, calls):
    """Each recorded call works on its own copies. No native count depends on what `t` holds."""
    memory, places = bytearray(), {}
    for buffer in (each for _, arguments in calls for each in arguments if not isinstance(each, int)):
        places[id(buffer)] = Pointer(len(memory))
        memory += buffer + bytes(-len(buffer) % 4)
    placed = [
        Call(name, tuple(places.get(id(each), each) for each in arguments)) for name, arguments in calls
    ]
    return program.run(placed, np.frombuffer(memory, np.uint8))[2] if calls else []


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
            return f"({costs[0]:.0f}, {round(costs[1], 1):g}, {costs[2]:.0f}, {round(costs[3], 2):g})"
        used.remove(costs.argmin())


def main():
    samples = defaultdict(list)
    for kernel, arguments in real_calls():
        samples[call_of(kernel, arguments)].append((kernel, arguments))
    programs = [Replayer(*column) for column in kernel_costs._COLUMNS]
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


if __name__ == "__main__":
    main()
