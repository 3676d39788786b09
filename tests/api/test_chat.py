"""Conversations, and texts that end at a stop string."""

import time

import pytest

from espflock import api
from espflock.api import Where
from espflock.errors import UserError
from espflock.models.language import open_language_model
from espflock.models.reference import Reference
from espflock.models.reference.fixed import Limits
from espflock.progress import Observer
from flockcore import messages
from tests.byte_level import write_byte_level_model

MODEL = "fables-mini"
SPLIT = "0=head..attention0,1=feed-forward0"
SLOW = Where("2xesp32", paced=True, split=SPLIT, link="uart", baud=115200)  # a prompt takes seconds
REFERENCE = Where(reference=True)
MESSAGES = ["Who is it?", "And then?", "Why?"]
SHORT = {"tokens": 7, "repetition_penalty": 1.5, "temperature": 0.5}


class Seen(Observer):
    def __init__(self):
        self.pieces, self.notes = [], []
        self.text, self.note = self.pieces.append, self.notes.append


def said(result):
    return result["prompt_tokens"], result["tokens"]


def conversation(where, model=MODEL, messages=MESSAGES, **options):
    with api.chat(model, where=where, **SHORT | options) as chat:
        return [chat.say(message) for message in messages]


@pytest.fixture(scope="module")
def expected():
    return conversation(REFERENCE)


def new_tokens(results):
    """How many each turn must feed: those beyond what it shares with the one before."""
    fed, counts = [], []
    for result in results:
        before, fed = fed, result["prompt_tokens"] + result["tokens"]
        fed = fed[:-1] if result["ended_by"] == "length" else fed
        counts.append(len(fed) - next(at for at, token in enumerate(fed) if before[at : at + 1] != [token]))
    return counts


def test_the_reference_feeds_only_new_tokens_and_answers_as_if_it_fed_all(monkeypatch):
    fed, forward = [], Reference.forward
    with api.chat(MODEL, where=REFERENCE, **SHORT) as chat, monkeypatch.context() as patch:
        patch.setattr(
            Reference, "forward", lambda *given: fed.append(given[1].values.size) or forward(*given)
        )
        results = list(map(chat.say, MESSAGES))
    assert (
        sum(fed) == sum(new_tokens(results)) < 0.7 * sum(len(each["prompt_tokens"]) + 6 for each in results)
    )
    reference = open_language_model(MODEL).reference(None)
    for seed, result in enumerate(results):
        afresh = reference.generate(result["prompt_tokens"], 7, 2048, seed, 0, Limits(penalty=6144))
        assert result["tokens"] == list(afresh)
    assert chat.turns == [(message, each["answer"]) for message, each in zip(MESSAGES, results, strict=True)]


@pytest.mark.parametrize("mode", ["pipeline", "speculative", "tensor"])
def test_boards_feed_only_new_tokens(expected, mode):
    results = conversation(Where("2xesp32", split=SPLIT if mode == "pipeline" else None), mode=mode)
    assert list(map(said, results)) == list(map(said, expected))
    drafted = results[-1].get("speculation", {}).get("drafted", 0)
    for board in results[-1]["boards"]:
        assert -drafted <= board["tokens"] - sum(new_tokens(results)) <= drafted


def test_a_board_may_restart_during_a_turn_or_between_two(expected):
    with (
        api.virtual_boards(Where("2xesp32", faults="reboot=1@10")) as boards,
        api.chat(MODEL, where=Where(ports=boards.ports, split=SPLIT), **SHORT) as chat,
    ):
        results = [chat.say(message) for message in MESSAGES[:2]]
        boards.reset(0)
        results.append(chat.say(MESSAGES[2]))
    assert list(map(said, results)) == list(map(said, expected))
    assert results[0]["recoveries"] < results[1]["recoveries"] < results[2]["recoveries"]


def test_the_boards_wait_for_a_user_who_thinks_for_longer_than_a_lease(expected):
    with (
        api.virtual_boards("2xesp32") as boards,
        api.chat(MODEL, where=Where(ports=boards.ports[:1], split=SPLIT), **SHORT) as chat,
    ):
        results = [chat.say(MESSAGES[0])]
        time.sleep((messages.LEASE_BEATS + 4) * messages.HEARTBEAT_MS / 1000)
        with pytest.raises(UserError, match="busy"):
            api.generate(MODEL, where=Where(ports=boards.ports[1:]))
        results.append(chat.say(MESSAGES[1]))
    assert list(map(said, results)) == list(map(said, expected[:2]))
    assert {board["tokens"] for board in results[1]["boards"]} == {sum(new_tokens(results))}


def test_an_interrupted_answer_ends_on_the_boards_and_the_chat_goes_on():
    found, long = [], SHORT | {"tokens": 100, "seed": 1}
    for where in (REFERENCE, SLOW):
        observer = Observer()
        with api.chat(MODEL, where=where, observer=observer, **long) as chat:
            observer.text = lambda piece, chat=chat: chat.interrupt()
            found.append([chat.say(message) for message in MESSAGES[:2]])
    assert [list(map(said, each)) for each in found[1:]] == [list(map(said, found[0]))]
    first, second = found[1]
    assert first["ended_by"] == "interrupt" and first["answer"]
    assert first["boards"][0]["tokens"] < len(first["prompt_tokens"]) + 99
    assert len(conversation(REFERENCE, messages=MESSAGES[:1], **long)[0]["tokens"]) == 100
    assert second["prompt_tokens"][: len(first["prompt_tokens"])] == first["prompt_tokens"]


