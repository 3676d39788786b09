"""The real stages, on both interpreters, against the reference."""

from dataclasses import fields, replace

import numpy as np
import pytest

from espflock.defaults import PROJECTIONS, TARGETS
from espflock.models.adapter import MASTER_LIMIT, Adapter
from espflock.models.quantise import quantise
from espflock.models.reference import Reference
from espflock.models.reference.arithmetic import POWERS, SIGMOIDS, Vector, cross_entropy
from espflock.models.reference.fixed import MEASURE, Limits, Update, rate_to_fixed, temperature_to_fixed
from espflock.models.stages.matrix import MAX_WEIGHT
from tests.firmware.stage_runs import run, write_files
from tests.tiny import random_llama, tiny_shape

# Shape, rank, longest window, tokens in a chunk.
SHAPES = {
    "plain": (tiny_shape(), 2, 20, 5),
    "ragged": (
        tiny_shape(dim=21, hidden=37, heads=3, kv_heads=3, head_size=6, vocabulary=45, tied=False),
        3,
        9,
        12,
    ),
    "least": (tiny_shape(dim=1, hidden=1, heads=1, kv_heads=1, head_size=2, vocabulary=2), 1, 4, 1),
    "long": (tiny_shape(dim=16, hidden=16, heads=4, kv_heads=1, vocabulary=16, rope_base=5e5), 1, 512, 3),
    "wide": (tiny_shape(dim=192, hidden=600, heads=6, kv_heads=2, layers=1), 4, 6, 2),
    "wordy": (tiny_shape(vocabulary=4096, layers=1), 16, 6, 2),
}


def each_matrix(llama, change):
    def changed(holder):
        arrays = {f.name: getattr(holder, f.name) for f in fields(holder)}
        return replace(
            holder, **{n: np.float32(change(a)) for n, a in arrays.items() if isinstance(a, np.ndarray)}
        )

    llama = replace(changed(llama), blocks=tuple(map(changed, llama.blocks)))
    return replace(llama, classifier=llama.embedding) if llama.shape.tied else llama


def spiky(array):
    return array * np.exp2(np.random.default_rng(array.size).integers(-12, 12, array.shape))


EXTREMES = {
    "all largest": lambda a: np.full_like(a, MAX_WEIGHT),
    "all negative": lambda a: np.full_like(a, -1),
    "signs": lambda a: np.sign(a) * 3,
    "zero": lambda a: a * 0,
    "zero matrices": lambda a: a * (a.ndim == 1 or len(a) == 64),
    "tiny": lambda a: a * 1e-30,
    "small": lambda a: a * 1e-3,
    "spiky": spiky,
}


def scored(reference, tokens):
    losses, tops = reference.score(tokens)
    return [sum(losses), tops]


def check_against_reference(interpreters, folder, model, adapter, context, chunk, rate):
    rng = np.random.default_rng(0)
    lengths = (context + 1, 2, min(context, 7), min(context + 1, 70))
    windows = [rng.integers(0, model.source.shape.vocabulary, length).tolist() for length in lengths]
    prompts, count = [windows[0][:1], windows[0][1:3]], min(context - 1, 8)
    temperatures = [temperature_to_fixed(t) for t in (0, 1e-4, 0.8, 16)]
    files = write_files(folder, model, adapter)
    script = f"""
load({files}, {context + 3}, {chunk}, 2, False)
report([generate({prompts}, {count}, temperature, 2**30 - 1) for temperature in {temperatures}])
del middle, head, worker
load({files}, {context}, {chunk}, 1, True)
report([train(tokens, {rate}) for tokens in {windows}])
for stage in middle:
    report(blobs(0, [stage])[0])
report(score({windows[0]}))
"""
    results, *others = (run(interpreter, folder, script) for interpreter in interpreters)
    assert all(other == results for other in others)
    reference = Reference(model, adapter)
    assert results[0] == [
        [
            list(reference.generate(prompt, count, t, 2**30 - 1, stream))
            for stream, prompt in enumerate(prompts)
        ]
        for t in temperatures
    ]
    assert results[1] == [sum(reference.train(tokens, rate)) for tokens in windows]
    assert results[2:-1] == [reference.adapter.blob(i).hex() for i in range(1, len(model.stages) - 1)]
    assert results[-1] == scored(reference, windows[0])
    return reference.adapter


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_bits_of_the_reference(micropythons, tmp_path, name):
    shape, rank, context, chunk = SHAPES[name]
    model = quantise(random_llama(shape))
    adapter = Adapter.fresh(model, rank, 1, TARGETS if name == "plain" else PROJECTIONS)
    tuned = check_against_reference(
        micropythons, tmp_path, model, adapter, context, chunk, rate_to_fixed(0.01)
    )
    assert tuned.sha256 != adapter.sha256


