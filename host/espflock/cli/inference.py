"""`espflock generate` and `espflock eval`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from espflock import defaults
from espflock.cli import api, options, root
from espflock.cli.output import SOURCES, brief, print_json, print_table, say, show
from espflock.cli.train_results import print_answers, print_classes
from espflock.errors import UserError
from espflock.progress import Observer
from espflock.runs.conclusions import right_text
from espflock.units import rate_text

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def _unescaped(_context: click.Context, _option: click.Parameter, strings: tuple[str, ...]) -> list[str]:
    """A line end is hard to type in a shell."""
    return [re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], string) for string in strings]


sampling = options.stack(
    options.option(
        "--temperature",
        float,
        "0 always takes the most likely token.",
        f"{defaults.TEMPERATURE}, and 0 for answers",
    ),
    click.option("--top-k", default=0, help="Draw from only so many of the likeliest tokens; 0 for all."),
    click.option("--top-p", default=1.0, help="Draw from only the likeliest tokens that make up this share."),
    click.option(
        "--repetition-penalty", default=1.0, help="Above 1, the text's own tokens become less likely."
    ),
    options.option(
        "--stop",
        "TEXT",
        r"End before this text, in which \n is a line end; repeatable.",
        multiple=True,
        callback=_unescaped,
    ),
)


@root.command()
@click.argument("model", required=False)
@click.argument("prompt", nargs=-1)
@options.where(splits=True)
@options.mode("auto")
@click.option("--tokens", default=defaults.GENERATED_TOKENS, help="The most tokens to write.")
@sampling
@click.option("--interactive", "-i", is_flag=True, help="Keep the model loaded, and read a prompt a line.")
@click.option("--context", type=int, help="Tokens that the boards keep.  [default: the prompt plus --tokens]")
@options.stack(options.adapter, options.seed, options.bits, options.tokenizer)
def generate(as_json: bool, interactive: bool, prompt: tuple[str, ...], **settings: Any) -> None:
    """Continue each PROMPT with MODEL. Several run side by side.

    MODEL may be a run or an adapter. One that was trained on pairs takes each PROMPT as a question.
    """
    from espflock.cli.display import display

    settings["model"], prompt = options.model_first(settings["model"], prompt, settings["adapter"])
    if interactive and (as_json or prompt):
        raise click.UsageError("--interactive reads its prompts from you. Leave out PROMPT and --json.")
    with display(stream_text=not as_json) as observer:
        if interactive:
            with api.writer(observer=observer, **settings) as writer:
                observer.live.stop()
                what = "a question" if writer.template else "the start of a text"
                observer.note(f"Type {what}, and press Enter. Ctrl-D or Ctrl-C ends.")
                for line in filter(str.strip, typed_lines()) if writer.template else typed_lines():
                    try:
                        _print_texts(writer.write(line), observer)
                    except UserError as error:
                        observer.note(str(error))
            return
        result = api.generate(prompt=prompt, observer=observer, **settings)
    if as_json:
        print_json(result)
    else:
        _print_texts(result, observer, bool(prompt))


def typed_lines() -> Iterator[str]:
    """Until Ctrl-D or Ctrl-C."""
    can_edit = sys.stdout.isatty()  # `input` writes its prompt there
    if sys.platform != "win32" and can_edit:  # Windows edits lines without it
        with contextlib.suppress(ImportError):  # some builds of Python lack it
            import readline  # noqa: F401
    while True:
        try:
            click.echo("" if can_edit else "> ", nl=False, err=True)
            line = input("> " if can_edit else "")
        except (EOFError, KeyboardInterrupt):
            click.echo(err=True)
            return
        yield from line.splitlines() or [""]  # a piped file may have another system's line ends


def _print_texts(result: dict[str, Any], observer: Observer, asked: bool = True) -> None:
    streams = result["streams"]
    say("\n\n".join(stream.get("answer", stream["text"]) for stream in streams) if len(streams) > 1 else "")
    if "answer" in result and not asked:
        observer.note(
            "This adapter answers questions. Give one as PROMPT, or type several with --interactive."
        )
    if "expert" in result:
        observer.note(f"Written by: {', '.join(stream['expert'] for stream in streams)}.")
    count = sum(len(stream["tokens"]) for stream in streams)
    rate = rate_text(result["tokens_per_s"], 0)
    observer.note(f"{count} tokens at {rate} a second, {SOURCES[result['source']]}.")


@root.command()
@click.argument("model", required=False)
@click.argument("question", nargs=-1)
@click.option("--file", metavar="FILE", help="Further questions, one a line.")
@click.option("--choice", metavar="ANSWER", multiple=True, help="Allow only such answers; repeatable.")
@click.option("--trained-words", is_flag=True, help="Allow only the words of the training answers.")
@options.option("--threshold", float, "An answer with less confidence is unsure.", "the adapter's own")
@options.option("--context", int, "The context that the boards will have.", "128")
@options.stack(options.adapter, options.bits, options.tokenizer)
def answer(as_json: bool, question: tuple[str, ...], choice: tuple[str, ...], **settings: Any) -> None:
    """Show, on the PC, how deployed boards would answer each QUESTION, and how sure they would be.

    MODEL is a run or an adapter that was trained on pairs.
    """
    settings["model"], question = options.model_first(settings["model"], question, settings["adapter"])
    show(api.answer, settings | {"questions": question, "choices": choice or None}, as_json, _print_answers)


def _print_answers(result: dict[str, Any]) -> None:
    answers = result["answers"]
    shown = ("(unsure)" if each["answer"] is None else each["answer"] for each in answers)
    rows = [
        (brief(each["question"]), text, f"{each['confidence']:.2f}")
        for each, text in zip(answers, shown, strict=True)
    ]
    print_table(("Question", "Answer", ">Confidence"), rows)
    unsure = sum(each["answer"] is None for each in answers)
    say(f"{unsure} of {len(answers)} unsure, below {result['threshold']:g} (source: {result['source']})")


@root.command("eval")
@click.argument("model", metavar="[MODEL]")
@click.argument("data", required=False, metavar="DATA")
@options.where(splits=True)
@options.stack(options.adapter, options.context_of_data, options.columns, options.bits, options.tokenizer)
def evaluate(as_json: bool, **settings: Any) -> None:
    """Measure MODEL on the text or the table in DATA, beside the float model.

    MODEL may be a run or an adapter, and may be left out with --adapter.
    """
    if settings["data"] is None:
        settings["model"], data = options.model_first(settings["model"], (), settings["adapter"])
        if not data:
            raise click.UsageError("Give MODEL and DATA.")
        settings["data"] = data[0]
    show(api.evaluate, settings, as_json, _print_quality)


def _print_quality(result: dict[str, Any]) -> None:
    if "accuracy" in result:
        print_classes(result)
        say(f"Over {result['rows']:,} rows:")
        say(f"  {result['accuracy']:.1%} right in integers (source: {result['source']})")
        say(f"  {result['float_accuracy']:.1%} right in float, on the PC")
        if result["accuracy_before"] is not None:
            say(f"  {result['accuracy_before']:.1%} right in integers before, without the adapter")
        say(f"The answers in integers and in float agree {result['top1_agreement']:.1%} of the time.")
        return
    if "exact_match" in result:
        print_answers(result)
        right = right_text(result["exact_match"], result["questions"])
        say(f"Right answers: {right} (source: {result['source']})")
    say(f"Loss over {result['tokens']:,} tokens, in nats a token:")
    narrow = f", with {result['bits']}-bit weights" * (result["bits"] < defaults.INT8)
    say(f"  {result['loss']:.4f} in integers{narrow} (source: {result['source']})")
    say(f"  {result['float_loss']:.4f} in float, on the PC")
    say(f"Perplexity is {result['perplexity_ratio']:.4f} times the float model's.")
    say(f"Their top tokens agree {result['top1_agreement']:.1%} of the time.")
