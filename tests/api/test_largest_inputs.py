"""Whatever a plan accepts runs at its largest input, on boards that are as full as a plan may make them."""

import bisect
import dataclasses
import json

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.devices.firmware import room_for_a_program
from espflock.devices.flashing.deployment import Outline
from espflock.devices.profiles import profile
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.classifier import deployed
from espflock.models.classifier.model import quantise_classifier
from espflock.models.classifier.windowing import Windowing
from espflock.models.language import open_language_model
from espflock.models.lexicon import Lexicon
from espflock.models.tokenizer.conversion import board_file
from espflock.modes.deployed.text import _needs_claim, _plan
from espflock.sim.hardware import DRIVER_RESERVE
from espflock.template import Template
from tests.rig import boards_with, main_py
from tests.sensors import at_the_prompt, deployed_files, random_classifier, random_rows
from tests.tiny import tiny_shape, write_tiny_model

# The weights are few, so that what grows with the input fills the boards.
SHAPE = tiny_shape(dim=8, hidden=16, layers=1, heads=2, kv_heads=2, vocabulary=300, max_context=8192)
# The lowest figures, since an area that Python's heap has given back starved Wi-Fi while it lasted.
LEAST = "sum(area[3] for area in esp32.idf_heap_info(esp32.HEAP_DATA))"


@pytest.fixture(autouse=True)
def on_32_bits(micropython32, monkeypatch):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))


def largest(accepts, candidates):
    def refuses(value):
        try:
            return not accepts(value)
        except UserError:
            return True

    count = bisect.bisect_left(candidates, True, key=refuses)
    assert 0 < count < len(candidates)
    return candidates[count - 1]


def text_of(tokenizer, count, words):
    """That many tokens with the first, made of `words`."""
    text = words * (8 * count)
    length = bisect.bisect_right(range(len(text)), count, key=lambda end: len(tokenizer.encode(text[:end])))
    return text[: length - 1]


@pytest.mark.parametrize(
    ("boards", "mode"),
    [("esp32", "pipeline"), ("2xesp32", "pipeline"), ("2xesp32", "tensor"), ("2xesp32", "speculative")],
)
def test_a_prompt_may_fill_the_longest_context(tmp_path, boards, mode):
    model = write_tiny_model(tmp_path, SHAPE)
    context = largest(
        lambda n: api.plan(model, boards, mode=mode, training=False, context=n), range(64, 8192)
    )
    prompt = text_of(open_language_model(model).source.tokenizer, context - 1, "q z ")
    settings = {"context": context, "tokens": 1, "top_k": 9, "trust_tokenizer": True}
    result = api.generate(model, prompt, where=Where(boards, retries=0), mode=mode, **settings)
    assert len(result["prompt_tokens"]) == context - 1
    assert result["tokens"] == api.generate(model, prompt, where=Where(reference=True), **settings)["tokens"]


def test_windows_may_fill_the_longest_context(tmp_path):
    boards = "esp32"
    model = write_tiny_model(tmp_path, SHAPE)
    context = largest(lambda n: api.plan(model, boards, context=n), range(64, 8192))
    (text := tmp_path / "text.txt").write_text("q z " * context)
    (val := tmp_path / "val.txt").write_text("z q " * context)
    settings = {
        "val": val,
        "context": context,
        "tokens": 3 * context,
        "runs": tmp_path,
        "trust_tokenizer": True,
    }
    results = [
        api.train(model, text, where=w, **settings) for w in (Where(boards, retries=0), Where(reference=True))
    ]
    assert results[0]["adapter_sha256"] == results[1]["adapter_sha256"]


def printed_after_a_reset(boards):
    with serial.Serial(boards.ports[0], timeout=100) as port:
        boards.reset(0)
        port.read_until(b"entry 0x")
        return port.read_until(b">>> ").decode()


WRITING = """
    from flock.writer import Model
    import json
    model = Model()
    for line in open("/prompts"):
        try:
            print("=", json.dumps("".join(model.generate(json.loads(line), 1, 0))))
        except ValueError as error:
            print("=", json.dumps(str(error)))
"""


