"""`espflock chat`."""

import io
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from espflock import defaults
from espflock.cli import api, inference, options, root
from espflock.cli.output import SOURCES, print_json, say
from espflock.errors import UserError

if TYPE_CHECKING:
    from espflock.cli.display import Display
    from espflock.tasks.chat import Chat

_NEW = "/new"
_OF_A_TURN = ("answer", "prompt_tokens", "tokens", "ended_by", "tokens_per_s")
_ENDINGS = {
    "length": "The answer was cut off at the end of --tokens or --context.",
    "interrupt": "Interrupted.",
}


@root.command()
@click.argument("model", required=False)
@click.argument("message", nargs=-1)
@options.where(splits=True)
@click.option(
    "--mode",
    type=click.Choice(("auto", *defaults.GENERATING_MODES)),
    default="auto",
    help="How boards share the work.",
)
@options.option("--system", "TEXT", "The system message, which comes before the first turn.")
@click.option("--tokens", default=defaults.CHAT_TOKENS, help="The most tokens in one answer.")
@options.option(
    "--context",
    int,
    "Tokens of the conversation that the boards keep.",
    f"{defaults.CHAT_CONTEXT}, or {defaults.PLAIN_CHAT_CONTEXT} with no chat template",
)
@options.stack(inference.sampling, options.adapter, options.seed, options.bits, options.tokenizer)
def chat(as_json: bool, message: tuple[str, ...], **settings: Any) -> None:
    """Hold a conversation with MODEL.

    It answers each MESSAGE in turn, or else each line that you type or pipe in.
    MODEL may be a run or an adapter.
    """
    from espflock.cli.display import display

    settings["model"], message = options.model_first(settings["model"], message, settings["adapter"])
    is_typed = not message and bool(sys.stdin) and sys.stdin.isatty()
    turns: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    with display(stream_text=not as_json) as observer, api.chat(observer=observer, **settings) as talk:
        observer.live.stop()
        if is_typed:
            observer.note(f"Type a message, and press Enter. {_NEW} starts over, and Ctrl-D ends.")
            observer.note("Ctrl-C stops an answer.")
        for line in filter(str.strip, message or (inference.typed_lines() if is_typed else _piped())):
            if line.strip() == _NEW:
                talk.turns.clear()
                observer.note("The model has forgotten the conversation.")
            elif result := _answer(talk, line, observer, is_typed):
                last = result
                turns.append({"message": line} | {key: result[key] for key in _OF_A_TURN})
                if not as_json:
                    _close_turn(result, observer)
    if as_json:
        print_json({"turns": turns} | {key: last[key] for key in last if key not in (*_OF_A_TURN, "text")})


def _piped() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that other bytes are refused as a message, by name
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    return (part for line in sys.stdin or () for part in line.splitlines())


def _answer(talk: "Chat", message: str, observer: "Display", is_typed: bool) -> dict[str, Any] | None:
    """A person goes on after a refusal or Ctrl-C, whereas a script ends."""
    if not is_typed:
        return talk.say(message)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)  # so a second one ends the command
        talk.interrupt()

    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        with observer.waiting("Reading"):
            return talk.say(message)
    except UserError as error:
        observer.note(str(error))
        return None
    finally:
        signal.signal(signal.SIGINT, usual)


def _close_turn(result: dict[str, Any], observer: "Display") -> None:
    say()
    rate = f"{result['tokens_per_s']:.{0 if result['tokens_per_s'] >= 10 else 2}f}"
    figures = f"{len(result['tokens'])} tokens at {rate} a second, {SOURCES[result['source']]}."
    observer.note(f"{_ENDINGS.get(result['ended_by'], '')} {figures}".lstrip())
