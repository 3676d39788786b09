"""Asking an adapter on the PC, for the answers and confidences that a deployed cluster would give."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.data.files import numbered_lines
from espflock.data.text import clean
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.language import open_language_model
from espflock.models.reference.answering import Answering
from espflock.modes.session import choose_context
from espflock.progress import Observer
from espflock.tasks.bases import base_of, files_with_base
from espflock.tasks.task import read_adapter
from espflock.tasks.writing import encode_prompt


def answer(
    model: FilePath | None = None,
    questions: str | Sequence[str] = (),
    *,
    file: FilePath | None = None,
    adapter: FilePath | None = None,
    choices: Collection[str] | None = None,
    trained_words: bool = False,
    threshold: float | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """As `flock.writer.Model.answer` does on boards, but in the reference. An unsure answer is None."""
    observer, questions = observer or Observer(), [questions] if isinstance(questions, str) else questions
    if file is not None:
        questions = [
            *questions,
            *(clean(line).strip() for _, line in numbered_lines(Path(file)) if line.strip()),
        ]
    if not questions:
        raise UserError("There is no question. Give one after MODEL, or give --file with one on each line.")
    spelled = [choice.encode(errors="replace").strip() for choice in choices or ()]
    if choices is not None and (isinstance(choices, str) or not (spelled and all(spelled))):
        raise UserError("The choices are a list of one or more answers, of which none is empty.")
    if choices and trained_words:
        raise UserError("--choice already restricts the words. Leave it out, or --trained-words.")
    model, adapter, tokenizer, trust_tokenizer = files_with_base(model, adapter, tokenizer, trust_tokenizer)
    opened = open_language_model(model, tokenizer, trust_tokenizer, base_of(adapter))
    tuned = read_adapter(adapter, opened)
    if not (tuned and tuned.lexicon):
        raise UserError(
            "Only an adapter that `espflock train` has taught pairs can tell how sure it is.\n"
            "Give the folder of such a run, or use `espflock generate`."
        )
    threshold = tuned.lexicon.threshold if threshold is None else threshold
    check_range("--threshold", threshold, 0, 1)
    context = choose_context(opened.name, opened.source.shape, context, defaults.DEPLOYED_CONTEXTS[0])
    limits = (context, threshold, spelled, trained_words)
    answering = Answering(opened.reference(tuned), opened.source.tokenizer, tuned.lexicon, *limits)
    answers = []
    observer.phase("Answering", len(questions))
    for number, question in enumerate(questions, 1):
        try:
            prompt = encode_prompt(opened, question, context, tuned.template)
        except UserError as error:
            observer.note(f"Question {number} counts as unsure. {error}")
            text, confidence = None, 0.0
        else:
            text, confidence = answering.answer(clean(question), prompt)
        answers.append({"question": question, "answer": text, "confidence": confidence})
        observer.advance(1)
    return {"answers": answers, "threshold": threshold, "source": "reference"}
