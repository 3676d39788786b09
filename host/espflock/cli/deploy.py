"""`espflock deploy` and `espflock pull`."""

from typing import Any

import click

from espflock.cli import api, options, output, root
from espflock.cli.flash import show_each_board
from espflock.devices.deployment import CLASSIFIER

_folder = click.option(
    "--output", "-o", default="learned", metavar="FOLDER", help="Where to save the boards' adapters."
)
_ROWS = {
    "carried": "{} rows carry over from an earlier model.",
    "not_carried": "{} rows stay with models for another task, and return with them.",
    "set_aside": "{} rows are set aside. Deploying the saved adapter, with its model, brings them back.",
}
_FIRST_LINES = """Use it from your own main.py (`mpremote cp main.py :`):
  from flock.sensor import Model
  model = Model()
  label, confidence = model.predict(sample)"""
_ANSWERING = """Ask from its main.py (`mpremote connect PORT cp main.py :`):
  from flock.writer import Model
  model = Model()
  answer, confidence = model.answer(question)
The answer is None where the confidence is below {:g}."""
_LEADING = """Write from its main.py (`mpremote connect PORT cp main.py :`):
  from flock.writer import Model
  for piece in Model().generate("Once upon a time"):
      print(piece, end="")"""


@root.command()
@click.argument("model", required=False)
@options.adapter
@click.option("--bare", is_flag=True, help="Go back to the model alone, with no adapter and no rows.")
@options.option("--context", int, "A language model's context.", "the most that fits, up to 128")
@options.stack(options.bits, options.tokenizer)
@options.ports
@options.only
@click.option("--sim", metavar="BOARDS", help="Try it on virtual boards, which end with the command.")
@_folder
@click.option("--yes", "-y", is_flag=True, help="Agree to replace files, and models of other tasks.")
def deploy(
    as_json: bool, ports: tuple[str, ...], only: tuple[str, ...], sim: str | None, **settings: Any
) -> None:
    """Leave MODEL on boards, for use without a PC: a classifier on each, a language model among them.

    MODEL may be a run or an adapter, and may be left out with --adapter.

    main.py and boot.py stay as they are. The boards switch together, once each has all its files. Their
    adapter is first saved on the PC, and stays unless you give --adapter. A retrained classifier takes over
    the rows. An adapter that a board had before also takes its rows back to that time.

    To give a deployed language model another adapter, its lead's port is enough.
    """
    where = api.Where(sim, ports, only=only)
    show_each_board(api.deploy, settings | {"where": where}, as_json, _print_deployed)


def _print_deployed(result: dict[str, Any]) -> None:
    _print_boards(result)
    done = [board for board in result["boards"] if board["status"] == "deployed"]
    if "lead" in result:
        _print_plan(result, is_whole=len(done) == len(result["boards"]))
    elif done:
        output.say(f"A sample holds, in this order: {', '.join(result['inputs'])}")
        output.say(f"Labels: {', '.join(result['labels'])}")
        if not all(board["own_main"] for board in done):
            output.say(_FIRST_LINES)
        output.say("Other commands now leave such a board alone. `espflock flash --port PORT` takes it back.")


@root.command()
@options.ports
@options.only
@_folder
def pull(as_json: bool, ports: tuple[str, ...], only: tuple[str, ...], **settings: Any) -> None:
    """Save the adapters that deployed boards have learned. Their rows stay on them."""
    show_each_board(api.pull, settings | {"where": api.Where(ports=ports, only=only)}, as_json, _print_pulled)


def _print_pulled(result: dict[str, Any]) -> None:
    _print_boards(result)
    if any(board["adapter"] and board["rows"] for board in result["boards"]):
        output.say("To measure one: espflock eval MODEL TABLE --adapter FILE --reference")


def _print_boards(result: dict[str, Any]) -> None:
    boards = [board for board in result["boards"] if not board["error"]]
    rows = [
        (
            board["port"],
            output.board_text(board),
            board.get("holds") or ("" if board["rows"] is None else sum(board["rows"].values())),
            board["status"],
        )
        for board in boards
    ]
    if rows:
        output.print_table(("Port", "Board", "Stages" if "lead" in result else ">Rows", "Status"), rows)
    for board in result["boards"]:
        name = output.board_text(board)
        if board["adapter"]:
            output.say(f"Saved the adapter that {name} had for {board['adapter_of']}: {board['adapter']}")
        elif board["status"] == "pulled" and board["deployed"]["kind"] == CLASSIFIER:
            output.say(f"Board {name} has learned nothing yet.")
        output.say_all(f"Saved: {path}" for path in board["copies"])
        for key, sentence in _ROWS.items():
            if board[key] and board["status"] == "deployed":
                output.say(f"Board {name}: {sentence.format(board[key])}")
    output.say_all(output.deployment_lines(boards))


def _print_plan(result: dict[str, Any], is_whole: bool) -> None:
    if not is_whole:
        output.say("The update did not happen. The boards keep what they had.")
        return
    plan = result["plan"]
    rate, context = plan["estimate"]["tokens_per_s"], plan["workload"]["context"]
    output.say(f"The context is {context} tokens. Estimate for real boards: {rate:.0f} tokens/s.")
    if result["spare"]:
        output.say(f"Not needed: {', '.join(result['spare'])}")
    name = result["boards"][0]["name"]
    lead = f"Board {name}" if name else f"The board on {result['lead']}"
    use = _ANSWERING.format(result["threshold"]) if "threshold" in result else _LEADING
    output.say(f"{lead} leads. {use}")
