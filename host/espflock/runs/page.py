"""A run as one HTML page, which loads nothing and runs no script."""

import re
from collections.abc import Callable, Iterable

import jinja2

from espflock.runs import cluster_sections, learning_sections, round_sections
from espflock.runs.blocks import Block
from espflock.runs.history import History, last_part

_Sections = dict[str, Callable[[History], Iterable[Block]]]

_OF_STEPS: _Sections = {
    "": learning_sections.summary,
    "Answers": learning_sections.answers,
    "Loss": learning_sections.loss,
}
_OF_ROUNDS: _Sections = {
    "": round_sections.summary,
    "By round": round_sections.by_round,
    "By class": round_sections.by_class,
    "By board": round_sections.by_board,
}
_SECTIONS: _Sections = {
    "Samples": learning_sections.samples,
    "Speed": cluster_sections.speed,
    "Scaling": cluster_sections.scaling,
    "Split": cluster_sections.split,
    "Busy time": cluster_sections.busy_time,
    "Link traffic": cluster_sections.links,
    "Recoveries": cluster_sections.recoveries,
    "Settings": learning_sections.settings,
}
# Controls other than a line end or a tab, those that turn the direction of text, and surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def is_ours(start: bytes) -> bool:
    return " · espflock</title>\n<style>".encode() in start and b"Content-Security-Policy" in start


def render(history: History) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("espflock.runs"),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__.lower()
    with history.reading():
        record, settings = history.record, history.settings
        model, data = (last_part(settings.get(key) or "") for key in ("model", "data"))
        sections = (_OF_ROUNDS if history.mode.in_rounds else _OF_STEPS) | _SECTIONS
        return environment.get_template("page.html").render(
            title=f"{model} on {data}" if data else f"{settings.get('command', 'Run')}: {model}",
            name=history.name,
            started=record.get("started", "")[:16].replace("T", " "),
            status=record.get("status", ""),
            source=record.get("source") and cluster_sections.source_text(record["source"]),
            sections={title: blocks for title, make in sections.items() if (blocks := list(make(history)))},
        )


def _visible(value: object) -> object:
    """A character that would act, or that UTF-8 cannot hold, is shown as its escape. Markup is a subclass."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], value) if type(value) is str else value
