"""Generating text from prompts, and answering questions on the PC as a deployed cluster would."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from espflock import defaults
from espflock.cluster.where import Where
from espflock.data.encoding import Alphabet
from espflock.data.files import numbered_lines
from espflock.data.text import clean
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import is_classifier
from espflock.models.cost import Workload
from espflock.models.experts import Experts
from espflock.models.language import LanguageModel, open_language_model
from espflock.models.reference.answering import Answering
from espflock.models.reference.fixed import TEMPERATURE_ONE
from espflock.modes.choice import AUTO, EXPERTS, check_mode
from espflock.modes.interface import Prompt, Sampling, Weights
from espflock.modes.session import Session, choose_context, choose_sampling, choose_stop, open_session
from espflock.progress import Observer
from espflock.tasks.bases import base_of, files_with_base
from espflock.tasks.task import read_adapter
from espflock.template import Frame, Template

_CONVERSATION_PROMPT = 64  # tokens that the boards keep room for, when the prompts are not yet known


@dataclasses.dataclass(frozen=True)
class Setup:
    """A model and its adapter, opened for writing."""

    model: LanguageModel
    adapter: Adapter | None
    experts: Experts | None
    mode: str
    tokens: int  # the most in one text
    observer: Observer

    @classmethod
    def of(
        cls,
        model: FilePath | None,
        adapter: FilePath | None,
        tokenizer: FilePath | None,
        trust_tokenizer: bool,
        bits: int | None,
        mode: str,
        tokens: int,
        observer: Observer | None,
    ) -> Self:
        observer = observer or Observer()
        check_range("--tokens", tokens, 1, 10**9)
        check_mode(mode)
        model, adapter, tokenizer, trust_tokenizer = files_with_base(
            model, adapter, tokenizer, trust_tokenizer
        )
        if is_classifier(model):
            raise UserError(f"{model} is a classifier, which writes no text. Use `eval` or `deploy`.")
        opened = open_language_model(model, tokenizer, trust_tokenizer, base_of(adapter), observer, bits)
        experts = Experts.find(adapter, opened)
        if mode != AUTO and bool(experts) != defaults.MODES[mode].routed:
            raise UserError(
                "--mode experts goes with --adapter RUN, the folder of a run of `train --mode experts`. "
                "For another mode, give the file of one adapter."
            )
        mode, tuned = (EXPERTS, experts.adapters[0]) if experts else (mode, read_adapter(adapter, opened))
        return cls(opened, tuned, experts, mode, tokens, observer)

    @property
    def template(self) -> Template | None:
        """If it answers questions."""
        return self.adapter.template if self.adapter else None

    def sampling(
        self, temperature: float | None, seed: int, top_k: int, top_p: float, repetition_penalty: float
    ) -> Sampling:
        if temperature is None:
            temperature = 0 if self.template and (top_k, top_p) == (0, 1) else defaults.TEMPERATURE
        return choose_sampling(self.model, temperature, seed, top_k, top_p, repetition_penalty)

    @contextlib.contextmanager
    def load(
        self,
        where: Where,
        context: int,
        streams: int,
        sampling: Sampling,
        stop: Sequence[str],
        idles: bool,
        **hints: Any,
    ) -> Iterator["Writer"]:
        """One that `idles` holds on to its boards between texts. `hints` are those of `open_session`."""
        model, adapter, observer = self.model, self.adapter, self.observer
        workload = Workload.for_generating(context, 0, streams).with_adapter(adapter)
        workload = dataclasses.replace(workload, penalises=bool(sampling.limits.penalty))
        hints |= {"temperature": sampling.temperature / TEMPERATURE_ONE, "experts": self.experts}
        hints["weights"] = Weights(model, adapter, observer)
        with open_session(model, adapter, workload, where, observer, mode=self.mode, **hints) as session:
            try:
                session.mode.idle(idles)
                yield Writer(self, session, sampling, stop, idles, context)
            finally:
                session.mode.idle(False)


@dataclasses.dataclass
class Writer:
    """A model that stays on its boards between prompts."""

    _setup: Setup
    _session: Session
    _sampling: Sampling
    _stop: Sequence[str]
    _idles: bool
    context: int

    @property
    def template(self) -> Template | None:
        """If it answers questions."""
        return self._setup.template

    def write(self, prompt: str | Sequence[str] = "") -> dict[str, Any]:
        """Each call draws with the next seed, so a repeated prompt gets a new text."""
        setup = self._setup
        prompts = _prompts(setup.model, prompt, setup.tokens, self.context, self.template)
        if (fewest := min(each.count for each in prompts)) < setup.tokens and not self.template:
            setup.observer.note(f"A context of {self.context} has room for {fewest} tokens after the prompt.")
        result = self.continue_ids(prompts, self.template)
        if self.template and any(stream["ended_by"] == "length" for stream in result["streams"]):
            setup.observer.note("An answer was cut off at the end of --tokens or --context.")
        return result

    def continue_ids(self, prompts: Sequence[Prompt], template: Template | None) -> dict[str, Any]:
        session, sampling, experts = self._session, self._sampling, self._setup.experts
        self._sampling = dataclasses.replace(sampling, seed=(sampling.seed + 1) & defaults.MAX_SEED)
        started = session.seconds()
        streams = session.write(prompts, sampling, self._setup.observer, template, self._stop)
        seconds = session.seconds() - started
        if experts:
            streams = [stream | {"expert": experts.chosen[at]} for at, stream in enumerate(streams)]
        result = {
            **streams[0],
            "streams": streams,
            "tokens_per_s": sum(len(stream["tokens"]) for stream in streams) / seconds if seconds else 0,
            "source": session.source,
            **session.mode.report(),
            **session.tally(),
        }
        session.mode.idle(self._idles)
        return result


def checked_text(model: LanguageModel, text: str, name: str) -> str:
    """Cleaned, and with no character that the tokenizer would lose. `name` begins a refusal."""
    try:  # bytes that the locale cannot decode reach Python as surrogates
        text = clean(text.encode(errors="surrogateescape").decode())
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8.\nSet the terminal or the file to that encoding.") from None
    alphabet = Alphabet(model.source.tokenizer)
    alphabet.add(name, text, model.source.tokenizer.encode(text))
    alphabet.refuse_losses()
    return text


def encode_prompt(
    model: LanguageModel, prompt: str, context: int, template: Template | None = None
) -> list[int]:
    frame = (template or Template()).frame(model.source.tokenizer)
    return encode_framed(model, checked_text(model, prompt, "The prompt"), context, frame)


def encode_framed(model: LanguageModel, text: str, context: int, frame: Frame) -> list[int]:
    tokens = frame.encode(model.source.tokenizer, text)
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
    stop: str | Sequence[str] = (),
    seed: int = 0,
    adapter: FilePath | None = None,
    context: int | None = None,
    bits: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> Iterator[Writer]:
    """Loads the model, with room for `prompts` if they are known. A text has up to `tokens` new tokens.

    An adapter that was trained on pairs takes bare questions, and by default gives its likeliest answer.
    """
    stop = choose_stop(stop)
    setup = Setup.of(model, adapter, tokenizer, trust_tokenizer, bits, mode, tokens, observer)
    sampling = setup.sampling(temperature, seed, top_k, top_p, repetition_penalty)
    opened, template, shape = setup.model, setup.template, setup.model.source.shape
    limit = choose_context(opened.name, shape, context, default=shape.max_context)
    known = [] if prompts is None else _prompts(opened, prompts, tokens, limit, template)
    unknown = _CONVERSATION_PROMPT + len(encode_prompt(opened, "", limit, template)) - 1
    longest = max((len(each.tokens) for each in known), default=unknown)
    context, hints = context or min(longest + tokens, limit), {}
    if known:
        given = round(sum(len(each.tokens) for each in known) / len(known))
        hints = {"prompt": given, "window": min(given + tokens, context) - 1, "least_context": longest + 1}
    with setup.load(where, context, len(known) or 1, sampling, stop, not known, **hints) as loaded:
        yield loaded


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
    bits: int | None = None,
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
    opened = open_language_model(model, tokenizer, trust_tokenizer, base_of(adapter), observer, bits)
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
