import csv
import io
import json

import pytest

from espflock.data.examples import read_examples
from espflock.errors import UserError

RECORDS = [
    {"text": 'Zoë said, "One;\u2028two."\n\nThree.'},
    {"prompt": "Wind?\n", "completion": " Fair 🌊", "weight": 0.5},
]
CLEAN = [("", RECORDS[0]["text"], 1), ("Wind?\n", " Fair 🌊", 0.5)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
COLUMNS = ["id", "text", "prompt", "completion", "weight"]


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue()


def read(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return [(example.prompt, example.text, example.weight) for example in read_examples(folder / name)]


SAVED = {
    "clean.jsonl": JSONL,
    "named.txt": JSONL,
    "named.json": JSONL,
    "named.csv": JSONL,
    "escaped.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "windows.jsonl": "\ufeff\r\n" + JSONL.replace("\n", " \r\n\r\n").replace("\\n", "\\r\\n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\ufeff"),
    "accents.jsonl": JSONL.replace("ë", "e\\u0308").replace(" F", "\xa0F"),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "capitals.jsonl": JSONL.replace('"text"', '"Text"').replace('"weight": 0.5', '"Weight": "0.5"'),
    "nulls.jsonl": "\n".join(json.dumps(dict.fromkeys(COLUMNS) | record) for record in RECORDS),
    "skipped.jsonl": '{"text": " "}\n{"text": "Poor.", "weight": 0}\n' + JSONL,
    "array.json": json.dumps(RECORDS),
    "array.txt": json.dumps(RECORDS, indent=2),
    "strings.txt": json.dumps([RECORDS[0]["text"], RECORDS[1]]),
    "jq.txt": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "excel.csv": "\ufeff" + table(",") + ",,,,\r\n",
    "german.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "title.csv": "Exported on Monday,,,,\r\n\r\n" + table(","),
    "title.txt": "Exported on Monday\r\n" + table("\t"),
    "sep.csv": "\ufeffsep=;\r\n" + table(";"),
    "bars.csv": table("|"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_records_gives_the_clean_examples(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == CLEAN


@pytest.mark.parametrize(
    "line",
    ["[12:00] Calm.", "{sigh} Calm.", "text", "Well, text, and more", '["Hello," he said]', "<b>Calm</b>"],
)
def test_text_that_only_looks_like_records_is_text(tmp_path, line):
    assert read(tmp_path, "a.txt", line + "\nMore.") == [("", line, 1), ("", "More.", 1)]


def test_a_lone_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, "a.csv", 'text\nOne, two.\n"Three, four."') == [
        ("", "One, two.", 1),
        ("", "Three, four.", 1),
    ]


def test_a_space_after_each_separator_is_kept_only_before_a_completion(tmp_path):
    text = "id, text, prompt, completion\n1, Calm., , \n2, , Wind?, Fair"
    assert read(tmp_path, "a.csv", text) == [("", "Calm.", 1), ("Wind?", " Fair", 1)]


def test_what_is_left_out_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("Log\nid,Text,,label,question\n1,One two,x,sea,two\n2,,,,\n")
    (tmp_path / "b.png").write_bytes(b"\x89PNG\0")
    notes = []
    assert [example.text for example in read_examples(tmp_path, "Label", notes.append)] == ["One two"]
    assert [note.replace(f"{tmp_path}/", "").partition(": ")[2] for note in notes] == [
        "b.png.",
        "a.csv, row 1.",
        "`id`; `column_3`; `question`.",
        "a.csv, line 4.",
    ]


FAULTS = {
    '{"text": "a", "weight": -1}': "`weight` is -1",
    '{"text": "a", "weight": NaN}': "`weight` is nan",
    '{"text": "a", "weight": 1e999}': "`weight` is inf",
    '{"text": "a", "weight": "high"}': '`weight` is "high"',
    '{"text": "a", "weight": true}': "`weight` is true",
    '{"text": "a\\u0000"}': "padding",
    '{"text": null}': "`text` is null",
    '{"text": ["a"]}': "not a string",
    '{"prompt": "2+2", "completion": 4}': "`completion` is 4, not a string",
    '{"text": "\\ud83d"}': "half a character",
    '{"prompt": "a", "fix": "b"}': "`prompt` but no `completion`",
    '{"prompt": "a", "text": "b"}': "is `prompt` the question, and `text` its answer",
    '{"completion": "b"}': "`completion` but no `prompt`",
    '{"prompt": "a", "completion": " "}': "`completion` is empty",
    '{"messages": [{"role": "user", "content": "a"}]}': "this chat has no answer",
    '{"messages": [{"role": "assistant", "content": "a"}]}': "follows no question",
    '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"}]}': "answer in this chat is empty",
    '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}': "calls a tool",
    '{"messages": [{"role": "tool", "content": "a"}]}': 'the role "tool"',
    '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "image.*not a string",
    '{"messages": "a"}': "no list of turns",
    '{"messages": ["a"]}': "no list of turns",
    '{"instruction": " ", "input": "", "output": "b"}': "`instruction` is empty",
    '{"instruction": "a"}': "`instruction` but no answer",
    '{"text": "a", "intent": null}': "`intent` is empty",
    '{"text": "a", "intent": "b", "label": "c"}': "which of `intent`, `label` is the answer",
    '{"data": [{"text": "a"}]}': r'keys are \["data"\]',
    '{"text": "a", "text": "b"}': "the key `text` twice",
    '{"text": "a", "labels": [1]}': "`labels` is .* not a string",
    "7": "7 is not a record",
    "{'text': 'a'}": "not valid JSON. Expecting property name .* at `'text'",
    '{"text": "a"\n{"text": "b"}': "not valid JSON.* on line 4",
    '{"text": "a\nb"}': "raw line end",
    '{"text": "a': "ends inside",
    '{"text": "a",\n': "ends inside",
    '[{"text": "a"},': "never closed",
    "[" * 100_000: "nested too deeply",
}


@pytest.mark.parametrize("record", FAULTS, ids=lambda record: record[:40])
def test_a_faulty_record_is_refused_with_its_file_line_and_cause(tmp_path, record):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{FAULTS[record]}"):
        read(tmp_path, "a.jsonl", '{"text": "Fine.\\n"}\r\n\r\n' + record)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", json.dumps([*RECORDS, {}], indent=1), "line 10: the record has no text"),
        ("a.txt", "My records\n" + JSONL, "line 2: this is a JSON record"),
        ("a.csv", "english,french\na,b", "line 1: no column is named .* among `english`, `french`"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: the row has 3 cell"),
        ("a.csv", 'id,text\n1,"a\n2,b', "row 2: a cell's double quote is never closed"),
        ("a.csv", 'text\n"Hi," he said', "row 2: a cell's double quote"),
        ("a.csv", 'id, text\n1, "Calm."', "line 2: a space stands between"),
        ("a.csv", "text,Text\na,b", "line 2: two keys or columns are named `text`"),
        ("a.csv", "text,intent\nfan on,", "line 2: `intent` is empty"),
        ("a.csv", "Question;Text\nWind?;Fair", "line 2: is `question` the question"),
        ("a.csv", "text,text\na,b", "line 1: two columns are named text"),
        ("a.csv", "text;weight\na;0,5", 'line 2: `weight` is "0,5"'),
        ("a.txt", "<!DOCTYPE html>\n<p>Not found", "is a web page"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=f"{name},? {cause}"):
        read(tmp_path, name, text)
