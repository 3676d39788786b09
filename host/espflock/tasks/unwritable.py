"""Tokens that a model cannot be taught to write.

Those that its pretraining never had have nearly equal rows in its classifier, which no adapter changes.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from espflock.data.corpus import Window
from espflock.data.notes import listed
from espflock.models.llama import Floats
from espflock.models.tokenizer import Tokenizer

_ALIKE = 0.075  # of a row's usual length. stories260K fails at 0.05, and learns digits that are 0.16 apart.
_MOST_TOKENS = 512  # that are checked, since each takes a pass over the classifier


def notes(classifier: Floats, tokenizer: Tokenizer, pairs: Iterable[Window]) -> Iterator[str]:
    tokens = dict.fromkeys(token for each in pairs for token in each.tokens[each.unscored + 1 : -1])
    squares = np.einsum("ij,ij->i", classifier, classifier)
    near = _ALIKE**2 * np.median(squares)
    spellings = (
        tokenizer.spelling(token).decode(errors="replace")
        for token in [*tokens][:_MOST_TOKENS]
        if (squares + squares[token] - 2 * (classifier @ classifier[token]) < near).sum() > 1
    )
    if found := sorted(set(spellings)):
        yield (
            f"The answers hold {listed(found)}, which this model hardly met in its own training, and may "
            "never learn to write. Reword the answers in plain words, or use a larger model."
        )
