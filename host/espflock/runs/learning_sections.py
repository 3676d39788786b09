"""A report's sections on what was learned. A section that yields nothing is left out."""

from collections.abc import Iterable, Iterator

from espflock.runs import conclusions
from espflock.runs.blocks import Block, Chart, Facts, Figure, Figures, Line, Note, Passages, Table, points
from espflock.runs.history import History, setting_text

_SMALL_CHARTS = {"rate": "Learning rate, less for a short window", "gradient_norm": "Gradient norm"}
_ENDINGS = {
    "failed": "The run failed.",
    "interrupted": "The run was interrupted.",
    "unfinished": "The run is still going, or was stopped with no time to say so.",
}


def ending(history: History) -> Iterator[Block]:
    record = history.record
    if how := _ENDINGS.get(record.get("status", "")):
        yield Note(
            f"{how} This page shows how far it came.\n{record.get('error') or ''}".strip(), warning=True
        )


def notes(sentences: Iterable[str], warning: bool = False) -> Iterator[Block]:
    if text := "\n".join(sentences):
        yield Note(text, warning)


def right_answers(history: History) -> Iterator[Figure]:
    record = history.record
    for when in ("before", "after"):
        if (share := record.get(f"exact_match_{when}")) is not None:
            count = record["questions"]
            yield Figure(f"Answers {when}", f"{share:.1%}", f"{round(share * count):,} of {count:,} right")


def summary(history: History) -> Iterator[Block]:
    record = history.record
    yield from ending(history)
    before, after = record.get("loss_before"), record.get("loss_after")
    figures = [*right_answers(history)]
    if before is not None:
        figures.append(Figure("Loss before", f"{before:.3f}", "nats a held-out token"))
    if after is not None:
        remark = "nats a held-out token" if before is None else f"a change of {after - before:+.3f}"
        figures.append(Figure("Loss after", f"{after:.3f}", remark))
    if tokens := record.get("tokens_trained") or history.last("tokens"):
        steps = history.last("step")
        note = f"in {steps:,.0f} step{'s' * (steps != 1)}" if steps else ""
        figures.append(Figure("Tokens trained", f"{tokens:,.0f}", note))
    if boards := len((record.get("plan") or {}).get("shards", ())):
        figures.append(Figure("Boards", str(boards), f"recoveries: {record.get('recoveries', 0)}"))
    if figures:
        yield Figures(figures)


def answers(history: History) -> Iterator[Block]:
    record = history.record
    if compared := conclusions.answers_compared(record):
        yield Table(("Question", "Before", "After", "Verdict"), compared, conclusions.COMPARED_TITLE)
    title, wrong = conclusions.wrong_answers(record)
    if wrong:
        yield Table(conclusions.WRONG_HEADINGS, wrong, title)
    checks = record.get("validations") or ()
    if curve := points(*([each.get(key) for each in checks] for key in ("tokens", "exact_match"))):
        line = Line("Held out", [(x, 100 * y) for x, y in curve], colour=1, style="dotted")
        kept = [
            (each["tokens"], "Adapter kept") for each in checks if each["step"] == record.get("best_step")
        ]
        yield Chart("Right answers, in percent", "Tokens trained", [line], kept, includes=[0, 100])
    yield from notes(conclusions.few_questions(record), warning=True)


def loss(history: History) -> Iterator[Block]:
    record = history.record
    steps, tokens = history.column("step"), history.column("tokens")
    curves = {key: points(tokens, history.column(key)) for key in ("loss", "smoothed_loss", *_SMALL_CHARTS)}
    lines = [
        Line("Training", curves["loss"], style="faint"),
        Line("Training, smoothed", curves["smoothed_loss"]),
        _held_out(history),
    ]
    if not any(line.points for line in lines):
        return
    best = record.get("best_step")
    moments = [(sitting.get("step"), "Resumed") for sitting in record.get("resumed") or ()]
    marks = [
        (at, name)
        for step, name in (*moments, (best, "Adapter kept"))
        for at in ([0] if step == 0 else tokens[(steps == step) & (tokens >= 0)].tolist())
    ]
    yield Chart("Nats a token", "Tokens trained", [line for line in lines if line.points], marks)
    yield from notes(conclusions.kept_step(record), warning=best == 0)
    for key, title in _SMALL_CHARTS.items():
        if curves[key]:
            line = Line(title, curves[key], colour=2)
            yield Chart(title, "Tokens trained", [line], includes=[0], small=True)


def _held_out(history: History) -> Line:
    record = history.record
    if validations := record.get("validations"):
        tokens, losses = ([each.get(key) for each in validations] for key in ("tokens", "loss"))
    else:
        tokens, losses = [0, history.last("tokens")], [record.get("loss_before"), record.get("loss_after")]
    return Line("Held out", points(tokens, losses), colour=1, style="dotted" if validations else "scattered")


def samples(history: History) -> Iterator[Block]:
    texts = {when.title(): history.record.get(f"text_{when}") for when in ("before", "after")}
    written = {when: text for when, text in texts.items() if text is not None}
    prompt = history.settings.get("prompt")
    if written and (prompt or "answers_before" not in history.record):
        if prompt:
            yield Facts({"Prompt": prompt})
        yield Passages(written)


def settings(history: History) -> Iterator[Block]:
    shown = history.settings | {"adapter_sha256": history.record.get("adapter_sha256")}
    if facts := {key: text for key, value in shown.items() if (text := setting_text(value))}:
        yield Facts(facts)
