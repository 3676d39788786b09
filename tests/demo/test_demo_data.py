import csv
import string

import numpy as np
import pytest

from espflock import demo
from espflock.data.examples import read_examples
from espflock.models.catalog import load_model, open_checkpoint
from espflock.models.float_reference import FloatReference
from espflock.models.llama import Shape
from espflock.models.tokenizer.scored import RESERVED_PIECES

# In the manner of the books, and in none of them.
STORY = (
    "Once upon a time there was a little girl who lived with her mother in a house by the wood. "
    "One morning she went out to look for her brother, and when she came to the door of the old "
    "man's cottage she could not help thinking that he had been there before her. "
    '"Where have you been all this time?" said she. "I do not know," said the boy, "but I am sure '
    'that I shall never go so far from home again." And so they went back together, and their '
    "mother was very glad to see them."
)


def test_the_shapes():
    assert open_checkpoint("fables").shape == Shape(64, 172, 5, 8, 4, 8, 512, 256, tied=True)
    assert open_checkpoint("fables-mini").shape == Shape(32, 96, 1, 4, 2, 8, 512, 256, tied=True)


@pytest.mark.parametrize(("name", "most_nats"), [("fables", 2.0), ("fables-mini", 2.6)])
def test_a_model_knows_english_both_early_and_late_in_its_context(name, most_nats):
    model = load_model(name)
    losses, _ = FloatReference(model.llama).score(model.tokenizer.encode(STORY))
    assert len(losses) > 160
    assert np.mean(losses[:64]) < most_nats
    assert np.mean(losses[128:]) < most_nats


def test_letters_digits_and_punctuation_need_no_byte_pieces():
    text = demo.SHIP_LOG.read_text() + string.ascii_letters + string.digits + ".,;:!?-'\"()"
    tokens = load_model("fables").tokenizer.encode(text.replace("\n", " "))
    assert min(tokens[1:]) >= len(RESERVED_PIECES)


def test_no_held_out_entry_is_trained_on():
    training, held_out = (
        [example.text for example in read_examples(path)] for path in (demo.SHIP_LOG, demo.SHIP_LOG_HELD_OUT)
    )
    assert (len(training), len(held_out)) == (50, 10)
    assert not set(training) & set(held_out)


def test_no_held_out_request_is_trained_on():
    training, held_out = (
        {row["question"] for row in csv.DictReader(path.read_text().splitlines())}
        for path in (demo.COMMANDS, demo.COMMANDS_HELD_OUT)
    )
    assert (len(training), len(held_out)) == (274, 45)
    assert not training & held_out
