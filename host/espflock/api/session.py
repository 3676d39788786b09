"""A model made ready to run where the user asked."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from espflock import defaults
from espflock.api.boards import Where, connect, source_of
from espflock.cluster import discovery, measurements, restarts
from espflock.cluster.arrangement import arrange
from espflock.cluster.board import Board
from espflock.cluster.links import Link
from espflock.cluster.planner import Offer
from espflock.data import alphabet
from espflock.data.corpus import CorpusReader
from espflock.data.text import clean
from espflock.errors import UserError, check_range
from espflock.models.adapter import Adapter, Staged
from espflock.models.catalog import LoadedModel, load_model
from espflock.models.fidelity import quantise_faithfully
from espflock.models.footprint import Workload
from espflock.models.llama import Shape
from espflock.models.quantise import QuantisedModel
from espflock.models.reference.fixed import Limits, temperature_to_fixed, to_16_bits
from espflock.modes import choice, hand_split
from espflock.modes.experts.running import PanelOnThePC
from espflock.modes.interface import Mode, Prompt, Restorable, Sampling
from espflock.modes.job import Job, Weights
from espflock.modes.pipeline_plan import Plan, plan_by_hand
from espflock.modes.recovering import Recovering
from espflock.modes.reference import OnThePC
from espflock.modes.supervision import Supervision, Terms
from espflock.progress import Observer
from espflock.runs.record import ADAPTER_FILE, ADAPTERS_FOLDER

FilePath = str | Path
_MAX_TEMPERATURE = 4


def read_adapter(path: FilePath | None, model: Staged) -> Adapter | None:
    """`path` is an adapter file, or the folder of the run that made it."""
    if path is None:
        return None
    path = Path(path)
    if (path / ADAPTERS_FOLDER).is_dir() and not (path / ADAPTER_FILE).exists():
        raise UserError(
            f"{path} has an adapter for each client or expert. Give one of those in {path / ADAPTERS_FOLDER}."
        )
    return Adapter.load(path / ADAPTER_FILE if path.is_dir() else path, model)


def base_of(adapter: FilePath | None) -> str | None:
    """The hash of the model that an adapter or a run was trained on. `read_adapter` reports any fault."""
    if adapter is None:
        return None
    path = Path(adapter)
    folder = path if path.is_dir() else path.parent
    files = (path, folder / ADAPTER_FILE, *folder.glob(f"{ADAPTERS_FOLDER}/*.safetensors"))
    for file in filter(Path.is_file, files):
        with contextlib.suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            if base := (opened.metadata() or {}).get("base_sha256"):
                return str(base)
    return None


@dataclass(frozen=True)
class Model:
    loaded: LoadedModel
    quantised: QuantisedModel
    notes: Sequence[str] = ()  # on what the integers lose

    @classmethod
    def open(
        cls,
        model: FilePath,
        tokenizer: FilePath | None,
        trust_tokenizer: bool = False,
        trained_on: str | None = None,
    ) -> "Model":
        """`trained_on` is the hash of the model that an adapter or a run was made with."""
        return cls(*quantise_faithfully(load_model(model, tokenizer, trust_tokenizer), trained_on))

    def read_adapter(self, path: FilePath | None) -> Adapter | None:
        return read_adapter(path, self.quantised)

    def weights(self, adapter: Adapter | None, observer: Observer) -> Weights:
        llama, tokenizer = self.loaded.llama, self.loaded.tokenizer
        ends = frozenset(tokenizer.end_tokens)
        return Weights(llama, self.quantised.sha256, adapter, tokenizer.start, ends, observer)

    def reader(self, context: int, observer: Observer, group: str | None = None) -> CorpusReader:
        longest = self.quantised.shape.max_context
        return CorpusReader(self.loaded.tokenizer, context, longest, group, observer.note)

    def encode_prompt(self, prompt: str, context: int) -> list[int]:
        try:  # bytes that the locale cannot decode reach Python as surrogates
            text = clean(prompt.encode(errors="surrogateescape").decode())
        except UnicodeError:
            raise UserError(
                "The prompt is not UTF-8.\nSet the terminal or the file to that encoding."
            ) from None
        tokens = self.loaded.tokenizer.encode(text)
        if lost := alphabet.Alphabet(self.loaded.tokenizer).lost(text, tokens):
            raise alphabet.refusal("The prompt", lost)
        if len(tokens) >= context:
            longest = self.quantised.shape.max_context
            cure = f", or raise --context, up to {longest}" if len(tokens) < longest else ""
            raise UserError(
                f"The prompt has {len(tokens)} tokens, and leaves no room in a context of {context}.\n"
                f"Shorten the prompt{cure}."
            )
        return tokens


@dataclass(frozen=True)
class Session:
    model: Model
    mode: Restorable
    source: str
    seconds: Callable[[], float] = time.perf_counter  # the clock for rates
    tally: Callable[[], dict[str, Any]] = lambda: {"recoveries": 0}  # asks no board, so it cannot fail
    samples: Sequence[dict[str, Any]] = ()

    def write(
        self, prompts: Sequence[Prompt], sampling: Sampling, observer: Observer
    ) -> list[dict[str, Any]]:
        """One text is shown as it grows."""
        tokenizer = self.model.loaded.tokenizer
        written: list[list[int]] = [[] for _ in prompts]
        decoder = tokenizer.decoder() if len(prompts) == 1 else None
        if decoder:
            observer.text(decoder.feed(prompts[0].tokens))
        else:
            observer.phase("Writing", sum(prompt.count for prompt in prompts))
        for number, token in self.mode.generate(dict(enumerate(prompts)), sampling):
            written[number].append(token)
            if decoder:
                observer.text(decoder.feed([token]))
            else:
                observer.advance(1)
        if decoder:
            observer.text(decoder.finish())
        return [
            {"text": tokenizer.decode([*prompt.tokens, *new]), "prompt_tokens": prompt.tokens, "tokens": new}
            for prompt, new in zip(prompts, written, strict=True)
        ]


def choose_sampling(
    model: Model, temperature: float, seed: int, top_k: int = 0, top_p: float = 1
) -> Sampling:
    check_range("--temperature", temperature, 0, _MAX_TEMPERATURE)
    check_range("--seed", seed, 0, defaults.MAX_SEED)
    check_range("--top-k", top_k, 0, 10**6)
    check_range("--top-p", top_p, 0, 1)
    if top_k == 1 or top_p == 0:  # shares are rounded, so only the logits tell which token is first
        temperature = 0
    limits = Limits(top_k, min(to_16_bits(top_p, 1 << 15), 32767) if top_p < 1 else 0)
    return Sampling(temperature_to_fixed(temperature), seed, tuple(model.loaded.tokenizer.end_tokens), limits)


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
    model: Model,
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
        panel = hints.get("panel")
        on_the_pc = PanelOnThePC(model.quantised, panel) if panel else OnThePC(model.quantised, adapter)
        yield Session(model, on_the_pc, "reference")
        return
    if where.hand_split:  # before any board is opened
        choice.check_takes_split(mode)
        hand_split.parse(where.hand_split, model.quantised.shape)
    with connect(where, observer, stored) as (cluster, found):
        with restarts.explained(cluster, found):
            boards, link = arrange(cluster, discovery.usable(cluster, found), where.baud, where.fast_radio)
        if measured := measurements.of_boards(boards):
            observer.note(f"Planning with what `doctor` measured on {len(measured)} of {len(boards)} boards.")

        job = Job(model.loaded.name, model.quantised.shape, workload, **hints)

        def plan(offers: Sequence[Offer], link: Link) -> Plan:
            try:
                return choice.choose(mode, job, offers, link)
            except UserError:
                if len(offers) >= len(boards) or mode not in ("speculative", "tensor"):
                    raise
                return choice.choose(choice.AUTO, job, offers, link)  # they all give the same tokens

        by_hand = None
        if where.hand_split:
            placed = hand_split.place(
                where.hand_split, model.quantised.shape, [board.key for board in boards]
            )
            by_hand = functools.partial(plan_by_hand, job, placed)

        def load(boards: Sequence[Board], plan: Plan, adapter: Adapter | None) -> Mode:
            settings = (model.quantised, adapter, where.fast_radio)
            loaded: Mode = choice.module_of(plan.mode).load(cluster, boards, plan, *settings)
            return loaded

        cluster.statistics.sampling = where.samples
        terms = Terms(where.retries, where.wait, where.baud, where.fast_radio)
        supervision = Supervision(cluster, boards, link, plan, load, terms, by_hand)
        source = source_of(boards, where.paced)
        observer.planned(supervision.plan.summary(), source)
        yield Session(
            model,
            Recovering(supervision, adapter),
            source,
            cluster.seconds,
            supervision.tally,
            cluster.statistics.samples,
        )
