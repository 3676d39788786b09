"""`espflock doctor`."""

from collections.abc import Callable, Iterator
from typing import Any

import click

from espflock.cli import api, options, output, root
from espflock.units import size_text

_SOURCES = {
    "hardware": "The figures from hardware were measured on the boards.",
    "virtual": "Virtual boards show this PC's speed, not a chip's. No plan uses their times.",
    "virtual-paced": "Paced boards take the time that the cost model gives them. No plan uses their times.",
}
_STATUSES = {"passed": "passed", "failed": "FAILED", "skipped": "skipped"}
# Each one's heading, and its figure from its seconds.
_WORKS: dict[str, tuple[str, Callable[[float], str]]] = {
    "instructions": ("Instruction", lambda seconds: f"{1e9 * seconds:.3g} ns"),
    "calls": ("Kernel call", lambda seconds: f"{1e6 * seconds:.3g} us"),
    "psram": ("PSRAM", lambda seconds: f"{1e-6 / seconds:,.0f} MB/s" if seconds else "too quick to time"),
    "frames": ("Frame", lambda seconds: f"{1e3 * seconds:.2g} ms"),
    "flash": ("Flash read", lambda seconds: f"{1e6 * seconds:,.0f} us"),
}


@root.command()
@options.where()
@options.option(
    "--power", float, "Set the boards' highest transmit power, from 2 to 20 (full).", metavar="DBM"
)
@click.option("--full", is_flag=True, help="Also run the acceptance suite, and write a file for a report.")
@options.option("-o --output", "FILE", "The file that --full writes.", "espflock-doctor-DATE-TIME.json")
def doctor(as_json: bool, **settings: Any) -> None:
    """Check the ports, the boards and their links. Exits with 1 if it finds a fault.

    The output holds no key and nothing that a board printed. Send it with any report of a problem.

    --full also checks both tiers of kernels, loads each link, and trains on the boards on USB, once
    through a reboot. It restarts them, and leaves their files as they were.
    """
    if not output.show(api.doctor, settings, as_json, _print)["ok"]:
        click.get_current_context().exit(1)


def _print(result: dict[str, Any]) -> None:
    output.say("espflock {espflock}, firmware {firmware}, Python {python}, {system}".format(**result["pc"]))
    names = {board["mac"]: board["name"] or board["mac"] for board in result["boards"]}
    for board in result["boards"]:
        output.say("\n" + "\n".join(_board_lines(board)))
    if lines := output.deployment_lines(result["boards"] + result["gadgets"]):
        output.say("\n" + "\n".join(lines))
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
        output.print_table(("From", "To", ">Frames lost", ">Round trip", "Source"), rows)
    if result.get("checks"):
        checks = (
            (each["name"], names.get(each["subject"], "all"), _STATUSES[each["status"]], each["detail"])
            for each in result["checks"]
        )
        output.say()
        output.print_table(("Check", "Board", "Result", "Detail"), checks)
    output.say()
    output.say_all(_SOURCES[source] for source in sorted({board["source"] for board in result["boards"]}))
    if result["stored"]:
        output.say("Plans now use them.")
    for finding in result["findings"]:
        subject = names.get(finding["subject"], finding["subject"])
        output.say(f"{finding['level'].upper()} {subject}: {finding['problem']}")
        output.say(f"  Cure: {finding['cure']}")
    faults = sum(finding["level"] == "fault" for finding in result["findings"])
    output.say(f"{faults or 'No'} fault{'s' * (faults != 1)} found.")
    if "verdict" in result:
        output.say(f"Attach {result['file']} to a report. It holds no key, and nothing that a board printed.")
        output.say(f"Verdict: {result['verdict']}" + (f" ({result['source']})" if result["source"] else ""))


def _board_lines(board: dict[str, Any]) -> list[str]:
    kernels = f"WRONG: {', '.join(board['failed_kernels'])}" if board["failed_kernels"] else "pass"
    if board["macs_per_s"]:
        kernels += f"; {board['macs_per_s'] / 1e6:.1f} M multiply-accumulates a second"
    if board["slowness"]:
        kernels += f", {board['slowness']:.2f} times the estimated time"
    link = board["link"] + (f" at {board['power_dbm']:g} dBm" if board["power_dbm"] else "")
    capacity, estimated = size_text(board["capacity"]), size_text(board["estimated_capacity"])
    place = f"{'through' if board['relayed'] else 'on'} {board['port']}"
    title = f"{board['name']} ({board['mac']})" if board["name"] else board["mac"]
    return [
        f"Board {title}: {board['profile']} {place} ({board['source']})",
        f"  Versions     MicroPython {board['micropython']}, firmware {board['firmware']}",
        f"  Capacity     {capacity}; the profile's estimate is {estimated}",
        f"  Kernels      {kernels}",
        *_timing_lines(board["timings"]),
        f"  Link         {link}",
        f"  Reset        {board['reset']}, boot {board['boots']}",
    ]


def _timing_lines(timings: dict[str, Any]) -> Iterator[str]:
    for work, (heading, figure) in _WORKS.items():
        if timing := timings[work]:
            slowness = f", {timing['slowness']:.2f} times the estimated time" if timing["slowness"] else ""
            yield f"  {heading:<13}{figure(timing['seconds'])}{slowness}"