def check_a_writer(model, spec, context, tmp_path):
    tokenizer = open_language_model(model).source.tokenizer
    longest = max((tokenizer.spelling(token) for token in range(259, tokenizer.size)), key=len).decode()
    fitting = [text_of(tokenizer, context - 1, words) for words in (longest, "Once upon a time ", "🦊q")]
    beyond = [text_of(tokenizer, context, longest), longest * (context + 1)]
    prompts = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in fitting + beyond).encode()
    changes = {0: lambda files: main_py(WRITING)(files) | {"/prompts": prompts}}
    with boards_with(spec, changes) as boards:
        plan = api.deploy(model, where=Where(ports=boards.ports), output=tmp_path)["plan"]
        assert plan["workload"]["context"] == context
        printed = printed_after_a_reset(boards)
    answers = [json.loads(line[2:]) for line in printed.splitlines() if line.startswith("= ")]
    assert len(answers) == 5, printed
    settings = {"where": Where(reference=True), "tokens": 1, "temperature": 0, "context": context}
    for prompt, answer in zip(fitting, answers, strict=False):
        written = api.generate(model, prompt, **settings)
        assert answer.strip("\ufffd") == tokenizer.decode([3, *written["tokens"]])[1:].strip("\ufffd")
    assert all("context" in answer for answer in answers[3:])


@pytest.mark.long
def test_a_deployed_writer_takes_every_prompt_shorter_than_its_context(stories260k, tmp_path):
    check_a_writer(stories260k, "6xesp32-s3", 128, tmp_path)


def planned(model, adapter, context, board):
    tables = board_file(model.source.tokenizer, model.source.shape.vocabulary)
    return _plan(model, adapter, tables, context, {"02:00:00:00:00:00": board})


ANSWERING = """
    from flock.writer import Model
    model = Model()
    own = [bytearray(480) for _ in range(13)]  # what the plan leaves to the owner
    for question in open("/prompts").read().split("\\n"):
        model.answer(question, trained_words=True, threshold=0)  # which runs to the context's end
        print("=", model.answer(question, ["a"], threshold=0)[0])
"""


@pytest.mark.long
def test_a_deployed_writer_answers_at_the_longest_context(tmp_path):
    path = write_tiny_model(tmp_path, SHAPE)
    model = open_language_model(path, trust_tokenizer=True)
    tokenizer, adapter = model.source.tokenizer, tmp_path / "adapter.safetensors"
    pieces = [tokenizer.spelling(token).decode() for token in range(259, tokenizer.size)]
    longest = max(pieces, key=len)
    lexicon = Lexicon.of([(longest, " ".join(pieces))])
    tuned = dataclasses.replace(Adapter.fresh(model, 1, 0), template=Template(), lexicon=lexicon)
    tuned.save(adapter)
    board = Outline(profile("esp32"), "espnow", "", "own", profile("esp32").filesystem, 0)
    context = largest(lambda n: planned(model, tuned, n, board), range(16, 8192))
    questions = [text_of(tokenizer, context - 1, longest), longest]
    changes = {0: lambda files: main_py(ANSWERING)(files) | {"/prompts": "\n".join(questions).encode()}}
    settings = {"adapter": adapter, "context": context, "trust_tokenizer": True}
    with boards_with("esp32", changes) as boards:
        api.deploy(path, where=Where(ports=boards.ports), output=tmp_path, **settings)
        printed = printed_after_a_reset(boards)
    expected = api.answer(path, questions, choices=["a"], threshold=0, **settings)["answers"]
    answers = [line[2:] for line in printed.splitlines() if line.startswith("= ")]
    assert answers == [str(each["answer"]) for each in expected] and answers[1] == "a", printed


BESIDE_WIFI = f"""
    from flock.writer import Model
    import esp32, network
    if EARLY:
        network.WLAN().active(True)
    model = Model()
    own = [bytearray(480) for _ in range(13)]
    text = "".join(model.generate(open("/prompts").read(), 1, 0))
    network.WLAN().active(True)
    print("=", {LEAST})
"""


@pytest.mark.parametrize("is_full", [True, False])
def test_a_lone_writer_leaves_its_owners_wifi_enough(tmp_path, is_full):
    """The largest plan, and the largest that takes no memory in advance, which even lets Wi-Fi start late."""
    shape = tiny_shape(max_context=8192) if is_full else SHAPE
    path, adapter = write_tiny_model(tmp_path, shape), tmp_path / "adapter.safetensors"
    model = open_language_model(path, trust_tokenizer=True)
    (tuned := Adapter.fresh(model, 4, 0)).save(adapter)
    board = Outline(profile("esp32-s3"), "espnow", "", "own", profile("esp32-s3").filesystem, 0)

    def accepts(context):
        lead = planned(model, tuned, context, board).shards[0]
        return is_full or not _needs_claim(lead, False)

    context = largest(accepts, range(4, 8192))
    prompt = text_of(model.source.tokenizer, context - 1, "q z ").encode()
    main = main_py(BESIDE_WIFI.replace("EARLY", str(is_full)))
    with boards_with("esp32-s3", {0: lambda files: main(files) | {"/prompts": prompt}}) as boards:
        settings = {"adapter": adapter, "context": context, "trust_tokenizer": True}
        api.deploy(path, where=Where(ports=boards.ports), output=tmp_path, **settings)
        printed = printed_after_a_reset(boards)
    least = [int(line[2:]) for line in printed.splitlines() if line.startswith("= ")]
    assert least and least[0] >= DRIVER_RESERVE, printed


