"""Text to ids and back. Every kind of tokenizer has the interface of `Tokenizer`."""

from espflock.models.tokenizer.interface import Marks, StreamDecoder, Tokenizer
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer

__all__ = ["RESERVED_PIECES", "Marks", "ScoredTokenizer", "StreamDecoder", "Tokenizer"]
