"""What a run's figures mean, in sentences for the terminal and the report. Any key may be missing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]

ANSWER_KEYS = ("question", "answer", "expected")
ENOUGH_QUESTIONS = 30  # with fewer, all can be right although one answer in ten is wrong

_MOST_NAMED = 12
_NOTHING = "(nothing)"
_DIVERGED = 1.1  # the last held-out loss, over the first
_DIVERGENCE = "Training diverged: it ended worse than it began. Try a lower --rate, or more data."
_WHY_KEPT = {
    "no better": "the result did no better on its held-out rows",
    "harms a class": "the result harms {}",
    "too few rows": "it has too few rows to check the result on",
}


def kept_step(record: Record) -> Iterator[str]:
    """Which step's adapter was kept, and how the last one did."""
    by_step = {each.get("step"): each for each in record.get("validations") or ()}
    if (best := by_step.get(record.get("best_step"))) is None:
        return
    first, last = record["validations"][0], record["validations"][-1]
    step = "round" if "clients" in record else "step"
    if best is last and best["step"]:
        yield f"The adapter is that of the last {step}, {best['step']:,}."
    elif best["step"]:
        yield f"The adapter is that of {step} {best['step']:,}, with {_score(best)}."
    else:
        yield f"No {step} did better than the start, with {_score(best)}, so the adapter is as it began."
    if best is not last:
        yield f"The last {step}, {last['step']:,}, had {_score(last)}."
    if record.get("stopped_early"):
        yield f"Training stopped early, since {_why_stopped(last)}."
    if harmed := record.get("harmed_classes"):
        yield f"A {step} that scored higher was passed over, since it harms {', '.join(harmed)}."
    if _diverged(first, last):
        yield _DIVERGENCE


def few_questions(record: Record) -> Iterator[str]:
    if 0 < (count := record.get("questions") or 0) < ENOUGH_QUESTIONS:
        yield (
            f"With only {count} held-out question{'s' * (count > 1)}, the share of right answers is a rough "
            f"guess. For a surer one, give --val a file of {ENOUGH_QUESTIONS} pairs or more."
        )


def right_text(share: float, questions: int) -> str:
    return f"{round(share * questions):,} of {questions:,} ({share:.1%})"


def answer_tables(record: Record) -> Iterator[tuple[str, tuple[str, ...], list[list[str]]]]:
    """Each has a title, headings and rows: answers before and after, and those that are wrong in the end."""
    before, after = (record.get(f"answers_{when}") or () for when in ("before", "after"))
    if rows := [
        [old["question"], old["answer"] or _NOTHING, new["answer"] or _NOTHING, _verdict(new)]
        for old, new in zip(before, after, strict=False)
    ]:
        yield (
            "Answers to questions that it did not train on",
            ("Question", "Before", "After", "Verdict"),
            rows,
        )
    if wrong := record.get("wrong_answers"):
        share = record.get("exact_match_after", record.get("exact_match"))
        count = round((1 - share) * record["questions"])
        title = "Wrong answers" if len(wrong) == count else f"{len(wrong)} of the {count:,} wrong answers"
        rows = [[each[key] or _NOTHING for key in ANSWER_KEYS] for each in wrong]
        yield title, ("Question", "Its answer", "Right answer"), rows


def dropped_tuning(record: Record, shown: Callable[[str], str]) -> Iterator[str]:
    """Of the clients that tuned alone."""
    dropped = [
        each for each in record.get("clients") or () if each.get("share_kept", each.get("kept", 1)) < 1
    ]
    for client in dropped[:_MOST_NAMED]:
        last = {key: client.get(f"{key}_last") for key in ("loss", "accuracy")}
        ended = f"ended with {_score(last)}" if last["loss"] is not None else "did no better"
        harm = f", and harms {', '.join(client['harmed_classes'])}" if client.get("harmed_classes") else ""
        state = f"has {client['share_kept']:.0%} of its tuning" if client["kept"] else "is as it began"
        yield f"The adapter of {shown(client['name'])} {state}. The whole tuning {ended}{harm}."
        if last["loss"] is not None and _diverged({key: client[f"{key}_before"] for key in last}, last):
            yield _DIVERGENCE
    if len(dropped) > _MOST_NAMED:
        yield f"Tuning was dropped, in whole or in part, for {len(dropped) - _MOST_NAMED:,} more."


def hand_over(record: Record, shown: Callable[[str], str]) -> Iterator[str]:
    """What became of each deployed board."""
    for client in record.get("clients") or ():
        board, outcome = f"Board {shown(client['name'])}", client.get("outcome")
        if outcome == "adopted":
            yield f"{board} tunes on from the result. What it had is in {client['earlier']}."
        elif outcome == "absent":
            yield f"{board} did not answer at the end. `espflock pull` shows what it runs."
        elif outcome:
            reason = _WHY_KEPT[outcome].format(", ".join(client["harmed_classes"]))
            yield f"{board} keeps its own adapter: {reason}."


def unchecked(record: Record, shown: Callable[[str], str]) -> Iterator[str]:
    """The classes without held-out rows: for all, and for each client with an adapter of its own."""
    if for_all := record.get("unchecked_classes", []):
        yield f"Not checked, for lack of rows to test on: {', '.join(for_all)}."
    for client in record.get("clients") or ():
        own = [label for label in client.get("unchecked_classes", ()) if label not in for_all]
        if own and ("kept" in client or "outcome" in client):
            yield f"Not checked for {shown(client['name'])}: {', '.join(own)}."


def _verdict(answer: Record) -> str:
    return "right" if answer["right"] else "wrong"


def _why_stopped(last: Record) -> str:
    if last.get("exact_match") is None:
        return "the held-out loss no longer fell"
    return "all held-out answers were right" if last["exact_match"] == 1 else "the answers no longer improved"


def _share_right(figures: Record) -> float | None:
    share: float | None = figures.get("exact_match", figures.get("accuracy"))
    return share


def _diverged(first: Record, last: Record) -> bool:
    no_more_right = (_share_right(last) or 0) <= (_share_right(first) or 0)
    return bool(last["loss"] > _DIVERGED * first["loss"] and no_more_right)


def _score(figures: Record) -> str:
    loss = f"a held-out loss of {figures['loss']:.2f}"
    return loss if (share := _share_right(figures)) is None else f"{share:.1%} right and {loss}"
