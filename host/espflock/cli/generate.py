"""`espflock generate`."""

from typing import Any

import click

from espflock import defaults
from espflock.cli import options
from espflock.cli.output import SOURCES, print_json, say


@click.command()
@click.argument("model")
@click.argument("prompt", default="")
@options.where()
@click.option("--tokens", default=defaults.GENERATED_TOKENS, help="The most to write.")
@click.option("--temperature", default=defaults.TEMPERATURE, help="0 always takes the most likely token.")
@click.option("--context", type=int, help="Tokens that the boards keep.  [default: the prompt plus --tokens]")
@options.stack(options.adapter, options.seed, options.tokenizer, options.as_json)
def generate(as_json: bool, **settings: Any) -> None:
    """Continue PROMPT with MODEL."""
    from espflock import api
    from espflock.cli.display import display

    with display(stream_text=not as_json) as observer:
        result = api.generate(observer=observer, **settings)
    if as_json:
        print_json(result)
    else:
        say()
        rate = f"{len(result['tokens'])} tokens at {result['tokens_per_s']:.0f} a second"
        observer.note(f"{rate}, {SOURCES[result['source']]}.")
