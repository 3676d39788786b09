"""Which words went with which answers in training, on the PC and on a board."""

import dataclasses
import json

import pytest

from espflock.errors import UserError
from espflock.models import lexicon as module
from espflock.models.adapter import Adapter
from espflock.models.language import open_language_model
from espflock.models.lexicon import ONE, Lexicon
from tests.micropython import run_with_firmware

PAIRS = [
    ("Switch the lights on", "light on"),
    ("what time is it?", "time"),
    ("¿qué hora es? 日本", "time"),
    ("it\u2019s 21 degrees", '{"heat":21}'),
]


@pytest.mark.parametrize(
    ("question", "answer", "share"),
    [
        ("switch the lights on", "light on", 1),
        ("SWITCHING the light, on!", "on", 1),
        ("switch the radio on", "light on", 10 / 15),
        ("what time is it", "light on", 0),  # its words went with another answer
        ("it's 21", '{"heat":22}', 1),
        ("?", "time", 0),
    ],
)
def test_familiarity_is_the_share_of_the_question_that_went_with_the_answer(question, answer, share):
    assert Lexicon.of(PAIRS).familiarity(question, answer) == int(share * ONE)


def test_the_threshold_falls_where_questions_share_few_words():
    def threshold(shared):
        return Lexicon.of([(f"{shared} q{number:04}", "yes") for number in range(40)] * 2).threshold

    assert [threshold(shared) for shared in ("please do it", "now", "")] == [0.5, 0.37, 0.25]


def test_a_word_that_met_an_answer_by_accident_does_not_count():
    pairs = [(f"{word} {number}", word) for word in ("play", "stop") for number in range(10)]
    assert Lexicon.of([*pairs, ("stop the play", "stop")]).familiarity("play", "stop") == 0


def test_training_on_keeps_the_earlier_words():
    later = Lexicon.of([("start the fan", "fan on")], Lexicon.of(PAIRS))
    assert later.lines == Lexicon.of([*PAIRS, ("start the fan", "fan on")]).lines


def test_a_full_lexicon_keeps_the_answers_words_and_the_commonest_links(monkeypatch):
    monkeypatch.setattr(module, "_MOST_LINES", 2)
    assert Lexicon.of([("a b", "yes"), ("b c", "yes")]).lines == {"=yes", "yes b"}


def test_the_adapters_file_carries_it_and_notices_damage(tmp_path):
    model, path = open_language_model("fables-mini"), tmp_path / "adapter.safetensors"
    dataclasses.replace(Adapter.fresh(model, 1, 0), lexicon=Lexicon.of(PAIRS)).save(path)
    assert Adapter.load(path, model).lexicon == Lexicon.of(PAIRS)
    path.write_bytes(path.read_bytes().replace(b"=light", b"=night"))
    with pytest.raises(UserError, match="damaged"):
        Adapter.load(path, model)


def test_a_board_searches_it_as_the_pc_does(micropython32, tmp_path):
    lexicon = Lexicon.of(PAIRS)
    (tmp_path / "lexicon").write_bytes(lexicon.text.encode())
    questions = [question for question, _ in PAIRS] + ["", "QUÉ hora…es 日本語", "it's\tTHE time_on 2"]
    cases = [(question, answer) for question in questions for answer in ("", "light", "time", "21 on")]
    lines = sorted(lexicon.lines)
    sought = lines + [line[:-1] for line in lines] + [line + "z" for line in lines] + ["!", "\uffff"]
    script = f"""
import json
from flock.answering import Lexicon
lexicon = Lexicon(open("lexicon", "rb"))
found = [[lexicon.has(line.encode(), is_whole) for is_whole in (True, False)] for line in {sought}]
print(json.dumps([[lexicon.familiarity(*case) for case in {cases}], found]))
"""
    shares, found = json.loads(run_with_firmware(micropython32, tmp_path, script))
    assert shares == [lexicon.familiarity(*case) for case in cases]
    assert found == [[each in lines, any(line.startswith(each) for line in lines)] for each in sought]
