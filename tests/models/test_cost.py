import functools
from dataclasses import replace

import pytest

from espflock.bench.replay import Replayer
from espflock.devices.firmware import BUILDS
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.kernel_costs import CALLS_A_RUN, formulas, instructions, sequencing
from espflock.models.quantise import outline, quantise
from espflock.models.stages import spec_class
from espflock.sim.interpreter import probe
from flockcore.formats import KINDS
from tests.firmware import kernel_cases, twins
from tests.firmware.recording import all_steps, chunk_of, recorded_firmware
from tests.firmware.stage_runs import STORIES, write_files
from tests.micropython import run_with_firmware
from tests.models.fit_kernel_costs import call_of, count_calls
from tests.tiny import random_llama, tiny_shape

TRAINING = Workload(context=64, in_flight=12, streams=1, rank=2, training=True)
GENERATING = Workload(context=64, in_flight=1, streams=1, rank=0, training=False)
RAGGED = tiny_shape(dim=21, hidden=437, heads=3, kv_heads=3, head_size=6, vocabulary=1000, tied=False)

MEASURE = """
import gc, sys
sys.path[:] = ["lib"]  # a module's path takes heap, so make it as short as on a board
def used():
    gc.collect()
    return gc.mem_alloc()
"""


@functools.cache
def model_of(shape):
    return quantise(random_llama(shape))


def files_for(folder, shape, workload, indices=None):
    model = model_of(shape)
    adapter = Adapter.fresh(model, workload.rank, 0, workload.targets) if workload.rank else None
    return write_files(folder, model, adapter.with_prior(adapter) if workload.has_prior else adapter, indices)


def load_arguments(workload):
    return workload.context, workload.chunk, workload.streams, workload.training


@pytest.mark.parametrize("indices", [(0, -1), (1,), (2,), (1, 2), (0, 1, 2, 3, 4, -1)], ids=str)
@pytest.mark.parametrize(
    ("shape", "workload"),
    [
        (STORIES, TRAINING),
        (STORIES, replace(TRAINING, targets=("k", "gate", "down"), has_prior=True, chunk=3, streams=2)),
        (STORIES, replace(TRAINING, chunk=5, streams=2, keeps=True)),
        (STORIES, Workload(context=200, in_flight=5, streams=3, rank=0, training=False, chunk=16)),
        (RAGGED, Workload(context=33, in_flight=33, streams=1, rank=5, training=True)),
        (RAGGED, Workload(context=9, in_flight=1, streams=1, rank=1, training=False)),
    ],
)
def test_heap_is_a_tight_upper_bound(micropython, tmp_path, shape, workload, indices):
    model = outline("", shape)
    files = files_for(tmp_path, shape, workload, [model.indices[index] for index in indices])
    script = f"""
import flock.kernels.language
from flock import stages
loaded = stages.load({files}, *{load_arguments(workload)}, bool, False, (), {workload.keeps})
with_data = used()
loaded = None
print(with_data - min(used(), flock.densely(used)))  # from two depths, as a pointer may be left on the stack
"""
    buffers = int(run_with_firmware(micropython, tmp_path, MEASURE + script))
    estimate, bits = model.cost(workload, indices).data_bytes, probe(micropython).bits
    # Objects are half the size on 32 bits, which shows most where vectors are short.
    slack = 1.01 if bits == 64 else 1.15 if shape is STORIES else 1.4
    assert buffers <= estimate <= buffers * slack + 500


def test_all_the_code_fits_in_15_kb(micropython32, tmp_path):
    script = """
import flock, flockcore.formats, flock.stages.finishing  # they set up, and are no code of the stages
before = used()
import flock.kernels, flock.stages.attention, flock.stages.feedforward, flock.stages.head, flock.stages.matrix
import flock.stages.token
def link():
    class x:  # the loader's part, in names that the firmware has anyway
        training = True
        take = lambda count: x.sequencer.words.extend(bytes(4 * count))
        add = lambda value: x.sequencer.objects.append(value) or 1
    flock.borrow("flock.stages.linker").link(x)
    flock.stages.finishing.read_code(x.sequencer.objects)
    x.sequencer.add, x.sequencer.objects = None, x.sequencer.objects[:]  # as the loader leaves them
    return x.sequencer
linked = flock.densely(link)
print(used() - before)
"""
    assert int(run_with_firmware(micropython32, tmp_path, MEASURE + script)) <= 15_000


def test_the_code_that_runs_stages_is_counted(micropython32, tmp_path):
    script = """
import flock.stages.records  # which also brings its names and the kernels
first = [sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flock.stages")]
before = used()
import flock.stages.records
print(used() - before)
"""
    measured = int(run_with_firmware(micropython32, tmp_path, MEASURE + script))
    assert measured == pytest.approx(sum(spec_class("head").code.values()), abs=200)


