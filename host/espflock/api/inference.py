"""Generating text, and measuring quality."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from espflock import defaults
from espflock.api.accuracy import evaluate_rows
from espflock.api.planning import generating_workload
from espflock.cluster.where import Where
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.models.classifier.model import is_classifier
from espflock.models.experts import Experts
from espflock.models.float_reference import FloatReference
from espflock.models.footprint import Workload
from espflock.modes.choice import AUTO, EXPERTS, check_mode
from espflock.modes.interface import Prompt, Sampling
from espflock.modes.opened import Model, base_of
from espflock.modes.session import Session, choose_context, choose_sampling, open_session
from espflock.progress import Observer
from espflock.training import loop

_CONVERSATION_PROMPT = 64  # tokens that the boards keep room for, when the prompts are not yet known


class Writer:
    """A model that stays on its boards between prompts."""

    def __init__(
        self,
        session: Session,
        context: int,
        tokens: int,
        sampling: Sampling,
        observer: Observer,
        experts: Experts | None,
    ) -> None:
        self._experts = experts
        self._session, self._context, self._tokens = session, context, tokens
        self._sampling, self._observer = sampling, observer

    def write(self, prompt: str | Sequence[str] = "") -> dict[str, Any]:
        """Each call draws with the next seed, so a repeated prompt gets a new text."""
        session, sampling = self._session, self._sampling
        prompts = _prompts(session.model, prompt, self._tokens, self._context)
        if (fewest := min(each.count for each in prompts)) < self._tokens:
            self._observer.note(
                f"A context of {self._context} has room for {fewest} tokens after the prompt."
            )
        self._sampling = dataclasses.replace(sampling, seed=(sampling.seed + 1) & defaults.MAX_SEED)
        started = session.seconds()
        streams = session.write(prompts, sampling, self._observer)
        seconds = session.seconds() - started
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


def _prompts(model: Model, prompt: str | Sequence[str], tokens: int, context: int) -> list[Prompt]:
    texts = [prompt] if isinstance(prompt, str) else list(prompt) or [""]
    encoded = [model.encode_prompt(text, context) for text in texts]
    return [Prompt(ids, min(tokens, context - len(ids))) for ids in encoded]


@contextlib.contextmanager
def writer(
    model: FilePath,
    prompts: str | Sequence[str] | None = None,
    *,
    where: Where,
    mode: str = AUTO,
    tokens: int = defaults.GENERATED_TOKENS,
    temperature: float = defaults.TEMPERATURE,
    top_k: int = 0,
    top_p: float = 1,
    seed: int = 0,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> Iterator[Writer]:
    """Loads the model, with room for `prompts` if they are known. A text has up to `tokens` new tokens."""
    observer = observer or Observer()
    check_range("--tokens", tokens, 1, 10**9)
    check_mode(mode)
    opened = Model.open(model, tokenizer, trust_tokenizer, base_of(adapter))
    sampling = choose_sampling(opened, temperature, seed, top_k, top_p)
    experts = Experts.find(adapter, opened.quantised)
    if mode != AUTO and bool(experts) != (mode == EXPERTS):
        raise UserError(
            "--mode experts goes with --adapter RUN, the folder of a run of `train --mode experts`. "
            "For another mode, give the file of one adapter."
        )
    mode, tuned = (EXPERTS, experts.adapters[0]) if experts else (mode, opened.read_adapter(adapter))
    shape = opened.quantised.shape
    limit = choose_context(opened.loaded.name, shape, context, default=shape.max_context)
    known = [] if prompts is None else _prompts(opened, prompts, tokens, limit)
    longest = max((len(each.tokens) for each in known), default=_CONVERSATION_PROMPT)
    context = context or min(longest + tokens, limit)
    workload = _with_adapter(generating_workload(context, 0, len(known) or 1), tuned)
    hints: dict[str, Any] = {"temperature": temperature, "weights": opened.weights(tuned, observer)}
    hints["experts"] = experts
    if known:
        given = round(sum(len(each.tokens) for each in known) / len(known))
        hints |= {"prompt": given, "window": min(given + tokens, context) - 1}
    with open_session(opened, tuned, workload, where, observer, mode=mode, **hints) as session:
        yield Writer(session, context, tokens, sampling, observer, experts)


def generate(model: FilePath, prompt: str | Sequence[str] = "", **options: Any) -> dict[str, Any]:
    """Several prompts run side by side. `options` are those of `writer`."""
    with writer(model, prompt, **options) as loaded:
        return loaded.write(prompt)


def _with_adapter(workload: Workload, adapter: Adapter | None) -> Workload:
    return dataclasses.replace(workload, rank=adapter.rank, targets=adapter.targets) if adapter else workload


def evaluate(
    model: FilePath,
    data: FilePath,
    *,
    where: Where,
    adapter: FilePath | None = None,
    context: int | None = None,
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The integer model's loss, beside the float model's with the same adapter."""
    observer = observer or Observer()
    if is_classifier(model):
        if context or tokenizer:
            raise UserError("--context and --tokenizer are for language models. Leave them out.")
        return evaluate_rows(model, data, adapter, where, observer)
    opened = Model.open(model, tokenizer, trust_tokenizer, base_of(adapter))
    tuned = opened.read_adapter(adapter)
    context = choose_context(opened.loaded.name, opened.quantised.shape, context)
    windows = opened.reader(context, observer).read(data)
    workload = _with_adapter(Workload(context, in_flight=context, streams=1, rank=0, training=False), tuned)
    with open_session(opened, tuned, workload, where, observer) as session:
        score = loop.score(session.mode, windows, observer, "Scoring")

    observer.phase("Scoring in float, on the PC", len(score.tops))
    in_float = FloatReference(tuned.merged(opened.loaded.llama) if tuned else opened.loaded.llama)
    float_total = 0.0
    float_tops: list[int] = []
    for window in windows:
        losses, tops = (values[window.unscored :] for values in in_float.score(window.tokens))
        float_total += float(losses.sum())
        float_tops += tops.tolist()
        observer.advance(len(tops), float_total / len(float_tops))
    count = len(float_tops)
    return {
        "tokens": count,
        "loss": score.loss,
        "float_loss": float_total / count,
        "perplexity_ratio": math.exp(score.loss - float_total / count),
        "top1_agreement": sum(ours == theirs for ours, theirs in zip(score.tops, float_tops, strict=True))
        / count,
        "source": session.source,
    }
