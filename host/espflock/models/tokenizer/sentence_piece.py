"""A SentencePiece model, run by its own library."""

from sentencepiece import SentencePieceProcessor

from espflock.models.tokenizer.interface import SPACE_MARK, Marks, Tokenizer, byte_of, without_surrogates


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

    def _encode(self, text: str) -> list[int]:
        return list(self._library.encode(without_surrogates(text)))

    def _spell(self, token: int) -> bytes:
        return byte_of(self.pieces[token]) or self.pieces[token].encode()
