"""`espflock eval`."""

from typing import Any

import click

from espflock.cli import options, train_rounds
from espflock.cli.output import print_json, say


@click.command("eval")
@click.argument("model")
@click.argument("data")
@options.where(splits=True)
@options.stack(options.adapter, options.context, options.tokenizer, options.as_json)
def evaluate(as_json: bool, **settings: Any) -> None:
    """Measure MODEL on the text or the table in DATA, beside the float model."""
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.evaluate(observer=observer, **settings)
    if as_json:
        print_json(result)
        return
    if "accuracy" in result:
        train_rounds.print_classes(result)
        say(f"Over {result['rows']:,} rows:")
        say(f"  {result['accuracy']:.1%} right in integers (source: {result['source']})")
        say(f"  {result['float_accuracy']:.1%} right in float, on the PC")
        if result["accuracy_before"] is not None:
            say(f"  {result['accuracy_before']:.1%} right in integers before, without the adapter")
        say(f"The answers in integers and in float agree {result['top1_agreement']:.1%} of the time.")
        return
    say(f"Loss over {result['tokens']:,} tokens, in nats a token:")
    say(f"  {result['loss']:.4f} in integers (source: {result['source']})")
    say(f"  {result['float_loss']:.4f} in float, on the PC")
    say(f"Perplexity is {result['perplexity_ratio']:.4f} times the float model's.")
    say(f"Their top tokens agree {result['top1_agreement']:.1%} of the time.")
