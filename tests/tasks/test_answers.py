"""What counts as a right answer, and how little is written to find out."""

import pytest

from espflock.data.corpus import Window
from espflock.tasks.answers import Questions
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer(1100)
QUESTION = TOKENIZER.encode("q")


def spelled(*pieces):
    """A piece that is no token is given as its bytes."""
    ids = {piece: token for token, piece in enumerate(TOKENIZER.pieces)}
    return [
        token for each in pieces for token in ([ids[each]] if each in ids else (3 + b for b in each.encode()))
    ]


def pair(*pieces, question=QUESTION):
    return Window([*question, *spelled(*pieces), TOKENIZER.end], len(question) - 1)


class Scripted:
    """A model with one greedy answer. Led off that, it ends at once."""

    def __init__(self, *pieces):
        self.tokens, self.written = [*QUESTION, *spelled(*pieces)], 0

    def top(self, ids):
        is_on_its_way = len(ids) < len(self.tokens) and list(ids) == self.tokens[: len(ids)]
        return self.tokens[len(ids)] if is_on_its_way else TOKENIZER.end

    def generate(self, prompts, sampling):
        assert sampling.temperature == 0
        for number, prompt in prompts.items():
            ids = list(prompt.tokens)
            while len(ids) < len(prompt.tokens) + prompt.count and self.top(ids) not in sampling.end_tokens:
                ids.append(self.top(ids))
                self.written += 1
                yield number, ids[-1]

    def judged(self, windows, others=(), context=64):
        tops = [self.top(w.tokens[:at]) for w in windows for at in range(w.unscored + 1, len(w.tokens))]
        return Questions(TOKENIZER, context, windows, others).judge(self, tops)


@pytest.mark.parametrize(
    ("pieces", "is_right", "written"),
    [
        ((" o", "n"), True, 0),
        ((" o", "f", "f"), False, 0),
        ((" o",), False, 0),
        ((), False, 0),
        ((" o", "n", "e"), False, 0),
        ((" O", "n"), False, 2),
        ((" ", "o", "n"), True, 2),
        (("on",), True, 0),
        (("\n", " o", "n", " ", "\n"), True, 4),
        ((" ", *"once upon a time"), False, 10),
        (("\n", *"there was a little boy"), False, 2),
        ((" o", "n", *" " * 50), False, 11),
    ],
)
def test_an_answer_counts_as_text_and_is_written_only_while_it_may_be_right(pieces, is_right, written):
    model = Scripted(*pieces)
    assert model.judged([pair(" o", "n")]) == ((1, []) if is_right else (0, [0]))
    assert model.written == written
    assert Questions(TOKENIZER, 64, [pair(" o", "n")]).answers(model, [0])[0]["right"] == is_right


def test_a_character_may_be_missed_half_way():
    assert Scripted("é").judged([pair(" ", "é")])[0] == 1
    assert Scripted("è").judged([pair(" ", "é")])[0] == 0


def test_each_answer_of_a_question_is_right_for_it_and_for_no_other():
    model, elsewhere = Scripted(" o", "k"), pair(" o", "k", question=TOKENIZER.encode("z"))
    assert model.judged([pair(" o", "n"), pair(" o", "k"), elsewhere]) == (2 / 3, [2])
    assert model.judged([pair(" o", "n")], others=[pair(" o", "k")])[0] == 1
    assert model.judged([pair(" o", "n")], others=[elsewhere])[0] == 0


def test_plain_text_and_a_prompt_with_many_answers_are_no_questions():
    plain, open_ended = Window(TOKENIZER.encode("some text")), [pair(letter) for letter in "abcdefghi"]
    assert Scripted(" o", "n").judged([plain, pair(" o", "n"), plain]) == (1, [])
    assert [len(Questions(TOKENIZER, 64, each)) for each in ([plain], open_ended, open_ended[1:])] == [
        0,
        0,
        8,
    ]


def test_an_answer_may_fill_the_context_and_is_cut_off_there():
    questions = Questions(TOKENIZER, len(QUESTION) + 2, [pair("a", "b")])
    assert questions.answers(Scripted("a", "b"), [0]) == [
        {"question": "q", "answer": "ab", "expected": "ab", "right": True}
    ]
    assert questions.answers(Scripted(*"abcdef"), [0])[0]["answer"] == "abc..."
