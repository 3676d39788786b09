import io
import signal

from espflock import api
from espflock.cli.display import Display

CHAT = ("chat", "fables-mini", "--reference", "--tokens", 6)


def stdin(monkeypatch, data, is_terminal=False):
    monkeypatch.setattr("sys.stdin", stream := io.TextIOWrapper(io.BytesIO(data), "utf-8"))
    stream.isatty = lambda: is_terminal


def test_piped_lines_get_their_answers_alone_on_stdout(espflock, monkeypatch):
    turns = espflock(*CHAT, "Who?", "Zoë?", "/new", "Why?", "--json").json["turns"]
    assert [turn["message"] for turn in turns] == ["Who?", "Zoë?", "Why?"]
    assert len(turns[2]["prompt_tokens"]) < len(turns[1]["prompt_tokens"])
    stdin(monkeypatch, "\ufeffWho?\r\n\r\nZoë?\n/new\nWhy?".encode())
    outcome = espflock(*CHAT)
    assert outcome.out.splitlines() == [turn["answer"] for turn in turns]
    assert "has no chat template" in outcome.err


def test_a_script_ends_at_a_bad_message_and_a_person_goes_on(espflock, monkeypatch):
    for is_terminal in (False, True):
        stdin(monkeypatch, b"word " * 200 + b"\nWho?\n", is_terminal)
        outcome = espflock(*CHAT)
        assert "leaves no room" in outcome.err
        assert (outcome.code, "6 tokens at" in outcome.err) == ((0, True) if is_terminal else (2, False))


def test_ctrl_c_ends_only_the_answer_on_a_terminal(espflock, monkeypatch):
    stdin(monkeypatch, b"Who?\nWhy?\n", is_terminal=True)
    monkeypatch.setattr(Display, "text", lambda _, piece: piece and signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = espflock(*CHAT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert outcome.code == 0 and outcome.err.count("Interrupted. ") == 2


def test_a_stop_string_may_spell_a_line_end(espflock, monkeypatch):
    given = {}
    monkeypatch.setattr(api, "generate", lambda **options: given.update(options) or {})
    espflock("generate", "fables-mini", "--reference", "--json", "--stop", r"\n\t", "--stop", r"\\n\x")
    assert given["stop"] == ["\n\t", r"\n\x"]
