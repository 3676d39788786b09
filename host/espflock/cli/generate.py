"""`espflock generate`."""

from typing import Any

import click

from espflock import defaults
from espflock.cli import options
from espflock.cli.output import SOURCES, print_json, say


@click.command()
@click.argument("model")
@click.argument("prompt", nargs=-1)
@options.where()
@click.option("--tokens", default=defaults.GENERATED_TOKENS, help="The most to write.")
@click.option("--temperature", default=defaults.TEMPERATURE, help="0 always takes the most likely token.")
@click.option("--context", type=int, help="Tokens that the boards keep.  [default: the prompt plus --tokens]")
@options.stack(options.adapter, options.seed, options.tokenizer, options.as_json)
def generate(as_json: bool, **settings: Any) -> None:
    """Continue each PROMPT with MODEL. Several run side by side."""
    from espflock import api
    from espflock.cli.display import display

    with display(stream_text=not as_json) as observer:
        result = api.generate(observer=observer, **settings)
    if as_json:
        print_json(result)
    else:
        streams = result["streams"]
        say("\n\n".join(stream["text"] for stream in streams) if len(streams) > 1 else "")
        count = sum(len(stream["tokens"]) for stream in streams)
        rate = f"{count} tokens at {result['tokens_per_s']:.0f} a second"
        observer.note(f"{rate}, {SOURCES[result['source']]}.")
