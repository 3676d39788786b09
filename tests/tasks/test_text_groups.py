import json

import pytest

from espflock.data.corpus import Corpus, CorpusReader
from espflock.errors import UserError
from espflock.tasks import text_groups
from tests.data.test_corpus import CodePoints, texts


def read(folder, rows, most=4096, context=64):
    keys = ("place", "completion", "weight")
    records = ({"prompt": ""} | dict(zip(keys, row, strict=False)) for row in rows)
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    reader = CorpusReader(CodePoints(), context, group="Place", note=(notes := []).append)
    return text_groups.read([folder / "a.jsonl"], reader, most), notes


def test_spellings_of_a_name_are_one_group(tmp_path):
    groups, (note,) = read(tmp_path, [("SEA", "a"), ("land", "b"), ("sea", "c"), (" sea", "d")])
    assert {name: texts(each) for name, each in groups.items()} == {"land": ["b"], "sea": ["a", "c", "d"]}
    assert "`SEA` as `sea`" in note


def test_too_many_groups_are_refused_on_reading(tmp_path):
    with pytest.raises(UserError, match="There are 5 groups, and the limit is 4"):
        read(tmp_path, [(number, "a") for number in range(5)], most=4)


def test_the_work_of_holding_out_grows_with_the_groups_not_with_their_square(tmp_path, monkeypatch):
    groups, _ = read(tmp_path, [(number % 200, f"line {number}") for number in range(400)])
    made, make = [], Corpus.__init__
    monkeypatch.setattr(Corpus, "__init__", lambda *given: made.append(make(*given)))
    text_groups.hold_out(groups, 0)
    assert len(made) < 10 * len(groups)


def test_no_group_trains_on_what_another_holds_out(tmp_path):
    groups, _ = read(tmp_path, [(place, f"line {number}") for place in "xyz" for number in range(20)])
    groups["x"] = groups["x"][:12]
    training, held_out = text_groups.hold_out(groups, 0)
    held = {text for each in held_out.values() for text in texts(each)}
    assert len({tuple(texts(each)) for each in held_out.values()}) > 1
    for name, each in groups.items():
        assert texts(training[name]) == [text for text in texts(each) if text not in held]


def test_held_out_text_that_is_not_scored_is_counted(tmp_path):
    groups, notes = read(tmp_path, [(number % 40, f"{number:059}") for number in range(800)])
    parts = text_groups.hold_out(groups, 0, notes.append)
    assert sum(each.targets for part in parts for each in part.values()) == 800 * 60 - 2400
    assert notes[0].startswith("2,400 held-out tokens are neither")


@pytest.mark.parametrize(("alone", "light"), [(False, 0.25), (True, 1)])
def test_weights_count_between_clients_only_where_they_learn_together(tmp_path, alone, light):
    groups, notes = read(tmp_path, [("heavy", "a", 8), ("light", "b", 2)])
    balanced = text_groups.balance(groups, alone, notes.append)
    assert [each[0].weight for each in balanced.values()] == [1, light] and not notes


def test_the_advised_context_holds_the_pairs_of_every_text(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path, length in zip(paths, (10, 20), strict=True):
        path.write_text(json.dumps({"prompt": "?", "completion": "c" * length}))
    with pytest.raises(UserError, match="Give --context 22,"):
        text_groups.read(paths, CorpusReader(CodePoints(), 8), 2)
    with pytest.raises(UserError, match="Shorten the pairs: the model was made for at most 16"):
        text_groups.read(paths, CorpusReader(CodePoints(), 8, max_context=16), 2)
    assert list(text_groups.read(paths, CorpusReader(CodePoints(), 22), 2)) == ["a", "b"]
