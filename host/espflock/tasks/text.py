"""A language model, and the windows of text that it learns from."""

import dataclasses
import functools
import itertools
import math
import struct
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from espflock import defaults
from espflock.cluster.links import Radio
from espflock.cluster.loading import Loading, key_of
from espflock.cluster.where import Where
from espflock.data.corpus import Corpus, CorpusReader, PairTooLongError, Window
from espflock.data.layouts import Columns
from espflock.data.shuffling import shuffled
from espflock.errors import UserError
from espflock.models.cost import Workload
from espflock.models.experts import MOST_EXPERTS, Table, build_router
from espflock.models.float_reference import FloatReference
from espflock.models.language import LanguageModel, open_language_model
from espflock.models.lexicon import Lexicon
from espflock.models.llama import Llama, parameter_count
from espflock.models.reference import Example
from espflock.models.reference.fixed import LOSS_ONE, WEIGHT_ONE, Update, to_16_bits
from espflock.modes.deployed import text as on_boards
from espflock.modes.federated.interface import ClientData, Division, Masters, Outcome, Score, Turn
from espflock.modes.interface import Job, Mode
from espflock.modes.pipeline_costs import PipelineCosts
from espflock.modes.session import choose_context, open_session
from espflock.progress import Observer
from espflock.tasks import text_groups
from espflock.tasks.answers import Questions, halves, unwritable
from espflock.tasks.bases import base_of
from espflock.tasks.task import ALL, MOST_CLIENTS, Dataset, Deploy, Task
from espflock.template import Template, answer_of

FULL_WINDOW = 64  # targets; an update from fewer steps less far

_MOST_LEXICON_PAIRS = 20_000  # a second or two of decoding
_MAGIC = b"FLKW\x01"  # of a client's file, with the version
_HEADER = struct.Struct("<5sI")  # and the number of windows
_ENTRY = struct.Struct("<IHIHH")  # where a window's ids lie, their number and CRC-32, unscored, Q8 weight
_MAX_VOCABULARY = 1 << 16  # in that file
_ROUND_BYTES = 13_000  # of heap: the modules for rounds, and the pieces of an average
_MOST_TOKENS = 200_000  # of a client, on flash: hours of a board's work

_Read = TypeVar("_Read")
_TUNED_WEIGHT = 0.0009  # a mean weight over the width, in the models for which the rate was chosen
_ENOUGH_FOR_BATCHES = 4096  # tokens; a shorter run needs every update that it can get


