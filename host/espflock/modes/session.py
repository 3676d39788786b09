"""A model made ready to run where the user asked."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from espflock import defaults
from espflock.cluster import discovery, measurements, supervisor
from espflock.cluster.arrangement import arrange
from espflock.cluster.connection import connect
from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.cluster.where import Where
from espflock.errors import UserError, check_range
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.language import LanguageModel
from espflock.models.llama import Shape
from espflock.models.reference.fixed import PENALTY_ONE, Limits, temperature_to_fixed, to_16_bits
from espflock.modes import choice, hand_split
from espflock.modes.experts import ExpertsOnThePC
from espflock.modes.interface import Job, Prompt, Sampling
from espflock.modes.pipeline_plan import Plan
from espflock.modes.recovering import Recovering
from espflock.modes.reference import OnThePC
from espflock.modes.transcript import Transcript
from espflock.progress import Observer
from espflock.template import Template

_MAX_TEMPERATURE = 4
_PENALTIES = (0.5, 2)  # a logit is below 2**30, so twice that still fits a word


@dataclass(frozen=True)
class Session:
    model: LanguageModel
    mode: OnThePC | Recovering
    source: str
    seconds: Callable[[], float] = time.perf_counter  # the clock for rates
    tally: Callable[[], dict[str, Any]] = lambda: {"recoveries": 0}  # asks no board, so it cannot fail
    samples: Sequence[dict[str, Any]] = ()

    def write(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        observer: Observer,
        template: Template | None = None,
        stop: Collection[str] = (),
    ) -> list[dict[str, Any]]:
        """One text is shown as it grows. With the `template` of the prompts, that is the answer alone."""
        texts = [Transcript(self.model.source.tokenizer, prompt, stop, template) for prompt in prompts]
        is_shown = len(texts) == 1
        if not is_shown:
            observer.phase("Writing", sum(prompt.count for prompt in prompts))
        elif not template:
            observer.text(texts[0].opening)
        for number, token in self.mode.generate({at: text.prompt for at, text in enumerate(texts)}, sampling):
            piece = texts[number].add(token)
            if not is_shown:
                observer.advance(1)
            elif piece:
                observer.text(piece)
        rest = [text.finish() for text in texts]
        if is_shown:
            observer.text(rest[0])
        return [text.result() for text in texts]


def choose_stop(stop: str | Collection[str]) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise UserError("Each --stop is a text of one or more characters. Leave an empty one out.")
    return strings


def choose_sampling(
    model: LanguageModel,
    temperature: float,
    seed: int,
    top_k: int = 0,
    top_p: float = 1,
    repetition_penalty: float = 1,
) -> Sampling:
    check_range("--temperature", temperature, 0, _MAX_TEMPERATURE)
    check_range("--seed", seed, 0, defaults.MAX_SEED)
    check_range("--top-k", top_k, 0, 10**6)
    check_range("--top-p", top_p, 0, 1)
    check_range("--repetition-penalty", repetition_penalty, *_PENALTIES)
    if top_k == 1 or top_p == 0:  # probabilities are rounded, so only the logits tell which token is first
        temperature = 0
    share = min(to_16_bits(top_p, 1 << 15), 32767) if top_p < 1 else 0
    penalty = to_16_bits(repetition_penalty, PENALTY_ONE)
    limits = Limits(top_k, share, 0 if penalty == PENALTY_ONE else penalty)
    return Sampling(temperature_to_fixed(temperature), seed, tuple(model.source.tokenizer.end_tokens), limits)


def choose_context(name: str, shape: Shape, context: int | None, default: int = defaults.CONTEXT) -> int:
    if context is None:
        return min(default, shape.max_context)
    if not 2 <= context <= shape.max_context:
        raise UserError(
            f"--context is {context}, and {name} was made for at most {shape.max_context}. "
            f"Give a value from 2 to {shape.max_context}."
        )
    return context


@contextlib.contextmanager
def open_session(
    model: LanguageModel,
    adapter: Adapter | None,
    workload: Workload,
    where: Where,
    observer: Observer,
    *,
    mode: str = "pipeline",
    stored: Mapping[str, bytes] | None = None,
    **hints: Any,
) -> Iterator[Session]:
    """`hints` are fields of the planner's `Job`, and `stored` to `connect`."""
    for note in model.notes:
        observer.note(note)
    if where.reference:
        experts = hints.get("experts")
        on_the_pc = ExpertsOnThePC(model, experts) if experts else OnThePC(model, adapter)
        yield Session(model, on_the_pc, "reference")
        return
    if where.hand_split:  # before any board is opened
        choice.check_takes_split(mode)
        hand_split.parse(where.hand_split, model)
    with connect(where, observer, stored) as (cluster, found):
        with supervisor.explained(cluster, found):
            boards, link = arrange(cluster, discovery.usable(cluster, found), where.baud, where.fast_radio)
        if measured := measurements.of_boards(boards):
            observer.note(f"Planning with what `doctor` measured on {len(measured)} of {len(boards)} boards.")

        job = Job(model, workload, **hints)
        falls_back = mode in defaults.GENERATING_MODES and not defaults.MODES[mode].splits

        def plan(offers: Sequence[Offer], link: Link) -> Plan:
            try:
                return choice.choose(mode, job, offers, link)
            except UserError:
                if len(offers) >= len(boards) or not falls_back:
                    raise
                return choice.choose(choice.AUTO, job, offers, link)  # they all give the same tokens

        running = Recovering(cluster, boards, link, where, job, plan)
        observer.planned(running.plan.summary(), running.source)
        running.start(adapter)
        yield Session(model, running, running.source, running.seconds, running.tally, running.samples)