def with_window(length):
    window = Windowing(("x", "y", "z"), length, length, (4, 4, 4), (0, 0, 0))
    return random_classifier((12, 8, 3), window=window, features=window.features)


CLASSIFIERS = {
    "inputs": (lambda count: random_classifier((count, 8, 3)), range(8, 500, 4)),
    "width": (lambda count: random_classifier((8, count, 3)), range(8, 2048, 8)),
    "classes": (lambda count: random_classifier((16, 96, count)), range(2, 255)),
    "depth": (lambda count: random_classifier((24, count, count, count, 7)), range(8, 256, 4)),
    "window": (with_window, range(64, 4097, 32)),
}
OWNERS_BYTES = 4000  # what the estimate leaves free is for the program around the model
LEARNING = """
from flock.sensor import Model
model = Model()
sample = [0.5] * len(model.inputs())
for label in model.labels[:3]:
    while not model.learn(sample, label):
        model.predict(sample)
    print(end=" ")
model._recipe[1] = 2  # batches
model.save()
while (answer := model.predict(sample))[0] is None:
    pass
rows = sum(model.rows().values())
model.reset()
"""


SERVING = f"""
    import esp32, flock
    try:
        flock.serve()
    finally:
        with open("/least", "w") as file:
            file.write(str({LEAST}))
"""


def largest_classifier(kind, board):
    make, sizes = CLASSIFIERS[kind]
    room = room_for_a_program(profile(board))
    return make(
        largest(lambda size: deployed.heap_bytes(quantise_classifier(make(size)), None) <= room, sizes)
    )


@pytest.mark.parametrize(
    ("kind", "board"),
    [*((kind, "esp32-c3") for kind in CLASSIFIERS), ("width", "esp32"), ("width", "esp32-s3")],
)
def test_the_largest_classifier_that_deploy_accepts_learns(kind, board):
    stored = deployed_files(largest_classifier(kind, board))
    start = (
        f"own = bytearray({OWNERS_BYTES})\nimport esp32, flock.sensor, network\nnetwork.WLAN().active(True)"
    )
    with (
        boards_with(board, {0: main_py("")}, stored=stored) as boards,
        at_the_prompt(boards.ports[0]) as prompt,
    ):
        rows, least = prompt.evaluate(start + LEARNING, f"(rows, {LEAST})")
    assert rows == 3 and least >= DRIVER_RESERVE


@pytest.mark.parametrize(
    ("kind", "size"), {"inputs": 176, "width": 176, "classes": 48, "depth": 40, "window": 1408}.items()
)
def test_a_c3_takes_the_largest_classifiers_of_the_first_release(kind, size):
    model = quantise_classifier(CLASSIFIERS[kind][0](size))
    assert deployed.heap_bytes(model, None) <= room_for_a_program(profile("esp32-c3"))


def after_a_round(source, board, folder):
    """Under espflock's own main.py: why the board took no part or else None, and the least that Wi-Fi had."""
    source.save(folder / "model")
    labels = [0, 1] * 8
    rows = list(zip(random_rows(source, labels).tolist(), labels, strict=True))
    with boards_with(board, {0: main_py(SERVING)}, stored=deployed_files(source)) as boards:
        with at_the_prompt(boards.ports[0]) as prompt:
            prompt.evaluate("from flock.sensor import Model\nmodel = Model()", "None")
            for row, label in rows:
                prompt.evaluate(f"model.learn({row}, model.labels[{label}])", "None")
        try:
            where = Where(ports=boards.ports, retries=0)
            api.federate(folder / "model", where=where, rounds=1, anchor=2, runs=folder)
            refusal = None
        except UserError as error:
            refusal = str(error)
        with at_the_prompt(boards.ports[0]) as prompt:
            return refusal, int(prompt.read("/least"))


@pytest.mark.parametrize(
    ("board", "width", "said"),
    [
        ("esp32-s3", 240, None),
        ("esp32-s3", 336, "model needs"),  # its node fits, and a round would find no long stretch
        ("esp32-s3", None, "of memory for rounds"),  # the largest that `deploy` accepts
        ("esp32-c3", 64, "of memory for rounds"),
    ],
)
def test_a_deployed_classifier_takes_part_in_rounds_or_says_why_not_and_spares_wifi(
    tmp_path, board, width, said
):
    source = random_classifier((8, width, 3)) if width else largest_classifier("width", board)
    refusal, least = after_a_round(source, board, tmp_path)
    assert least >= DRIVER_RESERVE
    assert said in refusal if said else not refusal