def test_a_block_of_stories260k_trains_in_103_kb():
    assert outline("", STORIES).cost(TRAINING, [1, 2]).data_bytes <= 103_000


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("shape", [STORIES, RAGGED])
def test_file_bytes_are_exact(shape, rank):
    model = model_of(shape)
    adapter = Adapter.fresh(model, rank or 1, 0)
    for index, stage in enumerate(model.stages):
        masters = (rank and adapter.blob(index)) or b""
        assert stage.cost(replace(TRAINING, rank=rank)).file_bytes == len(stage.blob()) + len(masters)


def count_a_token(folder, shape, workload, architecture, tier, psram):
    """Each kind's instructions and calls in a real run, at the mean position. The update is shared out."""
    kernels, counts = twins.emulated_kernels(architecture), {}
    program = Replayer(architecture, tier)
    with recorded_firmware(kernels) as (stages, calls):

        def charge(kind, share=1):
            counted = sum(count_calls(program, calls))
            before = counts.get(kind, (0, 0))
            counts[kind] = before[0] + counted * share, before[1] + len(calls) * share
            calls.clear()

        files = files_for(folder, shape, workload, [0, 3, 4, len(model_of(shape).stages) - 1])
        settings = (*load_arguments(workload), bool, psram, (), workload.keeps)
        loaded = dict(zip(KINDS, stages.load(files, *settings), strict=False))
        middle = workload.context // 2
        passes = [(position, False) for position in range(middle + 7 * workload.training + 1)]
        passes += [(position, True) for position, _ in passes[: middle - 1 : -1] if workload.training]
        for position, keep in passes:
            done = charge if position == middle else lambda kind: calls.clear()
            chunk = chunk_of(loaded["head"], position, keep, is_scored=keep == workload.training)
            # Of other tokens, only the keys and values matter, and that the last settle the sums' exponents.
            passed = list(loaded.items())[: None if keep or position == middle or workload.keeps else 2]
            for kind, stage in passed[-1:] if keep and workload.keeps else passed:
                all_steps(stage.forward, chunk)
                done(kind)
            for kind, stage in reversed(passed) if keep else ():
                all_steps(stage.backward, chunk)
                done(kind)
        for kind, stage in loaded.items() if workload.training else ():
            stage.update(chunk)
            charge(kind, 1 / workload.context)
    return counts


@pytest.mark.parametrize(
    ("shape", "workload", "tier", "psram", "architecture"),
    [
        (*case, architecture)
        for case in [
            (STORIES, GENERATING, "viper", False),
            (STORIES, GENERATING, "native", True),
            (STORIES, TRAINING, "viper", True),
            (STORIES, TRAINING, "native", False),
            (RAGGED, replace(TRAINING, context=21, rank=4), "viper", False),
            (RAGGED, replace(GENERATING, context=21, rank=4), "native", True),
            (STORIES, GENERATING, "vector", False),
            (STORIES, TRAINING, "vector", True),
            (STORIES, replace(TRAINING, keeps=True), "vector", True),
        ]
        for architecture, tier in BUILDS
        if tier == case[2]
    ],
)
def test_work_agrees_with_counted_instructions(qemu, tmp_path, shape, workload, architecture, tier, psram):
    counts = count_a_token(tmp_path, shape, workload, architecture, tier, psram)
    stages = outline("", shape).stages
    assert len(counts) == 4
    for kind, (counted, calls) in counts.items():
        work = (
            next(stage for stage in stages[::-1] if stage.kind == kind)
            .cost(workload)
            .work(architecture, tier, psram)
        )
        in_kernels = work.instructions - work.calls * CALLS_A_RUN * sequencing(architecture, tier)
        assert in_kernels == pytest.approx(counted, rel=0.05 if shape is STORIES else 0.1), kind
        assert round(work.calls * CALLS_A_RUN) == pytest.approx(calls, abs=4 * workload.training), kind
    if workload is GENERATING:
        assert (
            sum(counts[stage.kind][0] for stage in stages)
            <= {"viper": 3_600_000, "native": 1_300_000, "vector": 400_000}[tier]
        )


@pytest.mark.parametrize(("architecture", "tier"), BUILDS)
def test_formulas_take_each_kernels_arguments_and_agree_with_the_planner(architecture, tier):
    sources = formulas(architecture, tier)
    assert sources.keys() == twins.emulated_kernels(architecture).keys()
    for name in sources.keys() - {"draw"}:  # whose formula cannot know where it stops
        for arguments in getattr(kernel_cases, name)():
            expected = instructions(call_of(name, arguments), architecture, tier)
            assert eval(sources[name])(*arguments) == pytest.approx(expected, rel=0.005, abs=3), name


def test_a_token_reads_each_weight_once_and_in_training_twice_more():
    def read(workload):
        return outline("", STORIES).cost(workload, [2]).work("rv32imc", "native").weight_bytes

    assert (read(GENERATING), read(TRAINING)) == (3 * 64 * 176, 9 * 64 * 176)
    assert read(replace(TRAINING, keeps=True)) == 6 * 64 * 176


@pytest.mark.parametrize("change", [{"context": 0}, {"context": 8193}, {"rank": 17}, {"rank": -1}])
def test_a_workload_past_the_limits_is_refused(change):
    with pytest.raises(UserError, match="Choose one from 1 to"):
        replace(TRAINING, **change)
