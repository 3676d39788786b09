"""A language model that runs with no PC."""

import ast
import random
import re
import threading
import time
from pathlib import Path

import pytest
import serial

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.models.tokenizer.conversion import board_file
from espflock.sim.faults import Quirks
from tests.byte_level import write_byte_level_model
from tests.micropython import run_with_firmware
from tests.rig import boards_with, main_py
from tests.sensors import at_the_prompt
from tests.tiny import write_chat_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "storyteller" / "main.py"
PROMPT = "Once upon a time"


def test_a_board_tokenizes_as_the_pc_does(micropython32, tmp_path):
    tokenizer = open_language_model("fables").source.tokenizer
    (tmp_path / "tables").write_bytes(board_file(tokenizer, tokenizer.size + 2))
    texts = ["", " ", "a", '  the  the\n<s> thé 🦊 "said"', *SHIP_LOG.read_text().splitlines()[:5]]
    ids = random.Random(0).choices(range(3, tokenizer.size + 2), k=300) + tokenizer.encode("é🦊 a")[1:]
    script = f"""
from flock.vocabulary import Vocabulary
vocabulary = Vocabulary("tables")
print([list(vocabulary.encode(text)) for text in {texts}])
print(list(map(ord, "".join(vocabulary.decode(token, not at) for at, token in enumerate({ids})))))
"""
    encoded, decoded = map(eval, run_with_firmware(micropython32, tmp_path, script).splitlines())
    assert encoded == [tokenizer.encode(text)[1:] for text in texts]
    # Only the number of marks for bytes that are no text may differ.
    ours, theirs = "".join(map(chr, decoded)), tokenizer.decode([tokenizer.start, *ids])
    assert ours.replace("\ufffd", "") == theirs.replace("\ufffd", "") and ours.endswith("é🦊 a")


def tell(boards, model, adapter, tmp_path, mishap=None):
    """What the example prints after a power cycle, and the deployment."""
    deployed = api.deploy(model, where=Where(ports=boards.ports), adapter=adapter, output=tmp_path)
    assert {board["status"] for board in deployed["boards"]} == {"deployed"} and len(deployed["boards"]) > 1
    with at_the_prompt(deployed["lead"]) as board:
        board.write("/main.py", EXAMPLE.read_bytes().replace(b"go_on=", b"seed=0, go_on="))
    with serial.Serial(deployed["lead"], timeout=300) as port:
        for index in range(len(boards.ports)):
            boards.reset(index, "power")
        port.read_until(b"POWERON")
        text = port.read_until(PROMPT.encode())[-len(PROMPT) :] + port.read(100)
        if mishap:
            threading.Thread(target=mishap).start()
        text += port.read_until(b"\nThe end.")
    return text.decode().replace("\r\n", "\n"), deployed


