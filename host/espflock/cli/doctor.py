"""`espflock doctor`."""

from typing import Any

import click

from espflock.cli import options, output
from espflock.units import size_text

_SOURCES = {
    "hardware": "The figures from hardware were measured on the boards.",
    "virtual": "Virtual boards show this PC's speed, not a chip's. No plan uses their times.",
}


@click.command()
@options.where()
@click.option(
    "--power", type=float, metavar="DBM", help="Set the boards' highest transmit power, from 2 to 20 (full)."
)
@options.as_json
def doctor(as_json: bool, **settings: Any) -> None:
    """Check the ports, the boards and their links. Exits with 1 if it finds a fault.

    The output holds no key. Send it with any report of a problem.
    """
    from espflock import api
    from espflock.cli.display import display

    with display() as observer:
        result = api.doctor(observer=observer, **settings)
    if as_json:
        output.print_json(result)
    else:
        _print(result)
    if not result["ok"]:
        click.get_current_context().exit(1)


def _print(result: dict[str, Any]) -> None:
    output.say("espflock {espflock}, firmware {firmware}, Python {python}, {system}".format(**result["pc"]))
    names = {board["mac"]: board["name"] for board in result["boards"]}
    for board in result["boards"]:
        output.say("\n" + "\n".join(_board_lines(board)))
    if result["links"]:
        rows = (
            (
                names[link["from"]],
                names[link["to"]],
                f"{link['sent'] - link['arrived']} of {link['sent']}",
                "none" if link["round_trip_ms"] is None else f"{link['round_trip_ms']:.1f} ms",
                link["source"],
            )
            for link in result["links"]
        )
        output.say()
        output.print_table(output.table(("From", "To", ">Frames lost", ">Round trip", "Source"), rows))
    output.say()
    for source in sorted({board["source"] for board in result["boards"]}):
        output.say(_SOURCES[source])
    if result["stored"]:
        output.say("Plans now use them.")
    for finding in result["findings"]:
        subject = names.get(finding["subject"], finding["subject"])
        output.say(f"{finding['level'].upper()} {subject}: {finding['problem']}")
        output.say(f"  Cure: {finding['cure']}")
    faults = sum(finding["level"] == "fault" for finding in result["findings"])
    output.say(f"{faults or 'No'} fault{'s' * (faults != 1)} found.")


def _board_lines(board: dict[str, Any]) -> list[str]:
    kernels = f"WRONG: {', '.join(board['failed_kernels'])}" if board["failed_kernels"] else "pass"
    if board["macs_per_s"]:
        kernels += f"; {board['macs_per_s'] / 1e6:.1f} M multiply-accumulates a second"
    if board["slowness"]:
        kernels += f", {board['slowness']:.2f} times the estimated time"
    link = board["link"] + (f" at {board['power_dbm']:g} dBm" if board["power_dbm"] else "")
    capacity, estimated = size_text(board["capacity"]), size_text(board["estimated_capacity"])
    place = f"{'through' if board['relayed'] else 'on'} {board['port']}"
    title = board["mac"] if board["name"] == board["mac"] else f"{board['name']} ({board['mac']})"
    return [
        f"Board {title}: {board['profile']} {place} ({board['source']})",
        f"  Versions  MicroPython {board['micropython']}, firmware {board['firmware']}",
        f"  Capacity  {capacity}; the profile's estimate is {estimated}",
        f"  Kernels   {kernels}",
        f"  Link      {link}",
        f"  Reset     {board['reset']}, boot {board['boots']}",
    ]