class TextTask(Task[Corpus]):
    model: LanguageModel
    unit, units_at_once, can_be_split = "tokens", 1, True
    _kept_by_adapter = ("rank", "targets")
    _is_judged_by_answers = False  # in rounds

    def __init__(self, given: Mapping[str, Any], observer: Observer, trained_on: str | None = None) -> None:
        files = (given["model"], given.get("tokenizer"), given.get("trust_tokenizer", False))
        self._open = functools.partial(open_language_model, *files, observer=observer, bits=given.get("bits"))
        model = self._open(trained_on or base_of(given.get("adapter")))
        self._note = functools.cache(observer.note)  # data that is read twice is remarked on once
        self.context = choose_context(model.name, model.source.shape, given.get("context"))
        super().__init__(model, {**given, "bits": model.bits}, {"context": self.context}, observer)

    def _choose_settings(self, usual: Mapping[str, Any]) -> None:
        super()._choose_settings(usual)
        self.batch, self._decay = self.settings.batch, to_16_bits(self.settings.weight_decay, 1 << 8)
        self.workload = Workload(self.context, 1, 1, self.start.rank, True, self.start.targets)

    @property
    def template(self) -> Template | None:
        """That of the pairs, once the data is read. None for plain text."""
        return self.start.template

    def read(self) -> Dataset[Corpus]:
        """The data brings defaults of its own, so the settings and the first adapter may change."""
        dataset = self._with_room_for_pairs(self._read_dataset)
        chosen = {*self._given, *defaults.PRESETS.get(self.settings.preset or "", ())}
        source, training = self.model.source, dataset.groups.values()
        if template := self.template:
            some = itertools.islice(itertools.chain(*training), _MOST_LEXICON_PAIRS)
            for note in unwritable(source.llama.classifier, source.tokenizer, some):
                self._note(note)
            if "context" not in self._given:
                self.context = max(each.context for each in (*training, *dataset.held_out.values()))
            usual = defaults_for_pairs(source.llama, training, self.mode.alone)
            self._choose_settings(usual | {"context": self.context})
            lexicon = self._lexicon(training, template)
            self.start_from(dataclasses.replace(self.start, template=template, lexicon=lexicon))
        else:
            is_free = not self.mode.in_rounds and "batch" not in chosen
            tokens = self.settings.budget(dataset.groups[ALL].targets) if is_free else None
            usual = defaults_for_text(source.llama, tokens)
            self.change(**{name: value for name, value in usual.items() if name not in chosen})
        return dataset

    def _with_room_for_pairs(self, read: Callable[[], _Read]) -> _Read:
        """Unless --context is given, a pair that does not fit makes the context longer."""
        while True:
            try:
                return read()
            except PairTooLongError as error:
                if "context" in self._given or not error.context:
                    raise
                self.context = error.context

    def _read_dataset(self) -> Dataset[Corpus]:
        # An empty template leaves the wording to the data, so it binds no later data.
        earlier = self.earlier.template if self.earlier else None
        settings, reader = self.settings, self._reader(None if earlier and earlier.is_empty else earlier)
        if settings.data is None:
            raise UserError("A language model needs text to learn from. Give MODEL and DATA.")
        if self.mode.in_rounds:
            groups = self._read_groups([Path(path) for path in (settings.data, *settings.more_data)], reader)
        elif settings.more_data:
            raise UserError("Several texts are for --mode experts, federated or local. Or give their folder.")
        else:
            groups = {ALL: reader.read(settings.data)}
        self._take_template(next(iter(groups.values())))
        if earlier and not self.template:
            self._note("The data is plain text, so the new adapter continues prompts, and answers none.")
        if settings.val is not None:
            val = self._reader(self.template).read(settings.val)
            if rest := self._without_val(groups, lambda each: each.without(val), "Examples"):
                return Dataset(rest, {ALL: val})
        if self.mode.in_rounds:
            groups, held_out = text_groups.hold_out(groups, settings.seed, self.observer.note)
        else:
            parts = groups[ALL].hold_out(settings.seed, settings.held_out_pairs)
            groups, held_out = ({ALL: part} for part in parts)
        return Dataset(groups, held_out, val_repeats=settings.val is not None)

    def _lexicon(self, training: Collection[Corpus], template: Template) -> Lexicon:
        """The words of those pairs, beside those that the earlier adapter had."""
        tokenizer, stride = (
            self.model.source.tokenizer,
            math.ceil(sum(map(len, training)) / _MOST_LEXICON_PAIRS),
        )
        windows = (each for corpus in training for each in corpus[::stride] if each.unscored)
        pairs = (
            (template.question_of(tokenizer, question), answer_of(tokenizer, targets[:-1]))
            for question, targets in map(halves, windows)
        )
        return Lexicon.of(pairs, self.earlier.lexicon if self.earlier else None)

    def _reader(self, template: Template | None) -> CorpusReader:
        source, settings = self.model.source, self.settings
        columns, longest = Columns(settings.prompt_column, settings.answer_column), source.shape.max_context
        may_grow = "context" not in self._given
        return CorpusReader(
            source.tokenizer, self.context, longest, settings.group, self._note, columns, template, may_grow
        )

    def _take_template(self, corpus: Corpus) -> None:
        self.start_from(dataclasses.replace(self.start, template=corpus.template, lexicon=None))

    def _read_groups(self, paths: Sequence[Path], reader: CorpusReader) -> dict[str, Corpus]:
        for note in self.model.notes:
            self._note(note)
        if self.model.source.shape.vocabulary > _MAX_VOCABULARY:
            raise UserError(f"{self.name} has too many tokens to fit one board. Use --mode pipeline.")
        if len(paths) > 1 and reader.group:
            raise UserError("Each of several texts is a group. Leave out --group.")
        groups = text_groups.read(paths, reader, MOST_CLIENTS)
        if self.mode.routed and not 2 <= len(groups) <= MOST_EXPERTS:
            raise UserError(
                f"--mode experts takes 2 to {MOST_EXPERTS} texts, one for each expert, and there are "
                f"{len(groups)}. Give several files, a folder of them, or --group."
            )
        if self.mode.routed and self.settings.val is not None:
            raise UserError("Each expert is judged on a part of its own text. Leave out --val.")
        return groups

    def divide(self, dataset: Dataset[Corpus], boards: int) -> Division:
        groups = self._dealt(dataset.groups, boards, lambda corpus, number, count: corpus[number::count])
        clients = {}
        for name, corpus in text_groups.balance(groups, self.mode.alone, self.observer.note).items():
            if len(windows := self._sample(corpus)) < len(corpus):
                self.observer.note(f"Client {name} gets a sample of its text: about {_MOST_TOKENS:,} tokens.")
            clients[name] = _packed(windows)
        self._is_judged_by_answers = bool(self.questions_to_judge_by(dataset))
        parts = {name: _packed(each) for name, each in dataset.held_out.items()}
        return self._division(clients, parts, _packed([*itertools.chain(*dataset.held_out.values())]))

    def router(self, dataset: Dataset[Corpus]) -> Table:
        return build_router([[each.tokens for each in self._sample(own)] for own in dataset.groups.values()])

    def _sample(self, corpus: Corpus) -> Sequence[Window]:
        count = math.ceil(len(corpus) * _MOST_TOKENS / corpus.positions)
        if count >= len(corpus):
            return corpus
        return [corpus[at] for at in shuffled(len(corpus), "sample", self.settings.seed)[:count]]

    def heap_bytes(self) -> int:
        costs = PipelineCosts(Job(self.model, self.workload), Radio([]))
        return costs.heap_bytes(self.model.indices) + _ROUND_BYTES

    def loading(self) -> Loading:
        return self._whole_model(trainee="text", batch=self.batch, decay=self._decay, clip=self.settings.clip)

    def train(
        self, masters: Masters, data: ClientData, turn: Turn, rate: int, falls: bool
    ) -> tuple[Masters, Outcome]:
        reference, loss, units = self.model.reference(self.adapter(masters)), 0, 0
        for number, own_rate in turn.rates(rate, falls):
            places = range(number * self.batch, (number + 1) * self.batch)
            batch = [data.source[drawn(turn.seed, place, data.examples)] for place in places]
            weighted = [(window, _weight(window)) for window in batch]
            heaviest, targets = max(map(_weight, batch)), sum(window.targets for window in batch)
            shares = [(window, max(weight * WEIGHT_ONE // heaviest, 1)) for window, weight in weighted]
            loss += sum(reference.learn_all(Example(w.tokens, w.unscored, share) for w, share in shares))
            quality = sum(window.targets * weight for window, weight in weighted) // targets
            size = math.isqrt(65536 * min(targets, FULL_WINDOW) // FULL_WINDOW)
            step = (own_rate * size >> 8) * quality >> 8
            reference.update(Update(step, min(step * self._decay >> 6, 65535), 0, self.settings.clip))
            units += targets
        assert reference.adapter
        return self.masters(reference.adapter), Outcome(turn.batches, loss, units, 0)

    def score(self, masters: Masters, data: ClientData) -> Score:
        reference, loss, right = self.model.reference(self.adapter(masters)), 0, 0
        for window in data.source:
            losses, tops = reference.score(window.tokens)
            loss += sum(losses[window.unscored :])
            right += window.unscored > 0 and tops[window.unscored :] == window.tokens[window.unscored + 1 :]
        return Score(loss, right, data.units, pairs=sum(window.unscored > 0 for window in data.source))

    def figures(self, *scores: Score) -> tuple[float, float | None]:
        """In rounds no answer is written out, so only a pair's own ids count as right."""
        total = Score.total(scores)
        is_judged = self._is_judged_by_answers and total.pairs
        return super().figures(total)[0], total.right / total.pairs if is_judged else None

    def comparison(self, **scores: Collection[Score]) -> dict[str, Any]:
        found = super().comparison(**scores)
        if found.get("accuracy_before") is None:
            return found
        shares = {f"exact_match_{when}": found[f"accuracy_{when}"] for when in scores}
        return found | shares | {"questions": Score.total(scores["before"]).pairs}

    def score_in(self, mode: Mode, windows: Corpus, phase: str) -> tuple[float, list[int]]:
        """The loss in nats a token, and the most likely id for each target."""
        self.observer.phase(phase, windows.positions)
        total = 0
        tops: list[int] = []
        for (summed, window_tops), window in zip(mode.score(windows), windows, strict=True):
            total += summed
            tops += window_tops
            self.observer.advance(window.positions, total / LOSS_ONE / len(tops))
        return total / LOSS_ONE / len(tops), tops

    def questions_to_judge_by(self, dataset: Dataset[Corpus]) -> Questions | None:
        """Those that are held out, unless most of that is plain text."""
        windows = [*itertools.chain(*dataset.held_out.values())]
        is_own = self.settings.val is None or dataset.val_repeats
        others = itertools.chain(*dataset.groups.values()) if is_own else ()
        questions = Questions(self.model.source.tokenizer, self.context, windows, others, self.template)
        if 0 < 2 * len(questions) < len(windows):
            self.observer.note(
                "Most of the held-out data is plain text, so the run is judged by its loss. "
                "To judge it by its answers, give --val a file of pairs."
            )
        return questions if 2 * len(questions) >= len(windows) else None

    def evaluate(self, where: Where) -> dict[str, Any]:
        observer, tuned, llama = self.observer, self.earlier, self.model.source.llama
        windows = self._with_room_for_pairs(lambda: self._reader(self.template).read(self._given["data"]))
        self._take_template(windows)
        workload = Workload(self.context, in_flight=self.context, streams=1, rank=0, training=False)
        workload, least = workload.with_adapter(tuned), windows.least_context
        with open_session(self.model, tuned, workload, where, observer, least_context=least) as session:
            loss, tops = self.score_in(session.mode, windows, "Scoring")
            answers: dict[str, Any] = {}
            if questions := Questions(
                self.model.source.tokenizer, self.context, windows, template=self.template
            ):
                observer.phase("Writing answers")
                share, wrong = questions.judge(session.mode, tops)
                answers = {"exact_match": share, "questions": len(questions)}
                answers["wrong_answers"] = questions.answers(session.mode, wrong)

        observer.phase("Scoring in float, on the PC", windows.positions)
        in_float = FloatReference(tuned.merged(llama) if tuned else llama)
        float_total = 0.0
        float_tops: list[int] = []
        for window, scores in zip(windows, in_float.score_all(each.tokens for each in windows), strict=True):
            losses, own = (values[window.unscored :] for values in scores)
            float_total += float(losses.sum())
            float_tops += own.tolist()
            observer.advance(window.positions, float_total / len(float_tops))
        return answers | {
            "bits": self.model.bits,
            "tokens": len(tops),
            "loss": loss,
            "float_loss": float_total / len(tops),
            "perplexity_ratio": math.exp(loss - float_total / len(tops)),
            "top1_agreement": float(np.equal(tops, float_tops).mean()),
            "source": session.source,
        }

    def deployment(self, bare: bool) -> Deploy:
        context = self._given.get("context")  # by default, the longest that fits
        return lambda update: on_boards.deploy(update, self.model, self.earlier, context, bare, self._open)


def _weight(window: Window) -> int:
    return to_16_bits(window.weight, WEIGHT_ONE)


def _packed(windows: Sequence[Window]) -> ClientData:
    entries, ids = [], []
    place = _HEADER.size + _ENTRY.size * len(windows)
    for window in windows:
        ids.append(np.array(window.tokens, "<u2").tobytes())
        checksum = zlib.crc32(ids[-1])
        entries.append(_ENTRY.pack(place, len(window.tokens), checksum, window.unscored, _weight(window)))
        place += len(ids[-1])
    file = b"".join([_HEADER.pack(_MAGIC, len(windows)), *entries, *ids])
    return ClientData(len(windows), sum(window.targets for window in windows), file, key_of(file), windows)


def drawn(seed: int, place: int, count: int) -> int:
    """The window at that place in a client's passes. Each pass has an offset and a stride of its own."""
    epoch, place = divmod(place, count)
    offset, least = divmod(zlib.crc32(struct.pack("<II", seed, epoch)), 65536)
    stride = next(stride for stride in itertools.count(least + 1) if math.gcd(stride, count) == 1)
    return (offset + place * stride) % count


def defaults_for_text(llama: Llama, tokens: int | None) -> dict[str, Any]:
    """`tokens` is the length of a pipeline's run whose batch is not given, or else None."""
    if tokens is None or tokens < _ENOUGH_FOR_BATCHES:
        return {"rate": _fitted(defaults.RATE, llama)}
    # A longer run has the updates to go as far in smaller steps, which leave less noise.
    rate = defaults.TEXT_IN_BATCHES["rate"] * min(defaults.TRAINING_TOKENS / tokens, 1) ** 0.25
    return defaults.TEXT_IN_BATCHES | {"rate": _fitted(rate, llama)}


def defaults_for_pairs(llama: Llama, training: Collection[Corpus], alone: bool) -> dict[str, Any]:
    """Where clients train `alone`, each gets the whole length."""
    targets, positions = sum(each.targets for each in training), sum(each.positions for each in training)
    is_capable = parameter_count(llama.shape) >= defaults.CAPABLE_PARAMETERS
    passes = defaults.CAPABLE_PASSES if is_capable else defaults.PAIRS_PASSES
    most = passes * targets // (len(training) if alone else 1)
    return defaults.PAIRS | {
        "rate": _fitted(defaults.PAIRS["rate"], llama),
        "tokens": max(min(defaults.PAIRS_POSITIONS * targets // positions, most), 1),
    }


def _fitted(rate: float, llama: Llama) -> float:
    """Masters move by about the rate in any model, which upsets a wide one with small weights more.

    Both A and B move, so their product goes with the rate's square.
    """
    weight = np.mean([np.abs(block.up).mean(dtype=np.float64) for block in llama.blocks])
    share = min(math.sqrt(weight / llama.shape.dim / _TUNED_WEIGHT), 1)
    return float(f"{max(rate * share, 0.001):.2g}")
