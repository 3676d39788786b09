"""A tokenizer.json, run by Hugging Face's `tokenizers`."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from espflock.models.tokenizer.interface import Marks, Tokenizer, byte_of, without_surrogates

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

    def piece(self, token: int) -> str:
        """As the file has it. The library gives an added token with its normaliser's changes."""
        return str(
            self._added[token].content if token in self._added else self.library.id_to_token(token) or ""
        )

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for token in self.library.encode(without_surrogates(text), add_special_tokens=False).ids:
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
        if "ByteLevel" in self._decoders:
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
