"""The names of classes and groups, as people type them and put them in the names of files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

# Between two digits a gap tells `1_11` from `11_1`, and before a digit a hyphen may be a sign.
_GAP = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])|(?<=[^\W\d_])[ _]+(?=\d)|(?<=\d)[ _]+(?=[^\W\d_])")
_END = re.compile(r";$|(?<=[^\W\d_])\.$")
_TAKE = re.compile(r"(?<=[^\d _(-])[ _-]*\d+$|(?<=.)([ _-]+\d+| ?\(\d+\))$")
_STRAY = 10  # a spelling this many times rarer than another is a slip


def label_key(name: str) -> str:
    """The same for `Sit down`, `sit_down` and `SitDown.`, also in full-width letters."""
    return _GAP.sub("", _END.sub("", unicodedata.normalize("NFKC", name))).casefold()


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name's commonest spelling. A letter that is common in both cases is two, as in handwriting."""
    usual: dict[str, str] = {}
    counts, chosen = Counter(names), {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        first = usual.setdefault(label_key(name), name)
        chosen[name] = name if len(name) == 1 and _STRAY * counts[name] > counts[first] else first
    return chosen


def known_spellings(names: Iterable[str], labels: Sequence[str]) -> dict[str, str]:
    """For each name that can be only one of a model's `labels`."""
    keys = Counter(map(label_key, labels))
    loose = {label_key(label): label for label in labels if keys[label_key(label)] == 1}
    found = {name: name if name in labels else loose.get(label_key(name)) for name in set(names)}
    return {name: label for name, label in found.items() if label}


def prefix(stem: str) -> str:
    """`wave` of the files `wave.3f2a`, `wave_03`, `wave (2)` and `wave3`."""
    return stem.partition(".")[0] if "." in stem else _TAKE.sub("", stem)
