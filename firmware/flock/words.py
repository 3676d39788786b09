"""Cuts UTF-8 into the words within which a byte-level tokenizer merges, as its regular expression would.

`espflock.models.tokenizer.words` has those expressions, and writes the table of characters.
"""

import struct

from flockcore import const

if False:
    from typing import Any

    from flockcore.formats import Buffer

# A character's class. Its combining class lies above these bits.
_OTHER = const(0)
_LETTER = const(1)
_NUMBER = const(2)
_SPACE = const(3)
_ALONE = const(4)  # it is a word before the expression applies
_CHANGES = const(8)  # in NFC
_JOINS = const(16)  # in NFC, perhaps, a character before it that is `_OPEN`
_OPEN = const(32)

_PAGES = const(0x1100)
_END = const(-1)
_ENDINGS = const((b"s", b"t", b"re", b"ve", b"m", b"ll", b"d"))
_LONG_S = const(b"\xc5\xbf")  # which counts as an s where case does not matter
_LINE_ENDS = const((10, 13))


def _width(first: int) -> int:
    return 1 if first < 0xC0 else 2 if first < 0xE0 else 3 if first < 0xF0 else 4


class Words:
    """`digits` is the most in a word by Llama 3's expression. With 0, the expression is GPT-2's."""

    def __init__(self, file: "Any", table: int, digits: int) -> None:
        self.file, self.table, self.digits = file, table, digits
        self.ascii = bytes(self.look_up(code) for code in range(128))

    def look_up(self, code: int) -> int:
        self.file.seek(self.table + 2 * min(code >> 8, _PAGES - 1))
        first, end = struct.unpack("<HH", self.file.read(4))
        self.file.seek(self.table + 2 * _PAGES + 2 + 3 * first)
        runs = self.file.read(3 * (end - first))
        at = len(runs) - 3
        while runs[at] > code & 255:
            at -= 3
        return int(runs[at + 1] | runs[at + 2] << 8)

    def class_at(self, data: "Buffer", at: int) -> int:
        if data[at] < 128:
            return int(self.ascii[data[at]])
        return self.look_up(ord(str(data[at : at + _width(data[at])], "utf-8")))

    def kind_at(self, data: "Buffer", at: int) -> int:
        """For the expression, the text ends before a character that stands alone."""
        found = self.class_at(data, at) if at < len(data) else _ALONE
        return _END if found & _ALONE else found & 3

    def check_composed(self, data: "Buffer", pause: "Any") -> None:
        """Raises ValueError unless NFC surely leaves the text as it is."""
        at = before = base = 0
        while at < len(data):
            pause()
            own, end = self.class_at(data, at), at + _width(data[at])
            if own & _CHANGES or (own & _JOINS and base & _OPEN) or 0 < own >> 8 < before >> 8:
                code = ord(str(data[at:end], "utf-8"))
                raise ValueError("a board cannot compose U+%04X, as this tokenizer does (NFC)" % code)
            at, before, base = end, own, base if own >> 8 else own

    def past(self, data: "Buffer", at: int, kind: int, most: int) -> int:
        """Goes over at most so many characters of that kind."""
        while most and self.kind_at(data, at) == kind:
            at += _width(data[at])
            most -= 1
        return at

    def end_of(self, data: "Buffer", at: int, most: int) -> int:
        """Of the word that begins there. It gives up on one of over `most` characters, after so many."""
        first, digits = data[at], self.digits
        kind, second = self.kind_at(data, at), at + _width(first)
        if kind == _END:
            return second
        if first == 39:  # an apostrophe
            rest = bytes(data[second : second + 2])
            for ending in _ENDINGS + (_LONG_S,) if digits else _ENDINGS:
                if (rest.lower() if digits else rest).startswith(ending):
                    return second + len(ending)
        following = self.kind_at(data, second)
        if digits and kind == _NUMBER:
            return self.past(data, second, kind, digits - 1)
        if digits and following == _LETTER and first not in _LINE_ENDS:
            kind = _LETTER
        elif first == 32 and (following == _OTHER or (not digits and following != _END)):
            kind = following
        if kind == _SPACE:
            return self.end_of_space(data, at, most)
        at = self.past(data, second, kind, most)
        while digits and kind == _OTHER and at < len(data) and data[at] in _LINE_ENDS:
            at += 1
        return at

    def end_of_space(self, data: "Buffer", start: int, most: int) -> int:
        """The last of several spaces goes with the word after it."""
        at = last = line_end = start
        while (kind := self.kind_at(data, at)) == _SPACE:
            last, at = at, at + _width(data[at])
            if at - start > most:
                return at
            if self.digits and data[last] in _LINE_ENDS:
                line_end = at
        return line_end if line_end > start else last if kind != _END and last > start else at
