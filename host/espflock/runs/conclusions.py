"""What a run's figures mean, in sentences for the terminal and the report. Any key may be missing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]

COMPARED_TITLE = "Answers to questions that it did not train on"
WRONG_HEADINGS = ("Question", "Its answer", "Right answer")
ENOUGH_QUESTIONS = 30  # with fewer, all can be right although one answer in ten is wrong

_MOST_NAMED = 12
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


def answers_compared(record: Record) -> list[tuple[str, str, str, str]]:
    """Some questions, each with its answers before and after training, and the verdict on the second."""
    before, after = (record.get(f"answers_{when}") or () for when in ("before", "after"))
    return [
        (*answer_texts(old)[:2], answer_texts(new)[1], "right" if new["right"] else "wrong")
        for old, new in zip(before, after, strict=False)
    ]


def wrong_answers(record: Record) -> tuple[str, list[tuple[str, str, str]]]:
    """Of a run or of `eval`: a title, and the rows under WRONG_HEADINGS."""
    if not (rows := [*map(answer_texts, record.get("wrong_answers") or ())]):
        return "", []
    count = round((1 - record.get("exact_match_after", record.get("exact_match"))) * record["questions"])
    return "Wrong answers" if len(rows) == count else f"{len(rows)} of the {count:,} wrong answers", rows


def answer_texts(answer: Record) -> tuple[str, str, str]:
    return answer["question"], answer["answer"] or "(nothing)", answer["expected"]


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
