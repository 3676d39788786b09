"""`espflock export`."""

from typing import Any

import click

from espflock.cli import options, output


@click.command()
@click.argument("model", required=False)
@click.option(
    "--format",
    required=True,
    type=click.Choice(["peft", "llama2c"]),
    help="A folder for Hugging Face's PEFT, or one merged model for llama2.c.",
)
@click.option("-o", "--output", required=True, metavar="PATH", help="The folder or the .bin file to write.")
@click.option("--force", is_flag=True, help="Replace files of the same names.")
@options.stack(options.adapter, options.tokenizer, options.as_json)
def export(as_json: bool, **settings: Any) -> None:
    """Write MODEL's adapter, or MODEL merged with it, for other programs.

    MODEL may be a run or an adapter, and may be left out with --adapter.
    """
    from espflock import api
    from espflock.units import command_text

    result = api.export(**settings)
    if as_json:
        output.print_json(result)
        return
    path = result["path"]
    if result["format"] == "peft":
        output.say(f"Wrote the adapter and its tokenizer to {path}. To load them in Python:\n")
        output.say("    import peft, transformers")
        output.say(f"    model = peft.AutoPeftModelForCausalLM.from_pretrained({path!r})")
        output.say(f"    tokenizer = transformers.AutoTokenizer.from_pretrained({path!r})")
        output.say(f"\nPEFT takes the base model from {result['base']}.")
    else:
        output.say(f"Wrote {path} and {result['tokenizer']}.")
        output.say("llama2.c's `run` takes the model first, and the tokenizer after -z. To try it here:\n")
        output.say(f"    {command_text('generate', path, '--reference')}")
    output.say_all(result["notes"])
