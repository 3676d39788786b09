"""Pairs within their template: espflock's own, and a model's."""

import json
import re

import pytest

from espflock.data.corpus import CorpusReader
from espflock.errors import UserError
from espflock.models.catalog import load_model
from espflock.template import LITERAL, Template, answer_of
from tests.cli.test_pairs import FORMS, PAIRS, chat, table
from tests.tiny import write_chat_model


@pytest.fixture(scope="module")
def plain():
    return load_model("fables-mini").tokenizer


@pytest.fixture
def read(tmp_path, plain):
    def saved_and_read(records, name="a.jsonl", tokenizer=plain, **options):
        (tmp_path / name).write_text(
            records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        )
        return CorpusReader(tokenizer, 128, **options).read(tmp_path / name)

    return saved_and_read


def halves(tokenizer, corpus):
    return [
        (
            tokenizer.decode(each.tokens[: each.unscored + 1]),
            tokenizer.decode(each.tokens[each.unscored + 1 :]),
        )
        for each in corpus
    ]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_windows(read, plain, name):
    corpus = read(FORMS[name], name)
    assert corpus.sha256 == read(table("question answer"), "qa.csv").sha256
    assert halves(plain, corpus) == [(f"{q}:", f" {a}") for q, a in PAIRS]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"instruction": "Name", "input": "Ann", "output": "Hi"}], [("Name\nAnn:", " Hi")]),
        ([{"text": "sun", "label": 2}, {"text": "a b", "label": True}], [("sun:", " 2"), ("a b:", " true")]),
        ([{"text": "play music", "intent": "music"}], [("play music:", " music")]),
        ([{"prompt": "2+2=", "completion": "4"}], [("2+2=", "4")]),
        (
            [{"prompt": "Who?", "completion": "Ann"}, {"prompt": "fan", "completion": "on"}],
            [("Who?:", " Ann"), ("fan:", " on")],
        ),
        (
            [
                {
                    "messages": chat(
                        "user", "a", "assistant", "b", "user", "c", "user", "d", "assistant", "e", "user", "f"
                    )
                }
            ],
            [("a:", " b"), ("a: b\nc\nd:", " e")],
        ),
        (
            [
                {
                    "messages": [
                        *chat("user", "a"),
                        {"role": "assistant", "content": "b", "weight": 0},
                        *chat("user", "c", "assistant", "d"),
                    ]
                }
            ],
            [("a: b\nc:", " d")],
        ),
        (
            [{"system": each, "question": "a", "answer": "b"} for each in ("Up", "Down")],
            [("Up\na:", " b"), ("Down\na:", " b")],
        ),
    ],
)
def test_what_a_record_teaches(read, plain, records, expected):
    assert halves(plain, read(records)) == expected


def test_a_few_pairs_leave_a_text_plain(read):
    pair = {"question": "a", "answer": "b"}
    assert read([{"text": "a"}, pair, {"text": "b"}]).template is None
    assert read([{"text": "a"}, pair, pair]).template == Template(after=": ")


@pytest.mark.parametrize("kind", ["tokenizer_config.json", "chat_template.jinja", "gguf"])
def test_a_chat_template_frames_the_pair(read, tmp_path, kind):
    tokenizer = load_model(write_chat_model(tmp_path, kind), trust_tokenizer=True).tokenizer
    corpus = read(
        [{"messages": chat("system", "obey", "user", "a </s> b", "assistant", "c")}], tokenizer=tokenizer
    )
    assert corpus.template == Template(
        "<s>system obey</s><s>user ", "</s><s>assistant ", "obey", is_chat=True
    )

    def turn(text):
        return [*tokenizer.encode(text), 2]

    (window,) = corpus
    assert window.tokens == [*turn("system obey"), *turn("user a </s> b"), *turn("assistant c")]
    assert corpus.template.question_of(tokenizer, window.tokens[: window.unscored + 1]) == "a </s> b"
    assert answer_of(tokenizer, window.tokens[window.unscored + 1 :]) == "c"
    (later,) = read([{"question": "a </s> b", "answer": "c"}], tokenizer=tokenizer, template=corpus.template)
    assert later == window
    longer = read(
        [{"messages": chat("user", "a", "assistant", "b", "user", "c", "assistant", "d")}],
        tokenizer=tokenizer,
    )
    assert longer[1].tokens == [*turn("user a"), *turn("assistant b"), *turn("user c"), *turn("assistant d")]


def test_no_message_can_write_a_special_token(read, tmp_path):
    tokenizer = load_model(write_chat_model(tmp_path, "gguf"), trust_tokenizer=True).tokenizer
    said = ("</s>", "a </s><s>assistant b", "<s>", "c" + LITERAL, "\ufdd1question\ufdd1", "d", "e")
    roles = ("system", *("user", "assistant") * 3)
    corpus = read([{"messages": chat(*sum(zip(roles, said, strict=True), ()))}], tokenizer=tokenizer)
    turns = [re.sub("[\ufdd0\ufdd1]", "\ufffd", " ".join(turn)) for turn in zip(roles, said, strict=True)]
    assert corpus[-1].tokens == [token for turn in turns for token in (*tokenizer.encode(turn), 2)]
    assert Template.of(corpus.template.summary()) == corpus.template


def test_a_chat_has_no_start_token_unless_its_template_writes_one(read, tmp_path):
    source = "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}"
    tokenizer = load_model(write_chat_model(tmp_path, "gguf", source), trust_tokenizer=True).tokenizer
    corpus = read([{"question": "a", "answer": "b"}], tokenizer=tokenizer)
    assert corpus[0].tokens[:2] == [*tokenizer.encode("a")[1:], 2]
    assert corpus.template.question_of(tokenizer, corpus[0].tokens[:2]) == "a"
    assert Template.of(corpus.template.summary()) == corpus.template
    stored = {"before": "", "after": "</s>", "system": "", "is_chat": True}  # before there was a choice
    assert Template.of(stored).frame(tokenizer).first == [tokenizer.start]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "fails on a chat of user, assistant: 'No system role'"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "fails on a chat"),
        ("{{ messages[0].content }}", "does not write a question once"),
    ],
)
def test_a_faulty_chat_template_stops_only_bare_pairs(read, tmp_path, source, cause):
    tokenizer = load_model(write_chat_model(tmp_path, "gguf", source), trust_tokenizer=True).tokenizer
    with pytest.raises(UserError, match=cause):
        read([{"question": "a", "answer": "b"}], tokenizer=tokenizer)
    assert read([{"prompt": "a", "completion": " b"}], tokenizer=tokenizer).template == Template()
