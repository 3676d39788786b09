import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from espflock import api
from espflock.data.corpus import CorpusReader
from espflock.errors import UserError
from espflock.models.tokenizer import Marks
from espflock.models.tokenizer.libraries import JsonTokenizer
from espflock.models.tokenizer.scored import ScoredTokenizer

ON_THE_PC = api.Where(reference=True)
PIECES = ["<unk>", "<s>", "</s>", *" abc", "ab"]
IDS = {piece: token for token, piece in enumerate(PIECES)}


def of_json(model, **parts):
    library = tokenizers.Tokenizer(model)
    for name, part in ({"decoder": decoders.Fuse()} | parts).items():
        setattr(library, name, part)
    return JsonTokenizer(library, Marks(1, (2,)))


def read(folder, tokenizer, *records):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    CorpusReader(tokenizer, 64, note=(notes := []).append).read(folder / "a.jsonl")
    return notes


@pytest.mark.parametrize(
    "tokenizer",
    [
        ScoredTokenizer(PIECES, [0.0] * len(PIECES)),
        of_json(models.BPE(IDS, [], unk_token="<unk>")),
        of_json(models.BPE(IDS, [])),
    ],
    ids=["scored", "with an unknown token", "that drops them"],
)
def test_characters_without_a_token_are_named(tmp_path, tokenizer):
    assert read(tmp_path, tokenizer, "ab c") == []
    with pytest.raises(UserError, match=r"line 2: .* for `\\x1b`, `\{`, `я`, .* in 1 more"):
        read(tmp_path, tokenizer, "ab", {"prompt": "a{", "completion": " b"}, "c", "aяb\x1b")


def test_words_without_a_token_are_named(tmp_path):
    words = of_json(models.WordLevel(IDS, "<unk>"), pre_tokenizer=pre_tokenizers.Whitespace())
    with pytest.raises(UserError, match="no token for `cab`,"):
        read(tmp_path, words, "ab cab a")


def test_characters_that_the_tokenizer_tidies_are_noted(tmp_path):
    tidying = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace("\n", " ")])
    (note,) = read(tmp_path, of_json(models.BPE(IDS, []), normalizer=tidying), "Ab\nc")
    assert note.endswith(r"reads `\n` as ` `, `A` as `a`.")


def test_training_scoring_and_prompts_refuse_alike(tmp_path, test_data):
    model, text = test_data / "test-only" / "tinystories-656K", tmp_path / "a.jsonl"
    text.write_text('"The river."\n{"prompt": "heat =", "completion": " {река}"}')
    for attempt in (
        lambda: api.train(model, text, where=ON_THE_PC, runs=tmp_path),
        lambda: api.evaluate(model, text, where=ON_THE_PC),
        lambda: api.generate(model, "heat = {река}", where=ON_THE_PC),
    ):
        with pytest.raises(UserError, match=r"no token for `=`, `\{`, `\}`, `.`, `.`, `к`, `.`, which"):
            attempt()