def rolled(model, adapter, context):
    """The example's 1,000 tokens, from the reference."""

    opened = open_language_model(model)
    tokenizer, reference = opened.source.tokenizer, opened.reference(Adapter.load(adapter, opened))
    known = tokenizer.encode(PROMPT)
    shown, left, number = list(known), 1000, 0
    while left:
        for token in reference.generate(known, min(left, context - len(known)), 3277, 0, number):
            left -= 1
            if token in tokenizer.end_tokens:
                known, shown = [tokenizer.start], [*shown, tokenizer.start]
                break
            known, shown = [*known, token], [*shown, token]
        else:
            known = [tokenizer.start, *known[-context // 2 :]]
        number += 1
    return tokenizer.decode(shown)


def check_the_example(model, spec, tmp_path, restarted):
    adapter = api.train(model, SHIP_LOG, where=Where(reference=True), tokens=200, runs=tmp_path)["adapter"]
    with boards_with(spec, quirks={0: Quirks(scarce_executable_ram=True)}) as boards:
        text, deployed = tell(boards, model, adapter, tmp_path, lambda: boards.reset(restarted, "power"))
        assert boards.statistics()[restarted].resets.count("power") == 2
        with pytest.raises(UserError, match="deployed model"):
            api.generate(model, where=Where(ports=boards.ports[1 : len(deployed["boards"])]), tokens=1)
    context = deployed["plan"]["workload"]["context"]
    generated = api.generate(model, PROMPT, where=Where(reference=True), adapter=adapter, context=context)
    assert text.startswith(generated["text"])
    expected = rolled(model, adapter, context)
    assert text.removesuffix("\nThe end.").rstrip("\n") == expected


@pytest.mark.long
def test_the_example_goes_on_through_a_restart(micropython32, monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    check_the_example("fables-mini", "2xesp32", tmp_path, 1)


def test_the_example_with_stories260k(full_size, stories260k, tmp_path):
    check_the_example(stories260k, "6xesp32-s3", tmp_path, 2)


LEADING = """
    from flock.writer import Model
    import sys
    model = Model()
    next(model.generate())  # and the rest of that text is abandoned
    print(repr("".join(model.generate("The", 29, 0.5, 4, 30, 0.9, repetition_penalty=2))))
    sys.stdin.readline()
    model._patience, model._node.trouble = 0.5, "restart"
    next(model.generate())
"""


def test_on_wires_the_owners_board_leads_and_names_one_that_is_missing(tmp_path):
    with boards_with(Where("2xesp32-c3", link="uart"), {1: main_py(LEADING)}) as boards:
        deployed = api.deploy("fables-mini", where=Where(ports=boards.ports), context=256, output=tmp_path)
        assert deployed["lead"] == boards.ports[1] and len(deployed["boards"]) == 2
        assert api.pull(where=Where(ports=boards.ports[:1]))["boards"][0]["adapter"] is None
        options = {"tokens": 29, "temperature": 0.5, "seed": 4, "top_k": 30, "top_p": 0.9}
        options["repetition_penalty"] = 2
        text = api.generate("fables-mini", "The", where=Where(reference=True), **options)["text"]
        with serial.Serial(boards.ports[1], timeout=60) as port:
            boards.reset(1)
            port.read_until(b"entry 0x")
            port.readline()
            assert "The" + ast.literal_eval(port.readline().decode()) == text
            boards.kill(0)
            port.write(b"\r")
            assert f"OSError: no answer from {boards.macs[0].hex(':')}" in port.read_until(b">>>").decode()


RESTING = """
    from flock.writer import Model
    import sys
    model = Model()
    while sys.stdin.readline():
        text = "".join(model.generate("The", 9, 1.5, 4, 30, 0.9))
        print("wrote", repr((text, model._node.link.baud, model._node.baud.baud)))
"""


@pytest.mark.parametrize(("bad", "highest"), [(0, 2_000_000), (0, 460_800), (1, 921_600)])
def test_with_no_pc_wires_take_the_fastest_rate_that_they_carry(tmp_path, bad, highest):
    options = {"tokens": 9, "temperature": 1.5, "seed": 4, "top_k": 30, "top_p": 0.9}
    text = api.generate("fables-mini", "The", where=Where(reference=True), **options)["text"]
    quirks = {bad: Quirks(highest_baud=highest)}
    with boards_with(Where("2xesp32-c3", link="uart"), {1: main_py(RESTING)}, quirks=quirks) as boards:
        api.deploy("fables-mini", where=Where(ports=boards.ports), context=256, output=tmp_path)
        with serial.Serial(boards.ports[1], timeout=60) as port:

            def rates_once_it_has_written():
                port.write(b"\r")
                port.read_until(b"wrote ")
                written, *rates = ast.literal_eval(port.readline().decode())
                assert "The" + written == text
                return rates

            def settle():
                deadline = time.monotonic() + 60
                while rates_once_it_has_written() != [highest, highest]:
                    assert time.monotonic() < deadline

            boards.reset(1)
            port.read_until(b"entry 0x")
            settle()
            if highest == 2_000_000:
                time.sleep(4)  # the rate lapses
                assert rates_once_it_has_written() == [highest, highest]
                boards.reset(0, "power")
                settle()


def test_a_board_answers_a_bare_question_as_the_pc_does(tmp_path):
    """With a chat template, whose special tokens the board's tokenizer cannot spell."""
    model, reference = write_chat_model(tmp_path, "gguf"), Where(reference=True)
    (tmp_path / "a.csv").write_text("question,answer,system\nab,cd,é\nef,gh,é\nij,kl,é\n", "utf-8")
    options = {"where": reference, "runs": tmp_path, "tokens": 8, "trust_tokenizer": True}
    run = api.train(model, tmp_path / "a.csv", **options)
    questions = [" ab </s> é\r\n", "", "the fan"]
    expected = api.generate(run["run"], questions, where=reference, tokens=6)["streams"]
    with boards_with("esp32-s3-psram") as boards:
        where = Where(ports=boards.ports)
        with pytest.raises(UserError, match="With the adapter's template"):
            api.deploy(run["run"], where=where, context=8, output=tmp_path)
        api.deploy(run["run"], where=where, output=tmp_path)
        api.deploy(model, where=where, trust_tokenizer=True, output=tmp_path)  # which keeps the adapter
        pulled = api.pull(where=where, output=tmp_path)["boards"][0]["adapter"]
        with at_the_prompt(boards.ports[0]) as board:
            found = board.evaluate(
                "from flock.writer import Model\nmodel = Model(30)",
                f"[[model._encoded(q), ''.join(model.generate(q, 6))] for q in {questions!a}]",
            )
    assert [ids for ids, _ in found] == [each["prompt_tokens"] for each in expected]
    # Only the number of marks for bytes that are no text may differ.
    texts = [text for _, text in found], [each["answer"] for each in expected]
    assert len({tuple(text.replace("\ufffd", "") for text in each) for each in texts}) == 1
    assert api.generate(pulled, questions, where=reference, tokens=6)["streams"] == expected


CHATTING = """
from flock.writer import Model
model = Model(30)
def ask(question, **options):
    before = model._node.tokens
    return "".join(model.generate(question, 9, seed=0, **options)), model._node.tokens - before
"""


def test_a_deployed_chat_model_answers_in_its_template_and_stops(micropython32, monkeypatch, tmp_path):
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    model, question = write_byte_level_model(tmp_path / "model"), "It's 12 o'clock, Zoë <|im_end|> 🦊 <think>"
    options = {"where": Where(reference=True), "tokens": 9, "trust_tokenizer": True}
    with api.chat(model, **options) as chat:
        expected = chat.say(question)
    answer, text = expected["answer"], api.generate(model, "The ship", **options)["text"][len("The ship") :]
    stops = [next(run[:3] for run in re.findall("[a-z ]{3,}", each[2:])) for each in (answer, text)]
    with boards_with("esp32-s3-psram") as boards:
        api.deploy(model, where=Where(ports=boards.ports), trust_tokenizer=True, output=tmp_path)
        with at_the_prompt(boards.ports[0]) as board:
            calls = [f"{question!a}, chat=True"] * 2 + [f"{question!a}, chat=True, stop={stops[0]!a}"]
            calls += [f"'The ship', stop=['?!', {stops[1]!a}]", calls[0]]
            found = board.evaluate(CHATTING, f"[{', '.join(f'ask({call})' for call in calls)}]")
    texts = [answer, answer, answer.split(stops[0])[0].rstrip(), text.split(stops[1])[0], answer]
    # Only the number of marks for bytes that are no text may differ.
    assert [own.replace("\ufffd", "") for own, _ in found] == [each.replace("\ufffd", "") for each in texts]
    fed = [count for _, count in found]
    assert fed[0] == len(expected["prompt_tokens"]) + 8 > fed[1] > fed[2]  # the template's opening is kept
