"""Makes the tasks in docs/reference/performance.md from public data, which is not in this repository.

    python scripts/public_tasks.py SNIPS CLINC SMS OUT

SNIPS is a clone of github.com/sonos/nlu-benchmark, and CLINC one of github.com/clinc/oos-eval. SMS is the
SMS Spam Collection, with a label and a tab before each message. Each task gets train.jsonl and test.jsonl.
unrelated.txt has CLINC's out-of-scope queries, and domestic.txt those about lists, calendars and music.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

Pairs = list[tuple[str, str]]

_INTENTS = {
    "AddToPlaylist": "playlist",
    "BookRestaurant": "restaurant",
    "GetWeather": "weather",
    "PlayMusic": "music",
    "RateBook": "rating",
    "SearchCreativeWork": "search",
    "SearchScreeningEvent": "cinema",
}
_DIGITS = {"zero": "0", "one": "1", "two": "2", "three": "3", "four": "4", "five": "5", "six": "6"}
_LONGEST_MESSAGE = 160  # characters, as in one SMS
_UNRELATED = 200


def _requests(snips: Path, intent: str, part: str) -> Iterator[tuple[str, dict[Any, str]]]:
    """Each text, with its slots."""
    path = snips / "2017-06-custom-intent-engines" / intent / f"{part.format(intent)}.json"
    for each in json.loads(path.read_bytes().decode(errors="ignore"))[intent]:
        text = " ".join("".join(piece["text"] for piece in each["data"]).split())
        yield text, {piece.get("entity"): piece["text"].strip() for piece in each["data"]}


def intents(snips: Path, part: str) -> Pairs:
    return [(text, word) for intent, word in _INTENTS.items() for text, _ in _requests(snips, intent, part)]


def ratings(snips: Path) -> Pairs:
    """From "give this book four out of 6 stars" to "4 of 6 stars"."""
    pairs = []
    for text, slots in _requests(snips, "RateBook", "train_{}_full"):
        value, best, unit = (slots.get(name, "") for name in ("rating_value", "best_rating", "rating_unit"))
        pairs.append((text, " ".join(filter(None, (_DIGITS.get(value, value), best and f"of {best}", unit)))))
    return pairs


def messages(sms: Path) -> Pairs:
    """As many of each class, since 87% of the collection is no spam."""
    rows = sorted({tuple(line.split("\t", 1)) for line in sms.read_text("utf-8").splitlines()})
    short = [(text, label) for label, text in rows if len(text) <= _LONGEST_MESSAGE]
    spam, others = ([each for each in short if each[1] == label] for label in ("spam", "ham"))
    return spam + random.Random(0).sample(others, len(spam))


def split(pairs: Pairs, tests: int) -> tuple[Pairs, Pairs]:
    mixed = random.Random(0).sample(pairs, len(pairs))
    return mixed[tests:], mixed[:tests]


@click.command()
@click.argument("snips", type=Path)
@click.argument("clinc", type=Path)
@click.argument("sms", type=Path)
@click.argument("out", type=Path)
def main(snips: Path, clinc: Path, sms: Path, out: Path) -> None:
    queries = json.loads((clinc / "data/data_full.json").read_text("utf-8"))
    domains = json.loads((clinc / "data/domains.json").read_text("utf-8"))
    kitchen = domains["kitchen_and_dining"]
    tasks = {
        "intents": (intents(snips, "train_{}"), intents(snips, "validate_{}")),
        "ratings": split(ratings(snips), 400),
        "spam": split(messages(sms), 300),
        "kitchen": tuple(
            [(text, name.replace("_", " ")) for text, name in queries[part] if name in kitchen]
            for part in ("train", "test")
        ),
    }
    for name, (train, test) in tasks.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        tested = {question for question, _ in test}
        for part, pairs in (("train", [each for each in train if each[0] not in tested]), ("test", test)):
            lines = (
                json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs
            )
            (out / name / f"{part}.jsonl").write_text("".join(lines), "utf-8")
    domestic = [text for text, name in queries["test"] if name in domains["home"] and name != "smart_home"]
    for name, texts in (("unrelated", [text for text, _ in queries["oos_test"]]), ("domestic", domestic)):
        lines = (text + "\n" for text in random.Random(0).sample(texts, _UNRELATED))
        (out / f"{name}.txt").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main()
