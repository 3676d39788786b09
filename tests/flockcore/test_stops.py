from hypothesis import given, settings
from hypothesis import strategies as st

from flockcore.stops import Stops


def texts(least):
    return st.text("ab \né", min_size=least, max_size=4)


@settings(derandomize=True, max_examples=300)
@given(st.lists(texts(0)), st.lists(texts(1), max_size=3), st.booleans())
def test_what_is_shown_is_the_text_before_the_first_stop(pieces, strings, trims):
    stops, shown, text = Stops(strings, trims), "", ""
    for piece in pieces:
        shown, text = shown + stops.feed(piece), text + piece
        assert stops.has_stopped == any(string in text for string in strings)
        if stops.has_stopped:
            text = text[: min(text.find(string) for string in strings if string in text)]
            break
    assert shown + stops.finish() == (text.strip() if trims else text)


def test_only_what_may_begin_a_stop_waits():
    stops = Stops(["\nUser:"], False)
    assert [stops.feed(piece) for piece in ("Yes.\n", "Us", "e it\nU", "ser: no")] == [
        "Yes.",
        "",
        "\nUse it",
        "",
    ]