def test_an_interrupt_ends_the_reading_of_a_long_message_which_is_then_withdrawn(expected):
    observer = Observer()
    with api.chat(
        MODEL,
        where=SLOW,
        observer=observer,
        **SHORT | {"seed": 2**30 - 1},
    ) as chat:
        observer.boards = lambda statuses: chat.interrupt()
        long = chat.say("The king said no. " * 13)
        del observer.boards
        assert long["boards"][0]["tokens"] < len(long["prompt_tokens"]) and not chat.turns
        assert said(chat.say(MESSAGES[0])) == said(expected[0])


def test_a_full_context_loses_its_oldest_turns_and_never_the_system_message(tmp_path):
    model, seen = write_byte_level_model(tmp_path), Seen()
    options = {"system": "Obey <|im_end|>", "context": 128, "tokens": 3, "trust_tokenizer": True}
    results = conversation(
        REFERENCE, model, [f"Day {day} <|im_start|>" for day in range(7)], observer=seen, **options
    )
    tokenizer = open_language_model(model, None, True).source.tokenizer
    for day, result in enumerate(results):
        prompt = b"".join(map(tokenizer.spelling, result["prompt_tokens"])).decode()
        assert prompt.startswith("<|im_start|>system\nObey <|im_end|><|im_end|>\n") and f"Day {day}" in prompt
        assert (
            result["prompt_tokens"].count(1)
            == 2 * prompt.count("Day ") + 1
            == result["prompt_tokens"].count(2) + 1
        )
        assert len(result["tokens"]) == 3
    assert "Day 0" not in prompt and 0 < sum("forgets the oldest" in note for note in seen.notes) < 4


def test_mistakes_are_refused_and_the_chat_goes_on(expected):
    with pytest.raises(UserError, match="Shorten --system"):
        conversation(REFERENCE, system="word " * 200)
    with pytest.raises(UserError, match="Each --stop"):
        conversation(REFERENCE, stop=["a", ""])
    with api.chat(MODEL, where=REFERENCE, **SHORT) as chat:
        chat.say(MESSAGES[0])
        for message, cause in (("word " * 200, "no room"), (" ", "is empty"), ("\udcff", "not UTF-8")):
            with pytest.raises(UserError, match=cause):
                chat.say(message)
        assert said(chat.say(MESSAGES[1])) == said(expected[1])


def test_an_adapter_words_the_chat_as_it_has_learned_it(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,system\nab,cd,Obey\nef,gh,Obey\nij,kl,Obey\n")
    options = {"where": REFERENCE, "tokens": 7, "trust_tokenizer": True}
    for model, remembers in ((MODEL, False), (write_byte_level_model(tmp_path / "chat"), True)):
        run = api.train(model, tmp_path / "a.csv", runs=tmp_path, **options)["run"]
        with api.chat(run, **options) as chat:
            first, second = chat.say("ab"), chat.say("ab")
        assert said(first) == said(api.generate(run, "ab", **options))
        assert (len(second["prompt_tokens"]) > len(first["prompt_tokens"])) == remembers


@pytest.mark.parametrize("mode", ["pipeline", "speculative", "tensor"])
def test_boards_stop_at_a_stop_string(mode):
    prompts, options = ["The king", "Once", "She"], {"tokens": 110, "seed": 2}
    whole = api.generate(MODEL, prompts, where=REFERENCE, **options)["streams"]
    stop = [each["text"][len(prompt) + 9 :][:6] for prompt, each in zip(prompts, whole, strict=True)]
    result = api.generate(MODEL, prompts, where=Where("2xesp32", paced=True), mode=mode, stop=stop, **options)
    assert result["streams"] == api.generate(MODEL, prompts, where=REFERENCE, stop=stop, **options)["streams"]
    for prompt, own, each in zip(prompts, result["streams"], whole, strict=True):
        end = min(at for string in stop if (at := each["text"].find(string, len(prompt))) >= 0)
        assert own["text"] == each["text"][:end] and own["ended_by"] == "stop"
    assert result["boards"][0]["tokens"] < sum(len(each["tokens"]) for each in whole)


def test_no_part_of_a_stop_string_is_streamed():
    text, seen = api.generate(MODEL, "The king", where=REFERENCE)["text"], Seen()
    result = api.generate(MODEL, "The king", where=REFERENCE, stop=["king", text[20:35]], observer=seen)
    assert "".join(seen.pieces) == result["text"] == text[:20]
    seen.pieces.clear()
    result = api.generate(MODEL, "The king", where=REFERENCE, stop=text[-5:] + "?", observer=seen)
    assert "".join(seen.pieces) == result["text"] == text
