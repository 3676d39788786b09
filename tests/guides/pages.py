"""The fenced blocks of a page, and the comments above them, which a reader does not see.

A block of `sh` holds commands, one of `python` a program for the PC, and one of `text` some lines of what
the block before it prints, in their order. There `...` stands for anything.

    <!-- not run: REASON -->             The block is only parsed.
    <!-- saved as: NAME -->              The reader saves the block as that file.
    <!-- plugged in: BOARDS -->          These join the boards on USB; see `Terminal.plug_in`.
    <!-- typed into espflock sim -->     The block goes to the standard input of that command.
    <!-- figures vary -->                The numbers in the output differ from run to run, or from PC to PC.
    <!-- full size only -->              The output holds only where the work is not shrunk.
    <!-- output of the next block -->    The page shows the output before the commands.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
FENCED = re.compile(r"^((?:<!-- .* -->\n)*)```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
_SHOWN_FIRST = "output of the next block"
_MARKERS = {
    "not run",
    "saved as",
    "plugged in",
    "typed into espflock sim",
    "figures vary",
    "full size only",
    _SHOWN_FIRST,
}
_MAC = r"\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b"
_SIZE = r"[\d.]+ [kM]B\b"  # of memory, which every change to the firmware moves


@dataclass
class Block:
    place: str
    language: str
    text: str
    markers: dict[str, str]

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("#")]

    def missing_from(self, printed):
        """The first of its lines that `printed` lacks, or None."""
        varying = f"{_MAC}|{_SIZE}" + (r"|\d[\d.,]*" if "figures vary" in self.markers else "")

        def lines(text):
            return (" ".join(re.sub(varying, "#", line).split()) for line in text.splitlines())

        remaining = lines(printed)
        for line in filter(None, lines(self.text)):
            pattern = ".*".join(map(re.escape, line.split("...")))
            if line != "..." and not any(re.fullmatch(pattern, each) for each in remaining):
                return line
        return None


def blocks_of(page):
    """In the order in which they happen."""
    text, waiting = page.read_text("utf-8"), []
    for found in FENCED.finditer(text):
        line = text.count("\n", 0, found.start(2)) + 1
        markers = dict(re.findall(r"<!-- (.*?)(?:: (.*))? -->", found[1]))
        assert markers.keys() <= _MARKERS, f"{page.name}:{line}"
        waiting.append(Block(f"{page.name}:{line}", found[2], found[3], markers))
        while waiting and _SHOWN_FIRST not in markers:
            yield waiting.pop()
