"""Tokenizers that their own libraries run: Hugging Face's tokenizer.json, and SentencePiece's models."""

import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor

from espflock.models.tokenizer import SPACE_MARK, Marks, Tokenizer, byte_of

# GPT-2's alphabet: a byte that prints stands for itself, and the others take the characters from 256 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTING} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))
}


class JsonTokenizer(Tokenizer):
    def __init__(self, library: tokenizers.Tokenizer, marks: Marks) -> None:
        library.no_truncation()
        library.no_padding()
        library.encode_special_tokens = True  # which means: as ordinary text
        if isinstance(library.model, tokenizers.models.BPE):
            library.model.dropout = None
        self.library = library
        self.settings: dict[str, Any] = json.loads(library.to_str())
        self._added = library.get_added_tokens_decoder()
        self._decoders = _kinds(self.settings["decoder"])
        model = self.settings["model"]
        unknown = library.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        special = [token for token, added in self._added.items() if added.special]
        size = max(library.get_vocab().values(), default=-1) + 1
        super().__init__(size, marks, special if unknown is None else [unknown, *special], unknown)

    @property
    def is_byte_level(self) -> bool:
        return "ByteLevel" in self._decoders

    def piece(self, token: int) -> str:
        """As the file has it. The library gives an added token with its normaliser's changes."""
        return str(
            self._added[token].content if token in self._added else self.library.id_to_token(token) or ""
        )

    def _reserved_names(self) -> dict[int, str]:
        return {token: self.piece(token) for token in (*self._added, *self.special)}

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for token in self.library.encode(_without_surrogates(text), add_special_tokens=False).ids:
            # Some kinds of model find a special token among their words.
            if token in self.special and token != self.unknown:
                spelled = self.piece(token)
                tokens += [part.id for letter in spelled for part in self.library.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    def _spell(self, token: int) -> bytes:
        """The library decodes to whole characters only, so tokens that hold parts of one are spelled here."""
        piece: str = self.library.id_to_token(token) or ""
        if self.is_byte_level:
            if token in self._added or not set(piece) <= _BYTES.keys():
                return piece.encode()
            return bytes(map(_BYTES.__getitem__, piece))
        if "ByteFallback" in self._decoders and (byte := byte_of(piece)):
            return byte
        # Decoders treat the first and the last token apart, so this one goes between two others.
        return self._join(["a", piece, "a"])[1:].removesuffix(self._join(["a", "a"])[1:]).encode()

    def _join(self, pieces: Sequence[str]) -> str:
        decoder = self.library.decoder
        return str(decoder.decode(list(pieces))) if decoder else " ".join(pieces)


def _kinds(decoder: dict[str, Any] | None) -> set[str]:
    return {decoder["type"]}.union(*map(_kinds, decoder.get("decoders", ()))) if decoder else set()


class SentencePieceTokenizer(Tokenizer):
    """`marks` are the model's, and serve where the file has none. Raises RuntimeError for a damaged file."""

    def __init__(self, data: bytes, marks: Marks) -> None:
        self._library = library = SentencePieceProcessor(model_proto=data)
        size, unknown = library.get_piece_size(), library.unk_id()
        self.pieces = tuple(library.id_to_piece(token).replace(SPACE_MARK, " ") for token in range(size))
        self.scores = tuple(library.get_score(token) for token in range(size))
        control = [token for token in range(size) if library.is_control(token)]
        start = library.bos_id() if library.bos_id() >= 0 else marks.start
        ends = tuple(token for token in (library.eos_id(), *marks.ends) if token in control)
        super().__init__(size, Marks(start, ends, marks.stops), [unknown, *control], unknown)

    def _reserved_names(self) -> dict[int, str]:
        return {token: self.pieces[token] for token in self.special}

    def _encode(self, text: str) -> list[int]:
        return list(self._library.encode(_without_surrogates(text)))

    def _spell(self, token: int) -> bytes:
        return byte_of(self.pieces[token]) or self.pieces[token].encode()


def _without_surrogates(text: str) -> str:
    """A command line that is not UTF-8 reaches Python as surrogates, which the libraries refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
