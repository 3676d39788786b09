"""Any model as llama2.c's run.c needs it. Its files have no place for what run.c takes for granted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from espflock.errors import UserError
from espflock.models.adapter import Adapter
from espflock.models.catalog import LoadedModel
from espflock.models.formats import llama2c
from espflock.models.formats.tokenizer_files import companion_of, write_llama2c_tokenizer
from espflock.models.llama import BIASED, NORMED, Llama, Shape
from espflock.models.tokenizer import UNTIDY_TEXT, conversion
from espflock.models.tokenizer.scored import RESERVED_PIECES, ScoredTokenizer

_LEAST_EPSILON = 1e-12  # the weights grow as it shrinks


def write(folder: Path, target: Path, model: LoadedModel, adapter: Adapter | None) -> dict[str, Any]:
    """Fills `folder` with the file `target` and its tokenizer. Returns that one's place, and `notes`."""

    def refusal(cause: str) -> UserError:
        return UserError(f"llama2.c cannot run {model.name}: {cause}.\nUse --format peft.")

    llama = adapter.merged(model.llama) if adapter else model.llama
    shape, tokenizer, path = llama.shape, model.tokenizer, folder / target.name
    if shape.rope_base != Shape.rope_base:
        raise refusal(f"its RoPE base is {shape.rope_base:g}, and run.c always uses {Shape.rope_base:g}")
    if shape.rope_divisors:
        raise refusal("its RoPE is scaled, and run.c's is not")
    if lacking := {BIASED: "biases", NORMED: "norms on its queries and keys"}.get(shape.attention):
        raise refusal(f"its attention has {lacking}, and run.c's has none")
    if shape.heads * shape.head_size != shape.dim:
        raise refusal(
            f"its {shape.heads} heads of size {shape.head_size} do not add up to its width, {shape.dim}"
        )
    if shape.norm_epsilon < _LEAST_EPSILON:
        raise refusal(
            f"its norm epsilon is {shape.norm_epsilon:g}, and run.c always uses {Shape.norm_epsilon:g}"
        )
    if not (conversion_found := conversion.as_llama2c(tokenizer)):
        raise refusal("its tokenizer cuts text in a way that run.c's cannot")
    converted, order = conversion_found
    # run.c stops at id 1, so the head's row 1 must be that of the token which ends this model's texts.
    outputs = order if tokenizer.end == tokenizer.start else [order[0], order[2], order[1], *order[3:]]
    inputs = [token for token in order if token < shape.vocabulary]
    outputs = [token for token in outputs if token < shape.vocabulary]
    llama2c.write_model(path, _with_fixed_epsilon(_renumbered(llama, inputs, outputs)))
    kept = ScoredTokenizer(converted.pieces[: len(inputs)], converted.scores[: len(inputs)])
    write_llama2c_tokenizer(companion_of(path), kept)

    notes = []
    if converted.pieces[: len(RESERVED_PIECES)] != RESERVED_PIECES:
        notes.append(
            "The tokenizer has no byte pieces, so run.c misreads any character of a prompt that it lacks."
        )
    if not conversion.same_ids(tokenizer, converted, order, UNTIDY_TEXT):
        notes.append(
            "run.c treats runs of spaces, tabs and unusual characters unlike the original tokenizer."
        )
    if tokenizer.end_tokens - {tokenizer.start, tokenizer.end} - tokenizer.special:
        notes.append("The model has more than one end token, and run.c stops at only one.")
    return {"tokenizer": str(companion_of(target)), "notes": notes}


def _renumbered(llama: Llama, inputs: Sequence[int], outputs: Sequence[int]) -> Llama:
    shape = replace(llama.shape, vocabulary=len(inputs), tied=llama.shape.tied and inputs == outputs)
    return replace(
        llama, shape=shape, embedding=llama.embedding[inputs], classifier=llama.classifier[outputs]
    )


def _with_fixed_epsilon(llama: Llama) -> Llama:
    """RMSNorm of s * x with s**2 * epsilon equals that of x with epsilon, so all that adds to x is scaled."""
    scale = math.sqrt(Shape.norm_epsilon / llama.shape.norm_epsilon)
    return Llama(
        replace(llama.shape, norm_epsilon=Shape.norm_epsilon),
        llama.embedding * scale,
        tuple(replace(block, o=block.o * scale, down=block.down * scale) for block in llama.blocks),
        llama.final_gain / scale,
        llama.classifier * scale,
    )