@pytest.mark.parametrize("name", ["ragged", "wide", "wordy"])
def test_large_pieces_give_the_same_bits(micropython, tmp_path, name):
    model = quantise(random_llama(SHAPES[name][0]))
    tokens = [model.source.shape.vocabulary - 1, 0, 37, 5]
    script = f"""
load({write_files(tmp_path, model, Adapter.fresh(model, 2, 0))}, 4, 2, 1, True, bool, True)
report([train({tokens}, 999) for _ in range(2)])
report([len(each) for each in head.sequencer.objects if isinstance(each, bytearray)])
"""
    reference = Reference(model, Adapter.fresh(model, 2, 0))
    losses, sizes = run(micropython, tmp_path, script)
    assert losses == [sum(reference.train(tokens, 999)) for _ in range(2)]
    pieces = {
        each.weight_bytes
        for stage in model.stages
        for matrix in stage.layouts.values()
        for each in matrix.pieces(True)
    }
    assert pieces <= set(sizes)
    assert max(pieces) <= 16384 and (max(pieces) > 8192 or name == "ragged")  # and so stays in the cache


@pytest.mark.parametrize("masters", ["fresh", "largest", "signs"])
@pytest.mark.parametrize("weights", EXTREMES)
def test_extreme_weights_give_the_bits_of_the_reference(micropythons, tmp_path, weights, masters):
    shape = tiny_shape(hidden=512, vocabulary=64, layers=2)
    model = quantise(each_matrix(random_llama(shape), EXTREMES[weights]))
    adapter = Adapter.fresh(model, 16, 0, PROJECTIONS)
    if masters != "fresh":
        rng, choices = np.random.default_rng(0), [MASTER_LIMIT, -MASTER_LIMIT][: 1 + (masters == "signs")]
        adapter = replace(
            adapter, masters={n: rng.choice(choices, v.shape) for n, v in adapter.masters.items()}
        )
    check_against_reference(micropythons, tmp_path, model, adapter, 9, 4, rate=65535)


@pytest.fixture(scope="module")
def model():
    return quantise(random_llama())


