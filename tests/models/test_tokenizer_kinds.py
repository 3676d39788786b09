"""Every kind of tokenizer keeps the promises of the interface."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from espflock.demo import FABLES_TOKENIZER, SHIP_LOG
from espflock.errors import UserError
from espflock.models.formats.tokenizer_files import read_tokenizer
from espflock.models.tokenizer import ORDINARY_TEXT, UNTIDY_TEXT, StreamDecoder, conversion

LINES = [*SHIP_LOG.read_text().splitlines(), ORDINARY_TEXT, "a <s> b </s> c"]
SPECIAL = ["<unk>", "<s>", "</s>"]


def train_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, character_coverage=1.0, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode


def train_json(path, model, trainer, cutting, decoder, **options):
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer, library.decoder = cutting, decoder
    library.train_from_iterator(
        LINES, trainer(vocab_size=400, special_tokens=SPECIAL, show_progress=False, **options)
    )
    document = json.loads(library.to_str())
    document["truncation"] = {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path.write_text(json.dumps(document))
    return lambda text: library.encode(text).ids


KINDS = {
    "SentencePiece BPE": lambda path: train_sentencepiece(
        path, model_type="bpe", vocab_size=450, byte_fallback=True
    ),
    "SentencePiece unigram": lambda path: train_sentencepiece(path, vocab_size=420, byte_fallback=True),
    "byte-level": lambda path: train_json(
        path,
        models.BPE(),
        trainers.BpeTrainer,
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    ),
    "unigram": lambda path: train_json(
        path,
        models.Unigram(),
        trainers.UnigramTrainer,
        pre_tokenizers.Metaspace(),
        decoders.Metaspace(),
        unk_token="<unk>",
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("kind") / "file"
    makers_encode = KINDS[request.param](path)
    return request.param, read_tokenizer(path), makers_encode


def test_ids_are_those_of_the_makers_library(kind):
    _, tokenizer, makers_encode = kind
    assert tokenizer.encode(ORDINARY_TEXT) == [1, *makers_encode(ORDINARY_TEXT)]
    assert tokenizer.encode("") == [1]


def test_text_that_spells_a_special_token_stays_text(kind):
    _, tokenizer, _ = kind
    tokens = tokenizer.encode("one <s> two</s>")
    assert not tokenizer.end_tokens & set(tokens[1:])
    assert tokenizer.decode([*tokens, tokenizer.end]) == "one <s> two</s>"


def test_a_stream_gives_whole_characters(kind):
    name, tokenizer, _ = kind
    decoder = StreamDecoder(tokenizer)
    pieces = [decoder.feed([token]) for token in tokenizer.encode("Ship 日 log")]
    assert "".join(pieces) + decoder.finish() == ("Ship <unk> log" if name == "unigram" else "Ship 日 log")


def test_a_command_line_that_is_not_utf8_is_taken(kind):
    assert kind[1].decode(kind[1].encode("log \udce9")).startswith("log")


def test_a_conversion_gives_the_same_ids_or_is_refused(kind):
    name, tokenizer, _ = kind
    text = SHIP_LOG.read_text().replace("\n", " ").strip()
    assert conversion.as_json(tokenizer).encode(text) == tokenizer.encode(text)
    if name == "SentencePiece BPE":
        converted, order = conversion.as_llama2c(tokenizer)
        assert [order[token] for token in converted.encode(text)] == tokenizer.encode(text)
        assert not conversion.same_ids(tokenizer, converted, order, UNTIDY_TEXT)
    else:
        assert conversion.as_llama2c(tokenizer) is None


def test_llama2c_as_json():
    tokenizer = read_tokenizer(FABLES_TOKENIZER)
    text = SHIP_LOG.read_text() + "  日\t<s>"
    assert conversion.as_json(tokenizer).encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize("data", [b"\n\x0e\n\x05<unk>\x15\0\0", b'{"model": 3}', b'{"a": ', b"[]"])
def test_a_damaged_file_is_named(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UserError, match=r"file is (not|a truncated)"):
        read_tokenizer(tmp_path / "file")
