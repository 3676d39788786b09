"""Speedup against the number of boards, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from espflock.files import replacing

_NAMES = {"train": "Training", "generate": "One stream", "streams": "Six streams"}


def draw(rows: Sequence[dict[str, Any]], settings: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, (workload, name) in enumerate(_NAMES.items()):
        boards, measured, estimated = (
            [row[key] for row in rows if row["workload"] == workload]
            for key in ("boards", "measured", "estimated")
        )
        if not boards:
            continue
        axes.plot(boards, measured, "o-", color=f"C{index}", label=f"{name}, {settings['mode']}")
        axes.plot(boards, estimated, "x--", color=f"C{index}", alpha=0.6)
    axes.plot([], [], "x--", color="grey", label="Estimates")
    if settings.get("link") == "uart":
        link = f"UART at {settings['baud']:,} baud" if settings.get("baud") else "UART"
    else:
        link = f"ESP-NOW at {settings['radio_rate']}" if settings.get("radio_rate") else "ESP-NOW"
    title = f"{Path(settings['model']).stem} on paced virtual {settings['profile']} boards, {link}"
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.set(xlabel="Boards", ylabel="Speedup against one board", xticks=settings["counts"])
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:])