@pytest.mark.parametrize("exponent", [-3000, -30, -14, 0, 3000])
def test_extreme_vectors_give_the_bits_of_the_reference(micropython, tmp_path, model, exponent):
    """Each stage gets them both as activations and as gradients."""
    dim = model.source.shape.dim
    spike = [32767] + [1] * (dim - 1)
    values = np.array([[32767] * dim, [-32768] * dim, [0] * dim, spike, [32767, -32768] * (dim // 2)])
    x = Vector(values, np.array([[exponent], [exponent], [exponent], [-14], [exponent + 40]]))

    def on_the_link(vector):
        return [row.astype("<i2").tobytes().hex() for row in np.hstack(vector)]

    trained = Reference(model, Adapter.fresh(model, 2, 0))
    trained.train(range(20), 9999)
    script = f"""
FORWARD, BACKWARD, UPDATE = range(3)
load({write_files(tmp_path, model, trained.adapter)}, 5, 5, 1, True)
chunk = worker.chunk
worker.count, head.weight, chunk.rate, chunk.clip = 5, 256, 9999, 16
def each(stage, *ways):
    for token, x in zip(worker.tokens, {on_the_link(x)}):
        token.x[:], token.target = binascii.unhexlify(x), token.number
    for way in ways:
        worker.stages, worker.way, before = {{0: stage}}, way, bytes(chunk.x)
        stage.preceding = stage.following = None
        worker.index = 0
        worker.start()
        while chunk.sequencer.resume() is None:
            pass
        if way == UPDATE:  # which adds to a number at the start of the body
            chunk.x[:] = before
    return [bytes(token.x).hex() for token in worker.tokens]
for stage in middle:
    worker.keep = False
    report(each(stage, FORWARD))
    worker.keep = True
    each(stage, FORWARD)
    report(each(stage, BACKWARD, UPDATE))
report(each(head, FORWARD, BACKWARD))
report(blobs())
"""
    expected = [step for stage in trained.body[1:] for step in (stage.forward(x, {}), stage.backward(x))]
    for stage in trained.body:
        for factor in stage.factors.values():
            factor.gather(slice(None, None, -1))
    trained.update(Update(9999))
    losses, probabilities = cross_entropy(trained.head.logits(x), np.arange(5), fine=True)
    expected.append(trained.head.from_probabilities(probabilities, np.arange(5), losses))
    assert run(micropython, tmp_path, script) == [
        *map(on_the_link, expected),
        [trained.adapter.blob(i).hex() for i in range(1, 5)],
    ]


def test_a_model_without_an_adapter(micropython, tmp_path, model):
    tokens = list(range(0, 320, 29))
    script = f"load({write_files(tmp_path, model, None)}, 16, 3, 1, True)\nreport(train({tokens}, 99))\n"
    loss, adapters = run(micropython, tmp_path, script + "report([s.blobs for s in middle])")
    assert loss == sum(Reference(model).score(tokens)[0])
    assert adapters == [[]] * 4


@pytest.mark.parametrize("targets", [("q", "o", "gate", "up", "down"), ("o", "v", "down"), ("up",), ("k",)])
def test_batches_and_every_kind_of_update_give_the_bits_of_the_reference(
    micropython, tmp_path, model, targets
):
    learner = Reference(model, Adapter.fresh(model, 3, 0, targets))
    learner.train(range(20), 9999)
    adapter = learner.adapter.with_prior(learner.adapter)
    batch = [(list(range(0, 320, 7)), 31, 256), ([4, 5], 0, 1), (list(range(99, 170)), 69, 100)]
    updates = [MEASURE, Update(2621, 3000, 0, 2), Update(65535, 65535, 65535), Update(2621, 0, 5000)]
    script = f"""
load({write_files(tmp_path, model, adapter)}, 70, 3, 2, True)  # windows overlap
for update in {[list(map(int, update)) for update in updates]}:
    answers = ask([("train",) + window + (update if window[2] == 100 else None,) for window in {batch}])
    report([answers[-1][1], blobs(), blobs(2)])
"""
    reference, expected = Reference(model, adapter), []
    for update in updates:
        for window in batch:
            reference.learn(*window)
        squares = reference.update(update)
        held = (reference.adapter, reference.adapter.prior.importance)
        expected.append([list(squares), *([b.hex() for i in range(6) if (b := a.blob(i))] for a in held)])
    assert run(micropython, tmp_path, script) == expected
    assert expected[0][1] == [blob.hex() for i in range(6) if (blob := adapter.blob(i))]


def test_top_k_and_top_p_give_the_tokens_of_the_reference(micropython, tmp_path, model):
    limits = [(0, 0), (2, 0), (0, 9000), (40, 30000), (999, 32767), (0, 1)]
    script = f"""
load({write_files(tmp_path, model, None)}, 16, 1, 1, False)
report([generate([[1]], 12, 8192, 5, *each)[0] for each in {limits}])
"""
    expected = [list(Reference(model).generate([1], 12, 8192, 5, 0, Limits(*each))) for each in limits]
    assert run(micropython, tmp_path, script) == [expected]
    assert len(set(map(tuple, expected))) >= 5


def test_a_repetition_penalty_gives_the_tokens_of_the_reference(micropython, tmp_path, model):
    prompts = [[1, 7, 7, 9, 7], [1]]
    cases = [(0, (0, 0, 0)), (0, (0, 0, 8192)), (0, (0, 0, 2048)), (3000, (9, 30000, 5325)), (0, (0, 0, 0))]
    script = f"""
load({write_files(tmp_path, model, None)}, 24, 3, 2, False, bool, False, (), False, True)
report([generate({prompts}, 18, temperature, 5, *limits) for temperature, limits in {cases}])
"""
    reference = Reference(model)
    expected = [
        [list(reference.generate(each, 18, heat, 5, at, Limits(*limits))) for at, each in enumerate(prompts)]
        for heat, limits in cases
    ]
    assert run(micropython, tmp_path, script) == [expected]
    assert len(set(map(str, expected))) == 4


def test_tables_are_those_of_the_reference(micropython, tmp_path, model):
    script = f"""
load({write_files(tmp_path, model, None)}, 4, 1, 1, False)
values = flock.borrow("flock.stages.feedforward").__dict__.values()  # which have lost their names
report([list(each) for each in [head.chunk.powers] + list(values) if type(each) is type(head.chunk.powers)])
"""
    assert run(micropython, tmp_path, script) == [[POWERS.tolist(), SIGMOIDS.tolist()]]


def test_no_stage_makes_garbage(micropython32, tmp_path, model):
    adapter = Adapter.fresh(model, 2, 0, PROJECTIONS)
    script = f"""
load({write_files(tmp_path, model, adapter.with_prior(adapter))}, 80, 3, 1, True)
def locked(method):
    def call(holder):
        micropython.heap_lock()
        result = method(holder)
        micropython.heap_unlock()
        return result
    return call
for kind, name in ((type(head.sequencer), "resume"), (pipeline.Worker, "start")):
    setattr(kind, name, locked(getattr(kind, name)))
report(ask([("train", list(range(0, 320, 4)), 9, 77, [2621, 99, 99, 16, 0])])[0][0])
report(generate([[5, 6]], 2, 3277, 0x3FFFFFFF, 40, 32767))
"""
    loss, (text,) = run(micropython32, tmp_path, script)
    assert loss > 0 and len(text) == 2


def test_a_board_asks_nothing_of_the_heap_to_take_a_chunk_and_pass_it_on(micropython64, tmp_path, model):
    """Not even for the locals of a function. The 32-bit interpreter is older, and allocates slices."""
    script = f"""
loaded = stages.load({write_files(tmp_path, model, None, [1, 2])}, 8, 2, 1, False)
plan = dict(chunk=2, streams=1, in_flight=1, owners=[0] * 6)
worker, sent = pipeline.Worker(Node, {{1: loaded[0], 2: loaded[1]}}, plan), [0]
def send(peer, message, size):
    sent[0] += size
Node.send = send
worker.inbox += [struct.pack("<BBHHH", 8, 0, 0, 1, 2 * at) + bytes(2 * worker.stride) for at in range(3)]
worker.work()
before = micropython.mem_total()
worker.work()
report([micropython.mem_total() - before, sent[0]])
"""
    assert run(micropython64, tmp_path, script) == [[0, 2 * (8 + 2 * model.stages[1].out_bytes)]]


def test_python_makes_one_call_for_128_kernels_and_gives_the_links_turns_between(micropython32, tmp_path):
    model = quantise(random_llama(SHAPES["wordy"][0]))
    script = f"""
class time:  # a slice ends after each call
    now = 0
    def ticks_ms():
        time.now += 25
        return time.now
    ticks_diff = lambda a, b: a - b
pipeline.time = time
product, products = flock.kernels.products.product, []
flock.kernels.products.product = lambda *arguments: products.append(product(*arguments))
load({write_files(tmp_path, model, Adapter.fresh(model, 2, 0))}, 8, 8, 1, True)
report([train([9, 4095, 3], 999) for _ in range(2)])
worker.kind, worker.way, worker.index, worker.count = 1, 0, len(middle) + 1, 8
worker.start()
for _ in range(3):
    products.clear()
    worker.work()
    report(len(products))
"""
    reference = Reference(model, Adapter.fresh(model, 2, 0))
    losses = [sum(reference.train([9, 4095, 3], 999)) for _ in range(2)]
    assert run(micropython32, tmp_path, script) == [losses, 128 - 2 * 8, 128, 128]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("score([1] * 6)", "IndexError"),
        ("score([320, 1])", "IndexError"),
        ("generate([[1], [1]], 1, 0, 0)", "IndexError"),
        ("score([1, 320])", "IndexError"),
        ("score([1, -1])", "IndexError"),
        ("train([1, 2], 99)", "AttributeError"),
        ("load(files[-1:], 4, 1, 1, False)", "ValueError"),
        ("load(files, 8193, 1, 1, False)", "ValueError"),
        ("load([(files[1][0], files[2][1])], 4, 1, 1, False)", "ValueError"),
        ("load([(files[1][1], None)], 4, 1, 1, False)", "ValueError"),
    ],
)
def test_a_wrong_call_raises_before_a_kernel_can_write_astray(micropython32, tmp_path, model, call, error):
    script = f"""
files = {write_files(tmp_path, model, Adapter.fresh(model, 1, 0))}
load(files, 4, 1, 1, False)
try:
    {call}
except {error}:
    report("refused")
"""
    assert run(micropython32, tmp_path, script) == ["refused"]


def test_the_boot_check_passes(micropython, tmp_path):
    assert run(micropython, tmp_path, "from flock import selftest\nreport(selftest.failures())") == [[]]
