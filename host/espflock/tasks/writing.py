"""Generating text from prompts, and answering questions on the PC as a deployed cluster would."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.cluster.where import Where
from espflock.data.encoding import Alphabet
from espflock.data.files import numbered_lines
from espflock.data.text import clean
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.classifier.model import is_classifier
from espflock.models.cost import Workload
from espflock.models.experts import Experts
from espflock.models.language import LanguageModel, open_language_model
from espflock.models.reference.answering import Answering
from espflock.modes.choice import AUTO, EXPERTS, check_mode
from espflock.modes.interface import Prompt, Sampling, Weights
from espflock.modes.session import Session, choose_context, choose_sampling, open_session
from espflock.progress import Observer
from espflock.tasks.bases import base_of, files_with_base
from espflock.tasks.task import read_adapter
from espflock.template import Template

_CONVERSATION_PROMPT = 64  # tokens that the boards keep room for, when the prompts are not yet known


@dataclasses.dataclass
class Writer:
    """A model that stays on its boards between prompts."""

    _session: Session
    _context: int
    _tokens: int
    _sampling: Sampling
    _observer: Observer
    _experts: Experts | None
    template: Template | None  # if it answers questions

    def write(self, prompt: str | Sequence[str] = "") -> dict[str, Any]:
        """Each call draws with the next seed, so a repeated prompt gets a new text."""
        session, sampling = self._session, self._sampling
        prompts = _prompts(session.model, prompt, self._tokens, self._context, self.template)
        if (fewest := min(each.count for each in prompts)) < self._tokens and not self.template:
            self._observer.note(
                f"A context of {self._context} has room for {fewest} tokens after the prompt."
            )
        self._sampling = dataclasses.replace(sampling, seed=(sampling.seed + 1) & defaults.MAX_SEED)
        started = session.seconds()
        streams = session.write(prompts, sampling, self._observer, self.template)
        seconds = session.seconds() - started
        if self.template and any(
            len(own["tokens"]) == each.count for own, each in zip(streams, prompts, strict=True)
        ):
            self._observer.note("An answer was cut off at the end of --tokens or --context.")
        if self._experts:
            streams = [stream | {"expert": self._experts.chosen[at]} for at, stream in enumerate(streams)]
        return {
            **streams[0],
            "streams": streams,
            "tokens_per_s": sum(len(stream["tokens"]) for stream in streams) / seconds,
            "source": session.source,
            **session.mode.report(),
            **session.tally(),
        }


def encode_prompt(
    model: LanguageModel, prompt: str, context: int, template: Template | None = None
) -> list[int]:
    try:  # bytes that the locale cannot decode reach Python as surrogates
        text = clean(prompt.encode(errors="surrogateescape").decode())
    except UnicodeError:
        raise UserError("The prompt is not UTF-8.\nSet the terminal or the file to that encoding.") from None
    tokens = (template or Template()).frame(model.source.tokenizer).encode(model.source.tokenizer, text)
    alphabet = Alphabet(model.source.tokenizer)
    alphabet.add("The prompt", text, tokens)
    alphabet.refuse_losses()
    if len(tokens) >= context:
        longest = model.source.shape.max_context
        cure = f", or raise --context, up to {longest}" if len(tokens) < longest else ""
        raise UserError(
            f"The prompt has {len(tokens)} tokens, and leaves no room in a context of {context}.\n"
            f"Shorten the prompt{cure}."
        )
    return tokens


def _prompts(
    model: LanguageModel, prompt: str | Sequence[str], tokens: int, context: int, template: Template | None
) -> list[Prompt]:
    texts = [prompt] if isinstance(prompt, str) else list(prompt) or [""]
    encoded = [encode_prompt(model, text, context, template) for text in texts]
    return [Prompt(ids, min(tokens, context - len(ids))) for ids in encoded]


@contextlib.contextmanager
def writer(
    model: FilePath | None = None,
    prompts: str | Sequence[str] | None = None,
    *,
    where: Where,
    mode: str = AUTO,
    tokens: int = defaults.GENERATED_TOKENS,
    temperature: float | None = None,
    top_k: int = 0,
    top_p: float = 1,
    repetition_penalty: float = 1,
    seed: int = 0,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> Iterator[Writer]:
    """Loads the model, with room for `prompts` if they are known. A text has up to `tokens` new tokens.

    An adapter that was trained on pairs takes bare questions, and by default gives its likeliest answer.
    """
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    check_mode(mode)
    model, adapter, tokenizer, trust_tokenizer = files_with_base(model, adapter, tokenizer, trust_tokenizer)
    if is_classifier(model):
        raise UserError(f"{model} is a classifier, which writes no text. Use `eval` or `deploy`.")
    opened = open_language_model(model, tokenizer, trust_tokenizer, base_of(adapter))
    experts = Experts.find(adapter, opened)
    if mode != AUTO and bool(experts) != defaults.MODES[mode].routed:
        raise UserError(
            "--mode experts goes with --adapter RUN, the folder of a run of `train --mode experts`. "
            "For another mode, give the file of one adapter."
        )
    mode, tuned = (EXPERTS, experts.adapters[0]) if experts else (mode, read_adapter(adapter, opened))
    shape, template = opened.source.shape, tuned.template if tuned else None
    if temperature is None:
        temperature = 0 if template and (top_k, top_p) == (0, 1) else defaults.TEMPERATURE
    sampling = choose_sampling(opened, temperature, seed, top_k, top_p, repetition_penalty)
    limit = choose_context(opened.name, shape, context, default=shape.max_context)
    known = [] if prompts is None else _prompts(opened, prompts, tokens, limit, template)
    unknown = _CONVERSATION_PROMPT + len(encode_prompt(opened, "", limit, template)) - 1
    longest = max((len(each.tokens) for each in known), default=unknown)
    context = context or min(longest + tokens, limit)
    workload = Workload.for_generating(context, 0, len(known) or 1).with_adapter(tuned)
    workload = dataclasses.replace(workload, penalises=bool(sampling.limits.penalty))
    hints: dict[str, Any] = {"temperature": temperature, "weights": Weights(opened, tuned, observer)}
    hints["experts"] = experts
    if known:
        given = round(sum(len(each.tokens) for each in known) / len(known))
        hints |= {"prompt": given, "window": min(given + tokens, context) - 1}
        hints["least_context"] = longest + 1
    with open_session(opened, tuned, workload, where, observer, mode=mode, **hints) as session:
        yield Writer(session, context, tokens, sampling, observer, experts, template)


def generate(
    model: FilePath | None = None, prompt: str | Sequence[str] = "", **options: Any
) -> dict[str, Any]:
    """Several prompts run side by side. `options` are those of `writer`."""
    with writer(model, prompt, **options) as loaded:
        return loaded.write(prompt)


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
    prompts = {}
    for number, question in enumerate(questions):
        try:
            prompts[number] = encode_prompt(opened, question, context, tuned.template)
        except UserError as error:
            observer.note(f"Question {number + 1} counts as unsure. {error}")
    answers: list[dict[str, Any]] = [
        {"question": each, "answer": None, "confidence": 0.0} for each in questions
    ]
    observer.phase("Answering", len(prompts))
    for number, text, confidence in answering.answers(list(map(clean, questions)), prompts):
        answers[number] |= {"answer": text, "confidence": confidence}
        observer.advance(1)
    return {"answers": answers, "threshold": threshold, "source": "reference"}
