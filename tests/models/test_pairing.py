from dataclasses import replace

import pytest

from espflock import api
from espflock.demo import FABLES, FABLES_MINI, FABLES_TOKENIZER, SHIP_LOG
from espflock.errors import UserError
from espflock.models import pairing
from espflock.models.catalog import load_model
from espflock.models.formats.tokenizer_files import read_tokenizer, write_llama2c_tokenizer
from tests.tiny import random_llama, tiny_shape, tiny_tokenizer, write_gguf

WRONG = r"(?s)belong to another model.*--tokenizer.*--trust-tokenizer"
OWN = read_tokenizer(FABLES_TOKENIZER)


def test_a_wrong_tokenizer_is_caught_beside_the_model_and_when_given(tmp_path):
    model, wrong = tmp_path / "model.bin", tmp_path / "tokenizer.bin"
    model.write_bytes(FABLES_MINI.read_bytes())
    write_llama2c_tokenizer(wrong, tiny_tokenizer(512))
    for arguments in ([model], ["fables-mini", wrong]):
        with pytest.raises(UserError, match=WRONG):
            load_model(*arguments)
    assert load_model(model, trust_tokenizer=True).tokenizer.pieces == tiny_tokenizer(512).pieces
    assert load_model(model, FABLES_TOKENIZER).tokenizer.pieces == OWN.pieces


def test_two_real_tokenizers_are_told_apart(stories260k):
    tok512 = stories260k.with_name("tok512.bin")
    for model, tokenizer in ((FABLES, tok512), (FABLES_MINI, tok512), (stories260k, FABLES_TOKENIZER)):
        with pytest.raises(UserError, match=WRONG):
            load_model(model, tokenizer)


def test_a_model_tuned_hard_on_other_text_is_accepted(tmp_path):
    settings = {"tokens": 4096, "rank": 8, "rate": 0.03, "runs": tmp_path}
    adapter = api.train("fables-mini", SHIP_LOG, where=api.Where(reference=True), **settings)["adapter"]
    api.export("fables-mini", tmp_path / "merged.bin", format="llama2c", adapter=adapter)
    assert load_model(tmp_path / "merged.bin").tokenizer.pieces == OWN.pieces


@pytest.mark.parametrize("sharpness", [1e-9, 1, 30])
def test_an_untrained_model_is_accepted(tmp_path, sharpness):
    llama = random_llama(tiny_shape(max_context=16))
    llama = replace(llama, final_gain=llama.final_gain * sharpness)
    assert load_model(write_gguf(tmp_path / "m.gguf", llama, tiny_tokenizer())).name == "m"


def test_a_converted_llama2c_model_still_ends_a_text_with_the_start_token(tmp_path):
    llama = load_model("fables-mini").llama
    converted = load_model(write_gguf(tmp_path / "m.gguf", llama, OWN)).tokenizer
    assert converted.end == 1
    converted.end = 2
    order = [0, 2, 1, *range(3, 512)]
    assert pairing.closing_token(replace(llama, classifier=llama.classifier[order]), converted) == 2
