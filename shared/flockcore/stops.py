"""What to show of a text that arrives in pieces: nothing of a stop string, nor anything after one."""

if False:
    from collections.abc import Collection


class Stops:
    """One that `trims` also shows no white space at the ends of the text."""

    def __init__(self, strings: "Collection[str]", trims: bool) -> None:
        self.strings = strings
        self.space = " \t\n\r\v\f" * trims
        self.held = ""  # until more of the text decides; after a stop, all that is not shown
        self.has_begun = self.has_stopped = False

    def feed(self, piece: str) -> str:
        """Gives what can be shown now."""
        text = self.held + piece
        found = [text.find(string) for string in self.strings if string in text]
        self.has_stopped = bool(found)
        end = min(found) if found else len(text)
        for string in () if found else self.strings:
            for at in range(max(len(text) - len(string) + 1, 0), end):
                if string.startswith(text[at:]):
                    end = at
                    break
        shown = text[:end].rstrip(self.space)
        self.held = text[len(shown) :]
        return self.begun(shown)

    def finish(self) -> str:
        """What only seemed to begin a stop string."""
        return "" if self.has_stopped else self.begun(self.held.rstrip(self.space))

    def begun(self, shown: str) -> str:
        shown = shown if self.has_begun else shown.lstrip(self.space)
        self.has_begun = self.has_begun or bool(shown)
        return shown
